"""With its input on the device, a call that returns no per-row result moves nothing per row."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

import gpu_clustval as cv
from gpu_clustval._backends.cuda import costs as cuda_costs
from gpu_clustval._backends.cuda.backend import CudaBackend
from gpu_clustval._indices.silhouette.planner import Costs
from gpu_clustval._indices.silhouette.solvers import covariance_bounds
from tests.solvers import compute_score_by


def make_blobs(n, k, d=3):
    rng = np.random.default_rng(0)
    labels = np.arange(n) % k
    return (rng.normal(0, 8, (k, d))[labels] + rng.normal(size=(n, d))).astype("float32"), labels


CALLS = {
    "pruned": (partial(compute_score_by, "covariances"), {}, 8),
    "brute force": (partial(compute_score_by, "brute_force"), {}, 2),
    "cosine": (cv.silhouette_score, {"metric": "cosine"}, 5),
    "cosine, screened": (cv.silhouette_score, {"metric": "cosine"}, 256),
    "simplified": (cv.simplified_silhouette_score, {}, 256),
    "Davies-Bouldin": (cv.davies_bouldin_score, {}, 5),
    "Calinski-Harabasz": (cv.calinski_harabasz_score, {}, 5),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_transferred_bytes_are_independent_of_row_count(device, name, weighted):
    import cupy

    function, options, k = CALLS[name]
    transferred_bytes = []
    for n in (1024, 1024, 2048):  # the first call also probes the device
        X, labels = make_blobs(n, k)
        labels[-3:] = -1
        weights = np.where(labels == 0, 0, 1.0 + np.arange(n) % 3) if weighted and k > 2 else None
        device_arrays = [
            None if array is None else cupy.asarray(array) for array in (X, labels, weights)
        ]
        device.reset_counters()
        result = function(*device_arrays[:2], sample_weight=device_arrays[2], **options)
        transferred_bytes.append(device.uploaded_bytes + device.downloaded_bytes)
    assert transferred_bytes[2] - transferred_bytes[1] < 1024  # one flag for each further row
    expected = function(X, labels, sample_weight=weights, backend="numpy", **options)
    assert result == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_score_equals_full_result_bitwise(backend_name, metric):
    X, labels = make_blobs(300, 4)
    options = {"backend": backend_name, "metric": metric, "sample_weight": 1 + labels}
    result = cv.silhouette(X, labels, **options)
    assert cv.silhouette_score(X, labels, **options) == result.score
    assert type(result.samples) is type(result.neighbor) is np.ndarray


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("bad", [-1, np.nan, np.inf, -1e-42])
def test_invalid_device_weight_error_names_row(device, bad, dtype):
    import cupy

    X, labels = make_blobs(20, 2)
    weights = np.ones(20, dtype)
    weights[7] = bad
    with pytest.raises(ValueError, match=r"in row 7 \(1 such"):
        cv.silhouette_score(cupy.asarray(X), labels, sample_weight=cupy.asarray(weights))


def test_subnormal_device_weights_are_not_flushed(device):
    import cupy

    X, labels = make_blobs(40, 3)
    weights = ((1 + np.arange(40) % 4) * 2.0**-140).astype("float32")
    expected = cv.davies_bouldin_score(X, labels, sample_weight=weights)
    result = cv.davies_bouldin_score(cupy.asarray(X), labels, sample_weight=cupy.asarray(weights))
    assert result == pytest.approx(expected, rel=1e-6)


def test_davies_bouldin_with_its_matrix(device):
    X, labels = make_blobs(200, 7)
    result = cv.davies_bouldin(X, labels, backend="cupy", similarity=True)
    assert result.score == pytest.approx(metrics.davies_bouldin_score(X.astype(float), labels))
    np.testing.assert_array_equal(result.similarity.max(axis=1), result.worst_ratio)


def test_planner_pair_cost_matches_selected_kernel(device):
    def get_pair_cost(backend, kind, dtype):
        return Costs(backend, 128, kind, dtype).pair_cost

    assert get_pair_cost(
        CudaBackend(), "euclidean", np.float32
    ) == cuda_costs.estimate_tensor_pair_steps(128)
    direct = cuda_costs.estimate_direct_pair_steps(128)
    assert get_pair_cost(CudaBackend(), "euclidean", np.float64) == direct
    assert get_pair_cost(CudaBackend(), "squared_dot", np.float32) == direct
    assert get_pair_cost(CudaBackend(tensor_cores=False), "euclidean", np.float32) == direct
    device.compute_capability = "70"
    assert get_pair_cost(CudaBackend(), "euclidean", np.float32) == direct


def test_covariance_bound_cost_includes_host_cholesky():
    sizes, ranks = np.full(100, 10_000), np.full(100, 768)
    seconds = (
        covariance_bounds.estimate_covariance_cost(CudaBackend(), sizes, ranks, 768)
        / cuda_costs.STEPS_PER_SECOND
    )
    assert seconds > 100 * 8.6e-3


def count_device_use(device, function, X, labels, **options):
    """Return the array calls and the downloaded bytes of a second call on device input."""
    import cupy

    for _ in range(2):  # the first call also probes the device
        device.reset_counters()
        function(cupy.asarray(X), cupy.asarray(labels), **options)
    return device.array_calls, device.downloaded_bytes


def test_advice_calls_do_not_grow_with_the_clusters(device):
    few, many = (
        count_device_use(device, cv.evaluate, *make_blobs(30 * k, k, d=8), metric="cosine")[0]
        for k in (8, 40)
    )
    assert many < 1.5 * few


def test_evaluate_does_not_download_its_samples(device):
    X, labels = make_blobs(2000, 2, d=256)
    assert count_device_use(device, cv.evaluate, X, labels, metric="cosine")[1] < X.nbytes / 2


def test_overall_score_does_not_download_its_distance_matrix(device):
    X, labels = make_blobs(500, 4)
    call_count, byte_count = count_device_use(device, cv.overall_score, X, labels)
    assert call_count < len(X) and byte_count < 8 * len(X) ** 2 / 8
