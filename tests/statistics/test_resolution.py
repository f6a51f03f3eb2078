"""At the limits of the floating-point range, a result is correct or the input is rejected."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from scipy.spatial.distance import cdist

import gpu_clustval as cv
from gpu_clustval._statistics.transforms import to_float64
from tests import reference
from tests.support import (
    assert_main_indices,
    assert_silhouette,
    get_tolerances,
    make_blobs,
    needs_extended_precision,
)

pytestmark = needs_extended_precision

X0, LABELS = make_blobs(60, 6, 4)


def scale_clusters(factor, clusters):
    return X0 * np.where(np.isin(LABELS, clusters), factor, 1)[:, None]


def assert_every_index(source, X, metric, backend):
    options, close = {"metric": metric, "backend": backend}, get_tolerances(X)[2]
    assert_main_indices(source, X, LABELS, **options)
    assert cv.dunn_score(source, LABELS, **options) == pytest.approx(
        reference.compute_dunn(X, LABELS, metric), rel=close, abs=0
    )
    assert cv.simplified_silhouette_score(source, LABELS, **options) == pytest.approx(
        reference.compute_simplified_silhouette(X, LABELS, metric), abs=close
    )
    assert cv.dbcv_score(source, LABELS, backend=backend) == pytest.approx(
        reference.compute_dbcv(X, LABELS), abs=close
    )


def test_emulation_flushes_subnormals_like_a_gpu(device):
    import cupy

    from gpu_clustval._backends.cuda.backend import CudaBackend

    host = np.array([1e-40, 2e-38, -1.5e-38], np.float32)
    values = cupy.asarray(host)
    assert values.copy().get().tobytes() == host.tobytes()
    assert values.astype(np.float64).get().tolist() == [0, *host[1:].tolist()]
    assert (values[1:2] + values[2:]).get() == 0
    assert (cupy.asarray(np.array([1e-310])) * 2).get() == 2e-310
    sums = CudaBackend().reduce_segments(values, np.arange(4), "sum")
    assert sums.get().tolist() == [0, *host[1:].tolist()]
    assert host[0] * np.float32(2) > 0  # and the host is left as it was


def test_float64_conversion_is_exact(device):
    import cupy

    bits = np.random.default_rng(0).integers(2**32, size=4000).astype(np.uint32)
    host = np.append(bits, bits & 0x807FFFFF).view(np.float32)
    actual, finite = to_float64(cupy.asarray(host)).get(), np.isfinite(host)
    assert np.array_equal(actual[finite], host[finite]) and np.isnan(actual[~finite]).all()


SUBNORMAL = {
    "near the least normal": X0 * 1e-37,
    "all": X0 * 1e-42,
    "two clusters": scale_clusters(1e-41, [0, 1]),
    "beside a constant": np.column_stack([scale_clusters(1e-41, [0, 1]), np.ones(60)]),
    "differences only": 3e-36 + X0 * 1e-39,
}


@pytest.mark.parametrize("name", SUBNORMAL)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_float32_subnormals(name, metric, backend_name):
    X = SUBNORMAL[name].astype(np.float32)
    assert_every_index(X, X, metric, backend_name)


@pytest.mark.parametrize("name", ["near the least normal", "all", "two clusters"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation"])
def test_float32_subnormals_on_the_device(name, metric, device):
    import cupy

    X = SUBNORMAL[name].astype(np.float32)
    assert_every_index(cupy.asarray(X), X, metric, "cupy")


@pytest.mark.parametrize("factor", [1e-38, 1e-42, 1e36])
def test_extreme_float32_distances(factor, backend_name):
    matrix = (cdist(X0, X0) * factor).astype(np.float32)
    options = {"metric": "precomputed", "backend": backend_name}
    for index in (cv.silhouette_score, cv.dunn_score):
        expected = index(matrix.astype(float) / factor, LABELS, metric="precomputed")
        assert index(matrix, LABELS, **options) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "X",
    [
        scale_clusters(1e90, [0]),
        scale_clusters(1e-170, [0]),
        scale_clusters(1e-110, [0, 1]),
        X0 * 1e-310,
    ],
)
def test_clusters_of_very_different_magnitudes(X, backend_name):
    assert_silhouette(cv.silhouette(X, LABELS, backend=backend_name), X, LABELS)


@pytest.mark.parametrize(
    "X",
    [
        scale_clusters(1e170, [0]),
        scale_clusters(1e-170, [0, 1]),
        np.column_stack([scale_clusters(1e-170, [0, 1]), np.ones(60)]),
        np.column_stack([X0 * 1e-170, LABELS]),
    ],
)
def test_underflowing_differences_are_rejected(X, backend_name):
    for index in (cv.silhouette_score, cv.davies_bouldin_score, cv.dunn_score, cv.dbcv_score):
        with pytest.raises(ValueError, match="too many orders of magnitude"):
            index(X, LABELS, backend=backend_name)


@pytest.mark.parametrize("factor", [1e170, 1e-170])
@pytest.mark.parametrize("sparse", [False, True])
def test_rows_of_two_magnitudes_in_every_cluster(factor, sparse, backend_name):
    X = np.where(np.arange(60)[:, None] < 30, factor * X0, X0)
    source = scipy.sparse.csr_array(np.hstack([X, np.zeros((60, 90))])) if sparse else X
    assert_silhouette(cv.silhouette(source, LABELS, backend=backend_name), X, LABELS)
    for index in (cv.dunn_score, cv.dbcv_score):
        with pytest.raises(ValueError, match="too many orders of magnitude"):
            index(source, LABELS, backend=backend_name)


def test_values_near_the_float64_maximum(backend_name):
    X = X0 / np.abs(X0).max() * 1.7e308
    assert_main_indices(X, X, LABELS, backend=backend_name)


@pytest.mark.parametrize("pole", [[0, 0, 1], [-1, 0, 0], [0.6, 0.8, 0]])
def test_haversine_centroids_at_the_pole_and_antimeridian(pole, backend_name):
    points = pole + 0.02 * X0[:, :2] @ scipy.linalg.null_space([pole]).T
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    coordinates = np.column_stack([np.arcsin(points[:, 2]), np.arctan2(points[:, 1], points[:, 0])])
    for index in (cv.davies_bouldin_score, cv.simplified_silhouette_score, cv.dunn_score):
        actual = index(coordinates, LABELS, metric="haversine", backend=backend_name)
        assert actual == pytest.approx(index(points, LABELS, metric=compute_angle), rel=1e-9)


def compute_angle(x, y):
    return np.arctan2(np.linalg.norm(np.cross(x, y)), x @ y)


def test_huge_rows_labeled_as_noise_are_ignored():
    X, labels = scale_clusters(1e170, [0]), np.where(LABELS == 0, -1, LABELS)
    assert_silhouette(cv.silhouette(X, labels), X, labels)


def test_negligible_tiny_values_are_accepted():
    probabilities = np.exp(40 * (X0 - X0.max(axis=1, keepdims=True)))
    labels = np.where(np.arange(60) < 5, 4 + np.arange(60), LABELS)
    assert 0 < probabilities[probabilities > 0].min() < 1e-150
    assert_main_indices(probabilities, probabilities, labels)
    assert cv.dunn_score(probabilities, labels) == pytest.approx(
        reference.compute_dunn(probabilities, labels)
    )


def make_narrow_cone(angle):
    """Return rows of which two clusters lie within about this angle of one direction."""
    return np.where(LABELS[:, None] < 2, np.arange(1, 7) + angle * X0, X0)


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
def test_two_clusters_at_a_tiny_angle(metric, backend_name):
    options = {"metric": metric, "backend": backend_name}
    assert_silhouette(
        cv.silhouette(make_narrow_cone(1e-5), LABELS, **options),
        make_narrow_cone(1e-5),
        LABELS,
        metric,
    )
    X = make_narrow_cone(1e-9)
    for index in (cv.silhouette_score, cv.davies_bouldin_score, cv.dunn_score):
        with pytest.raises(cv.DegenerateClusteringError, match="clusters 0 and 1 all point"):
            index(X, LABELS, **options)
    assert cv.silhouette_score(X, np.where(LABELS < 2, LABELS, -1), **options) == pytest.approx(
        reference.compute_silhouette(X[LABELS < 2], LABELS[LABELS < 2], metric)[1], abs=1e-9
    )


def test_identical_rows_in_two_clusters_score_zero(backend_name):
    actual = cv.silhouette_samples(
        make_narrow_cone(0), LABELS, metric="cosine", backend=backend_name
    )
    assert not actual[LABELS < 2].any()


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_narrow_cone_with_varying_row_norms(metric, dtype, backend_name):
    steps = np.rint(100 * X0).astype(np.int64)
    exact = steps + np.array([3, 1, 4, 1, 5, 9]) * (10**11 if dtype is np.float64 else 10**14)
    norms = np.random.default_rng(0).integers(1, 999, size=(60, 1))
    source = (exact * norms + norms * 10**12 * (metric == "correlation")).astype(dtype)
    options = {"metric": metric, "backend": backend_name}
    # To first order in the angle, distances are those of the steps at right angles to the axis.
    axes = np.linalg.qr(np.array([exact[0], np.ones(6)][: 1 + (metric == "correlation")]).T)[0]
    across = steps - steps @ axes @ axes.T
    actual = cv.silhouette_samples(source, LABELS, **options)
    assert (
        np.abs(actual - reference.compute_silhouette(across, LABELS, "sqeuclidean")[0]).max() < 1e-8
    )
    assert (
        np.abs(actual - cv.silhouette_samples(exact.astype(dtype), LABELS, **options)).max() < 1e-10
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("gap", [1e-1, 1e-3, 1e-5, 1e-7, 1e-10, 1e-13])
def test_error_for_close_centroids_is_bounded_by_conditioning(gap, dtype, backend_name):
    means = np.array([X0[c == LABELS].mean(axis=0) for c in range(4)])
    X = (X0 - means[LABELS] + gap * means[LABELS]).astype(dtype)
    actual = cv.davies_bouldin(X, LABELS, backend=backend_name)
    expected, ratio = reference.compute_davies_bouldin(X, LABELS), actual.worst_ratio.max()
    if np.isinf(ratio):  # the centroids coincide
        assert expected > 1 / (64 * np.finfo(dtype).eps)
    else:
        allowed = get_tolerances(X)[2] + 1e-15 * ratio
        assert actual.score == pytest.approx(expected, rel=allowed)
        assert cv.calinski_harabasz_score(X, LABELS, backend=backend_name) == pytest.approx(
            reference.compute_calinski_harabasz(X, LABELS), rel=allowed, abs=0
        )


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
@pytest.mark.parametrize("angle", [1e-3, 1e-6, 1e-8])
def test_error_for_narrow_clusters_is_bounded_by_conditioning(angle, metric, backend_name):
    X = X0[LABELS] + angle * X0
    unit, options = reference.normalize_rows(X, metric), {"metric": metric, "backend": backend_name}
    allowed = 1e-10 + 1e-15 / angle
    for index, expected in (
        (cv.davies_bouldin_score, reference.compute_davies_bouldin(X, LABELS, metric)),
        (cv.calinski_harabasz_score, reference.compute_calinski_harabasz(unit, LABELS)),
        (cv.dunn_score, reference.compute_dunn(X, LABELS, metric)),
    ):
        assert index(X, LABELS, **options) == pytest.approx(expected, rel=allowed, abs=0)
