"""Inputs for the backends, and checks of their answers against reference.py."""

import numpy as np

from gpu_clustval._backends import segments
from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Distance, QueryList, SortedRows
from tests.backends import reference

EUCLIDEAN = Distance("euclidean")
# A silhouette moves by at most the relative error of its two means, and may move by 1e-6 or 1e-12.
TOLERANCE = {"float32": 1e-6, "float64": 1e-12}


def compute_offsets(sizes):
    return segments.compute_offsets(np.array(sizes))


def make_normal_rows(count, n_features, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal((count, n_features)).astype(dtype)


def make_sorted_rows(rows, sizes, weighted=False):
    offsets = compute_offsets(sizes)
    assert offsets[-1] == len(rows)
    means = reference.reduce_segments(rows, offsets) / np.maximum(sizes, 1)[:, None]
    weights = np.random.default_rng(1).uniform(0, 3, len(rows)) if weighted else None
    return SortedRows(rows, offsets, means.astype(rows.dtype), weights)


def make_query_list(query_count, query_counts):
    return QueryList(
        np.random.default_rng(2).integers(query_count, size=sum(query_counts)),
        compute_offsets(query_counts),
    )


def move_to_backend(backend, value):
    if isinstance(value, SortedRows):
        rows, centroids, weights = (
            move_to_backend(backend, v) for v in (value.rows, value.centroids, value.weights)
        )
        return SortedRows(rows, value.offsets, centroids, weights)
    if isinstance(value, QueryList):
        return QueryList(move_to_backend(backend, value.rows), value.offsets)
    return None if value is None else backend.asarray(value)


def assert_close(result, expected, tolerance, dtype="float64", atol=0.0):
    result = to_host(result)
    assert (result.dtype, result.shape) == (dtype, expected.shape)
    np.testing.assert_allclose(result, expected.astype(float), tolerance, atol, equal_nan=False)


def check_reduce_to_clusters(backend, queries, targets, work, distance=EUCLIDEAN, reduction="sum"):
    on_backend = (move_to_backend(backend, value) for value in (queries, targets, work))
    expected = reference.reduce_to_clusters(queries, targets, work, distance, reduction)
    result = backend.reduce_to_clusters(*on_backend, distance, reduction)
    assert_close(result, expected, TOLERANCE[queries.dtype.name])


def check_cross_sums(backend, a, b, distance=EUCLIDEAN):
    a_on_backend = move_to_backend(backend, a)
    to_b, to_a = backend.compute_cross_sums(
        a_on_backend, a_on_backend if a is b else move_to_backend(backend, b), distance
    )
    tolerance = TOLERANCE[a.rows.dtype.name]
    assert_close(to_b, reference.reduce_to_all_clusters(a.rows, b, distance), tolerance)
    assert_close(to_a, reference.reduce_to_all_clusters(b.rows, a, distance), tolerance)
