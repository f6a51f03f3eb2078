"""`compute_distances`, `reduce_to_clusters` and `compute_cross_sums`, on every backend."""

import numpy as np
import pytest

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Distance, SortedRows
from gpu_clustval._backends.cuda.sources import METRIC_STRUCTS
from tests.backends import reference
from tests.backends.cases import (
    EUCLIDEAN,
    TOLERANCE,
    assert_close,
    check_cross_sums,
    check_reduce_to_clusters,
    make_normal_rows,
    make_query_list,
    make_sorted_rows,
    move_to_backend,
)

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])

SIZES = [0, 1, 64, 0, 65, 300, 3]
QUERY_COUNTS = [2, 5, 0, 0, 128, 131, 1]


def make_metric_rows(kind, count, dtype, seed):
    rng = np.random.default_rng(seed)
    if kind == "haversine":
        return rng.uniform([-1.5, -3], [1.5, 3], (count, 2)).astype(dtype)
    if kind in ("hamming", "jaccard"):
        rows = rng.integers(3, size=(count, 37)).astype(dtype)
        rows[0] = 0
        return rows
    return rng.uniform(0, 1, (count, 37)).astype(dtype)


@pytest.mark.parametrize("kind", METRIC_STRUCTS)
def test_every_metric(backend, dtype, kind):
    distance = Distance(kind, 2.7)
    a, b = make_metric_rows(kind, 130, dtype, seed=0), make_metric_rows(kind, 67, dtype, seed=1)
    result = backend.compute_distances(backend.asarray(a), backend.asarray(b), distance)
    assert_close(result, reference.compute_distances(a, b, distance), 2 * TOLERANCE[dtype], dtype)
    check_reduce_to_clusters(
        backend, a, make_sorted_rows(b, [2, 65]), make_query_list(130, [9, 20]), distance
    )
    check_cross_sums(
        backend, make_sorted_rows(a[:100], [100]), make_sorted_rows(b[:60], [60]), distance
    )


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_minkowski_of_a_high_order_stays_in_range(backend, dtype, scale):
    rows, distance = make_normal_rows(20, 9, dtype) * scale, Distance("minkowski", 500.0)
    result = backend.compute_distances(backend.asarray(rows), backend.asarray(rows), distance)
    assert_close(result, reference.compute_distances(rows, rows, distance), TOLERANCE[dtype], dtype)


@pytest.mark.parametrize("reduction", ["sum", "min", "max"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n_features", [1, 8, 35])
def test_reduce_to_clusters(backend, dtype, reduction, weighted, n_features):
    dtype = dtype if reduction == "sum" else "float64"  # as the indices ask for extremes
    targets = make_sorted_rows(make_normal_rows(sum(SIZES), n_features, dtype), SIZES, weighted)
    queries = make_normal_rows(90, n_features, dtype, seed=1)
    check_reduce_to_clusters(
        backend, queries, targets, make_query_list(90, QUERY_COUNTS), EUCLIDEAN, reduction
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("a_sizes", "b_sizes"),
    [([250, 0, 128], [0, 380, 61]), ([3] * 50 + [0, 1], [2] * 40), ([1], [1])],
    ids=["large", "tiny", "single"],
)
def test_cross_sums(backend, dtype, weighted, a_sizes, b_sizes):
    a = make_sorted_rows(make_normal_rows(sum(a_sizes), 33, dtype), a_sizes, weighted)
    b = make_sorted_rows(make_normal_rows(sum(b_sizes), 33, dtype, seed=1), b_sizes, weighted)
    check_cross_sums(backend, a, b)
    check_cross_sums(backend, a, a)


def test_empty_queries(backend, dtype):
    rows = make_normal_rows(5, 3, dtype)
    check_reduce_to_clusters(
        backend, rows, make_sorted_rows(rows, [2, 3]), make_query_list(5, [0, 0])
    )
    result = backend.compute_distances(backend.asarray(rows[:0]), backend.asarray(rows), EUCLIDEAN)
    assert result.shape == (0, 5)


@pytest.mark.parametrize("kind", ["euclidean", "sqeuclidean", "manhattan"])
def test_few_distinct_points_in_many_features(backend, dtype, kind):
    """Every pair repeats one of a few rounding errors, and every feature too: none averages out."""
    dtype = "float64" if kind == "sqeuclidean" else dtype  # as the indices ask for squares
    distinct = np.array([0.1, 0.37, 0.83, 1.9])[:, None] * np.ones(4096)
    distinct[3] = make_normal_rows(1, 4096)
    rows = distinct[np.arange(24) % 4].astype(dtype)
    check_reduce_to_clusters(
        backend,
        rows,
        make_sorted_rows(rows, [1, 2, 21]),
        make_query_list(24, [8] * 3),
        Distance(kind),
    )


def test_duplicates_under_an_offset(backend, dtype):
    rows = np.repeat(make_normal_rows(60, 20, dtype) + 1e4, 2, axis=0)
    points = make_sorted_rows(rows, [2, 118])
    check_reduce_to_clusters(backend, rows, points, make_query_list(120, [120, 120]))
    check_cross_sums(backend, points, points)


def test_unaligned_rows(backend, dtype):
    host = make_normal_rows(70, 8, dtype)
    shifted = backend.asarray(np.append(host.ravel()[:1], host))[1:].reshape(70, 8)
    points, work = make_sorted_rows(host, [70]), make_query_list(70, [40])
    on_backend = SortedRows(shifted, points.offsets, move_to_backend(backend, points.centroids))
    result = backend.reduce_to_clusters(
        shifted, on_backend, move_to_backend(backend, work), EUCLIDEAN
    )
    assert_close(
        result, reference.reduce_to_clusters(host, points, work, EUCLIDEAN), TOLERANCE[dtype]
    )


def test_results_are_bitwise_reproducible(backend, dtype):
    points = move_to_backend(
        backend, make_sorted_rows(make_normal_rows(400, 5, dtype), [140, 260], weighted=True)
    )
    first, second = (
        to_host(backend.compute_cross_sums(points, points, EUCLIDEAN)[0]) for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
