"""`tolerance=`: every row's silhouette from coresets, compared with the exact values."""

import numpy as np
import pytest
import scipy.sparse

import gpu_clustval as cv
from bench.data import HARD_CASES, make_hard_case
from gpu_clustval._indices.silhouette import approximate
from tests.execution.test_streaming import CountedRows, measure_peak_bytes
from tests.support import make_blobs


def assert_within_tolerance(actual, exact, tolerance, weights=None):
    scored = exact.codes < len(exact.clusters)
    squares = (actual.samples - exact.samples)[scored] ** 2
    rms = squares.mean() ** 0.5
    if weights is not None:
        rms = max(rms, np.average(squares, weights=weights[scored]) ** 0.5)
    assert actual.n_checked > 0 and rms <= tolerance
    assert np.abs(actual.cluster_scores - exact.cluster_scores).max() <= tolerance
    assert rms / 2 < actual.rms_error < min(2 * rms, tolerance) and actual.cluster_error < tolerance
    assert not actual.samples[~scored].any() and (actual.neighbor[~scored] == -1).all()


@pytest.mark.parametrize("d", [2, 24])
@pytest.mark.parametrize("kind", HARD_CASES)
def test_row_and_cluster_errors_are_within_tolerance(kind, d):
    X, labels, weights = make_hard_case(kind, 15_000, d)
    exact = cv.silhouette(X, labels, sample_weight=weights)
    for seed in range(4):
        actual = cv.silhouette(X, labels, tolerance=5e-3, random_state=seed, sample_weight=weights)
        assert_within_tolerance(actual, exact, 5e-3, weights)


def test_thousands_of_features():
    X, labels, _ = make_hard_case("plain", 2500, 3072)
    actual = cv.silhouette(X, labels, tolerance=4e-3, random_state=0)
    assert_within_tolerance(actual, cv.silhouette(X, labels), 4e-3)


def test_neighbors_match_exact_with_many_clusters():
    X, labels = make_blobs(30_000, 20, 50, spread=1, dtype=np.float32)
    actual, exact = (cv.silhouette(X, labels, tolerance=t, random_state=0) for t in (4e-3, None))
    assert_within_tolerance(actual, exact, 4e-3)
    assert np.mean(actual.neighbor == exact.neighbor) > 0.95


@pytest.mark.parametrize(
    "metric", ["chebyshev", "minkowski", "hamming", "jaccard", "haversine", "russellrao", "sparse"]
)
def test_each_metric_is_within_tolerance(metric):
    X, labels = make_blobs(2400, 2 if metric in ("haversine", "minkowski") else 8, 2, spread=1)
    options = {"metric": metric, **({"p": 3} if metric == "minkowski" else {})}
    if metric == "sparse":
        X, options = scipy.sparse.csr_array(np.pad(X, [(0, 0), (0, 60)])), {}
    elif metric == "haversine":
        X = 0.2 * X
    elif metric not in ("chebyshev", "minkowski"):
        X = X > 0
    actual = cv.silhouette(X, labels, tolerance=0.04, random_state=0, **options)
    assert_within_tolerance(actual, cv.silhouette(X, labels, **options), 0.04)


@pytest.mark.parametrize(("offset", "scale"), [(1e12, 1), (0, 1e-200), (0, 1e200)])
def test_extreme_offset_and_scale_are_within_tolerance(offset, scale):
    X, labels = make_blobs(3000, 5, 3)
    X = X * scale + offset
    actual = cv.silhouette(X, labels, tolerance=0.01, random_state=0)
    assert_within_tolerance(actual, cv.silhouette(X, labels), 0.01)


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev"])
def test_seed_gives_equal_values_on_each_backend(metric, backend_name):
    X, labels, weights = make_hard_case("weights", 1500, 3)
    labels[:50] = -1
    options = {"tolerance": 0.05, "random_state": 0, "sample_weight": weights, "metric": metric}
    actual, on_cpu = (
        cv.silhouette(X, labels, backend=b, **options) for b in (backend_name, "numpy")
    )
    assert actual.n_checked == on_cpu.n_checked > 0
    assert np.abs(actual.samples - on_cpu.samples).max() < 2e-5


def test_result_samples_and_score_agree():
    X, labels = make_blobs(3000)
    options = {"tolerance": 0.01, "random_state": 1}
    actual = cv.silhouette(X, labels, **options)
    assert np.array_equal(cv.silhouette_samples(X, labels, **options), actual.samples)
    assert (
        cv.silhouette_score(X, labels, **options) == actual.score != cv.silhouette_score(X, labels)
    )


@pytest.mark.parametrize(
    ("n", "metric", "tolerance"),
    [
        (300, "euclidean", 0.01),
        (3000, "euclidean", 1e-7),
        (3000, "cosine", 0.01),
        (3000, "manhattan", 0.01),
    ],
)
def test_values_are_exact_if_coresets_save_no_time(n, metric, tolerance):
    X, labels = make_blobs(n)
    actual = cv.silhouette(X, labels, metric=metric, tolerance=tolerance)
    assert actual.rms_error == actual.cluster_error == actual.n_checked == 0
    assert np.array_equal(actual.samples, cv.silhouette_samples(X, labels, metric=metric))


@pytest.mark.parametrize("options", [{"tolerance": 0}, {"tolerance": 0.1, "sample_size": 10}])
def test_invalid_tolerance_raises(options):
    with pytest.raises(ValueError, match="tolerance"):
        cv.silhouette_score(*make_blobs(), **options)


def test_file_takes_five_sequential_passes_within_memory_limit():
    X, labels = make_blobs(40_000, 128, 5, spread=0.3, dtype=np.float32)
    rows, options = CountedRows(X), {"tolerance": 5e-3, "random_state": 0}
    actual = []
    peak = measure_peak_bytes(
        lambda: actual.append(cv.silhouette(rows, labels, memory_limit="16MB", **options))
    )
    starts, stops = np.array(rows.spans).T
    assert (stops - starts).sum() == 5 * len(X) and np.array_equal(starts[1:], stops[:-1] % len(X))
    assert peak < 16e6
    assert np.abs(actual[0].samples - cv.silhouette_samples(X, labels, **options)).max() < 2e-5


def test_dask_rows_are_not_shuffled(monkeypatch):
    da = pytest.importorskip("dask.array")
    monkeypatch.delattr("gpu_clustval._execution.dask.executor.DaskPartitions")
    X, labels, weights = make_hard_case("weights", 6000, 6)
    labels[:1000] = -1
    options = {"tolerance": 0.02, "random_state": 0, "sample_weight": weights}
    actual = cv.silhouette_samples(da.from_array(X, chunks=(1000, -1)), labels, **options)
    assert np.abs(actual.compute() - cv.silhouette_samples(X, labels, **options)).max() < 2e-5


@pytest.mark.parametrize("convention", ["default", "sklearn"])
def test_sample_of_wide_rows_stays_within_memory_limit(convention):
    X, labels = make_blobs(600, 10_000, 3, spread=0.1)
    options = {"sample_size": 300, "random_state": 0, "convention": convention}
    actual = []
    peak = measure_peak_bytes(
        lambda: actual.append(cv.silhouette_score(X, labels, memory_limit="32MB", **options))
    )
    assert peak < 1.25 * 32e6
    assert actual[0] == pytest.approx(cv.silhouette_score(X, labels, **options), abs=1e-12)


def test_estimate_stays_linear_under_heavy_tails():
    X, labels, _ = make_hard_case("heavy tails", 20_000, 24)
    actual = cv.estimate_silhouette(X, labels, 2e-3, random_state=0)
    assert actual.n_sampled < 200 and actual.low < cv.silhouette_score(X, labels) < actual.high


def test_fallback_to_exact_under_low_memory_limit_warns(monkeypatch):
    monkeypatch.setattr(approximate, "MIN_WARNING_COST", 0)
    X, labels = make_blobs(1500, 600, 3)
    with pytest.warns(cv.SlowPathWarning, match="raise memory_limit"):
        actual = cv.silhouette(X, labels, tolerance=0.01, memory_limit="2MB")
    assert actual.n_checked == 0


def test_dask_chunks_on_device(device):
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    import cupy

    X, labels = make_blobs(1200, 3, 2, dtype=np.float32)
    chunks = [dask.delayed(cupy.asarray)(subset) for subset in np.split(X, 2)]
    rows = da.concatenate([da.from_delayed(c, (600, 3), meta=cupy.asarray(X[:0])) for c in chunks])
    with dask.config.set(scheduler="synchronous"):
        actual = cv.silhouette(rows, labels, tolerance=0.05, random_state=0)
        samples = actual.samples.compute()
    assert actual.backend == "cupy" and actual.n_checked > 0
    expected = cv.silhouette_samples(X, labels, tolerance=0.05, random_state=0, backend="numpy")
    assert np.abs(samples - expected).max() < 2e-5
