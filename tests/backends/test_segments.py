"""Grouping and the segmented reductions, on every backend."""

import pickle

import numpy as np
import pytest

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Distance
from gpu_clustval._backends.cpu import statistics
from gpu_clustval._backends.cpu.backend import NumpyBackend
from tests.backends import reference
from tests.backends.cases import (
    TOLERANCE,
    assert_close,
    compute_offsets,
    make_normal_rows,
    move_to_backend,
)

DTYPES = ["float32", "float64"]
SIZES = [0, 1, 64, 0, 65, 300, 3, 0]


def test_backend_can_be_pickled(backend):
    copy = pickle.loads(pickle.dumps(backend))
    with copy.activate(), copy.activate():
        assert copy.get_free_memory() > 0
        total = copy.reduce_segments(copy.asarray(np.ones(3)), np.array([0, 3]), "sum")
        assert to_host(total).tolist() == [3]


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "bool"])
def test_asarray_keeps_the_dtype_and_gives_c_order(backend, dtype):
    host = np.asfortranarray(np.arange(60).reshape(6, 10).astype(dtype))
    for source in (host, backend.asarray(host.T).T):
        result = backend.asarray(source)
        assert result.flags.c_contiguous and result.dtype == dtype
        np.testing.assert_array_equal(to_host(result), host)


@pytest.mark.parametrize(
    ("count", "groups"), [(0, 3), (900, 1), (900, 255), (900, 256), (50, 70000)]
)
def test_group_codes_is_stable(backend, count, groups):
    codes = np.random.default_rng(0).integers(groups, size=count).astype(np.int32)
    codes[:1] = groups - 1
    order, offsets = backend.group_codes(backend.asarray(codes), groups)
    assert order.dtype == offsets.dtype == np.int64 and isinstance(offsets, np.ndarray)
    np.testing.assert_array_equal(to_host(order), np.argsort(codes, kind="stable"))
    np.testing.assert_array_equal(offsets, compute_offsets(np.bincount(codes, minlength=groups)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["sum", "min", "max"])
@pytest.mark.parametrize("tail", [(), (5,)])
def test_reduce_segments(backend, dtype, reduction, tail):
    offsets = compute_offsets([*SIZES, 4200])  # the last takes three passes on a GPU
    values = np.random.default_rng(0).uniform(1, 2, (offsets[-1], *tail)).astype(dtype)
    result = backend.reduce_segments(backend.asarray(values), offsets, reduction)
    assert_close(result, reference.reduce_segments(values, offsets, reduction), 1e-13)


@pytest.mark.parametrize("reduction", ["sum", "min", "max"])
def test_nan_propagates_only_within_its_segment(backend, reduction):
    values = backend.asarray(np.array([1.0, np.nan, 2.0, 3.0]))
    result = backend.reduce_segments(values, np.array([0, 3, 4]), reduction)
    np.testing.assert_array_equal(to_host(result), [np.nan, 3])


def make_cluster_order(rows, sizes):
    """Return an order that leaves the last rows out, its starts, and each position's cluster."""
    order = np.random.default_rng(3).permutation(len(rows))
    return order, compute_offsets(sizes), np.repeat(np.arange(len(sizes)), sizes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("n_features", "sizes"), [(1, SIZES), (7, SIZES), (128, SIZES), (4096, [70, 5]), (3, [5] * 200)]
)
def test_label_sums_under_an_offset(backend, dtype, weighted, n_features, sizes):
    rows = make_normal_rows(sum(sizes) + 9, n_features, dtype) + 1e4
    order, offsets, clusters = make_cluster_order(rows, sizes)
    anchors = make_normal_rows(len(sizes), n_features, "float64") + 1e4
    weights = np.random.default_rng(1).uniform(0, 3, len(rows)) if weighted else None
    sums, squares = backend.compute_label_sums(
        move_to_backend(backend, rows),
        move_to_backend(backend, order),
        offsets,
        move_to_backend(backend, anchors),
        move_to_backend(backend, weights),
    )
    members = order[: offsets[-1]]
    residuals = rows[members] - anchors[clusters]
    terms = residuals * weights[members, None] if weighted else residuals
    assert_close(sums, reference.reduce_segments(terms, offsets), 1e-13, atol=1e-12)
    assert_close(squares, reference.reduce_segments(terms * residuals, offsets).sum(axis=1), 1e-13)


@pytest.mark.parametrize(
    ("dtype", "offset"), [(np.float32, 0), (np.float32, 1e4), (np.float64, 1e9)]
)
def test_label_sums_in_row_order_are_accurate_for_distant_and_small_clusters(
    monkeypatch, dtype, offset
):
    calls, sum_in_row_order = [], statistics._sum_in_row_order
    monkeypatch.setattr(
        statistics, "_sum_in_row_order", lambda *a: calls.append(a) or sum_in_row_order(*a)
    )
    sizes = [0, 1, 90_000, 0, 300, 2, 20_000, 5]
    rows = (make_normal_rows(sum(sizes), 48) + np.float64(offset)).astype(dtype)
    order, offsets, clusters = make_cluster_order(rows, sizes)
    rows[order[clusters == 4]] += 1e6
    rows[order[-2], 3] = np.nan
    anchors = rows[order[offsets[:-1]]].astype(np.float64)
    sums, squares = NumpyBackend().compute_label_sums(rows, order, offsets, anchors, None)
    residuals = rows[order] - anchors[clusters]
    assert len(calls) == 1
    np.testing.assert_allclose(sums, reference.reduce_segments(residuals, offsets), 1e-11, 1e-9)
    expected = reference.reduce_segments(residuals**2, offsets).sum(axis=1)
    np.testing.assert_allclose(squares, expected, 1e-11)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_label_sums_propagate_non_finite_values(backend, bad):
    rows = make_normal_rows(8, 3)
    rows[6, 1] = bad
    on_backend = [backend.asarray(value) for value in (rows, np.arange(8), np.zeros((2, 3)))]
    sums, squares = backend.compute_label_sums(
        *on_backend[:2], np.array([0, 4, 8]), on_backend[2], None
    )
    assert np.isfinite(to_host(sums)).tolist() == [[True] * 3, [True, False, True]]
    assert np.isfinite(to_host(squares)).tolist() == [True, False]


def compute_centroid_distances(backend, rows, sizes, anchors, shifts, distance):
    order, offsets, clusters = make_cluster_order(rows, sizes)
    on_backend = [backend.asarray(value) for value in (rows, order, anchors, shifts)]
    result = backend.compute_centroid_distances(*on_backend[:2], offsets, *on_backend[2:], distance)
    return result, rows[order[: offsets[-1]]], clusters


def compute_paired_reference(a, b, distance):
    return np.array(
        [
            reference.compute_distances(x[None], y[None], distance)[0, 0]
            for x, y in zip(a, b, strict=True)
        ]
    )


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e4), ("float64", 1.7e9)])
@pytest.mark.parametrize(
    ("kind", "n_features"),
    [
        *[("euclidean", n_features) for n_features in (1, 6, 128, 4096)],
        *[(kind, 37) for kind in ("sqeuclidean", "manhattan", "chebyshev", "minkowski")],
    ],
)
def test_centroids_are_not_rounded(backend, dtype, offset, kind, n_features):
    sizes, distance = [0, 1, 4, 0, 45, 3], Distance(kind, 3.5)
    rows = (make_normal_rows(sum(sizes) + 2, n_features, "float64") + offset).astype(dtype)
    anchors = make_normal_rows(len(sizes), n_features, "float64", seed=4) + offset
    shifts = make_normal_rows(len(sizes), n_features, "float64", seed=5) / 1000
    result, members, clusters = compute_centroid_distances(
        backend, rows, sizes, anchors, shifts, distance
    )
    expected = compute_paired_reference(members - anchors[clusters], shifts[clusters], distance)
    assert_close(result, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "n_features"), [("hamming", 9), ("jaccard", 9), ("haversine", 2)])
def test_centroid_distances_that_depend_on_the_origin(backend, dtype, kind, n_features):
    rng, sizes = np.random.default_rng(0), [20, 13]
    rows = rng.integers(2, size=(33, n_features)).astype(dtype)
    anchors, shifts = rng.integers(2, size=(2, 2, n_features)) / 2
    result, members, clusters = compute_centroid_distances(
        backend, rows, sizes, anchors, shifts, Distance(kind)
    )
    expected = compute_paired_reference(
        members.astype(float), (anchors + shifts)[clusters], Distance(kind)
    )
    assert_close(result, expected, TOLERANCE[dtype])
