"""The fused search for nearest centroids, against float64 distances."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn import metrics

import gpu_clustval as cv
from gpu_clustval._backends.base import CentroidSearch
from tests.backends.cases import make_normal_rows, move_to_backend
from tests.support import make_blobs

pytestmark = pytest.mark.filterwarnings("error::gpu_clustval._errors.SlowPathWarning")


def search_centroids(backend, rows, anchors, offsets=None, assigned=None, **options):
    search = CentroidSearch(
        move_to_backend(backend, anchors), None, move_to_backend(backend, offsets), **options
    )
    result = backend.find_nearest_centroids(
        move_to_backend(backend, rows), search, move_to_backend(backend, assigned)
    )
    return type(result)(*(array.get() for array in result))


@pytest.mark.parametrize(
    ("dtype", "feature_count", "k"), [("float32", 70, 300), ("float64", 3, 2), ("float16", 64, 129)]
)
def test_result_matches_float64_distances(tensor_backend, dtype, feature_count, k):
    rows, anchors = (
        make_normal_rows(131, feature_count, dtype) + 50,
        make_normal_rows(k, feature_count, "f8", 1) + 50,
    )
    rng = np.random.default_rng(0)
    offsets, assigned = rng.random(k), rng.integers(k + 1, size=131)
    result = search_centroids(tensor_backend, rows, anchors, offsets, assigned)

    squares = cdist(rows, anchors, "sqeuclidean") + offsets
    is_assigned = assigned[:, None] == np.arange(k)
    np.testing.assert_allclose(result.assigned_squares, (squares * is_assigned).sum(axis=1), 1e-13)
    squares[is_assigned] = np.inf
    nearest, runner_up = np.sort(squares, axis=1)[:, :2].T
    np.testing.assert_array_equal(result.indices, squares.argmin(axis=1))
    np.testing.assert_allclose(result.squares, nearest, 1e-13)
    assert (result.runner_up_squares <= runner_up).all()


def test_unmeasured_squares_are_close_bounds(tensor_backend):
    rows, anchors = make_normal_rows(100, 64), make_normal_rows(200, 64, "f8", 1)
    result = search_centroids(tensor_backend, rows, anchors, needs_squares=False)
    nearest, runner_up = np.sort(cdist(rows, anchors, "sqeuclidean"), axis=1)[:, :2].T
    for gaps in (result.squares - nearest, runner_up - result.runner_up_squares):
        assert gaps.min() > -1e-12 and gaps.max() < 0.003 * nearest.min()


def test_margin_covers_aligned_rounding_errors(tensor_backend):
    """Rounding to float16 moves the row by 0.49 ulp in every feature, across the bisector."""
    row = np.full((1, 64), 1 + 0.49 * 2.0**-10, np.float32)
    anchors = np.zeros((3, 64))
    anchors[1], anchors[2] = 2 + 0.9 * 2.0**-10, -2
    expected = cdist(row, anchors).argmin()
    assert (expected, cdist(row.astype(np.float16), anchors).argmin()) == (1, 0)
    assert search_centroids(tensor_backend, row, anchors).indices[0] == expected


def test_first_of_equal_centroids_wins(tensor_backend):
    anchors = np.tile(make_normal_rows(7, 20, "f8"), (2, 1))
    assert search_centroids(tensor_backend, anchors, anchors).indices.tolist() == [*range(7)] * 2


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_row_out_of_range_is_unresolved(tensor_backend, value):
    rows, anchors = make_normal_rows(3, 20), make_normal_rows(9, 20, "f8", 1)
    rows[1, 0] = value
    assert (search_centroids(tensor_backend, rows, anchors).indices < 0).tolist() == [0, 1, 0]


@pytest.mark.parametrize("separation", [0, 1e4])
def test_silhouette_matches_scikit_learn(forced_tensor_cores, separation):
    """Two distant groups of clusters leave their rows unresolved, for the stored tiles."""
    labels = np.arange(240) % 80
    X = make_normal_rows(240, 24, "f8") + separation * (labels[:, None] % 2)
    result = cv.silhouette_samples(X, labels, metric="sqeuclidean", backend="cupy")
    expected = metrics.silhouette_samples(cdist(X, X, "sqeuclidean"), labels, metric="precomputed")
    np.testing.assert_allclose(result, expected, atol=1e-10)
    assert forced_tensor_cores is None or "tensor_nearest" in forced_tensor_cores.launched


def test_predict_matches_the_cpu(forced_tensor_cores):
    X, labels = make_blobs(200, 24, 20, dtype=np.float32)
    on_gpu, on_cpu = (cv.DriftMonitor(X, labels, backend=name) for name in ("cupy", "numpy"))
    np.testing.assert_array_equal(
        on_gpu.predict(make_normal_rows(200, 24)), on_cpu.predict(make_normal_rows(200, 24))
    )


def test_predict_resolves_subnormal_rows(forced_tensor_cores):
    X = np.repeat([[-1.0], [0.9], [5], [9]], 5, axis=0) * np.ones(16)
    X, labels = (X * 2.0**-135).astype(np.float32), np.repeat(range(4), 5)
    monitor = cv.DriftMonitor(X, labels, backend="cupy")
    np.testing.assert_array_equal(monitor.predict(X), labels)
