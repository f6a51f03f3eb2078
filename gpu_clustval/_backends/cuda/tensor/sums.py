"""Sums of float32 Euclidean distances on the tensor cores.

A sum takes one float16 product for each pair. If its error bound misses the budget it takes three,
and if that misses too, the direct kernel.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gpu_clustval._backends.base import Array, Distance, QueryList, SortedRows
from gpu_clustval._backends.cuda.costs import count_first_products, count_packed_bytes
from gpu_clustval._backends.cuda.launcher import Launcher, divide_up
from gpu_clustval._backends.cuda.reductions import tiles
from gpu_clustval._backends.cuda.reductions.plan import TILE_QUERIES, make_groups, slice_segments
from gpu_clustval._backends.cuda.tensor.packing import pack_rows
from gpu_clustval._backends.cuda.tensor.passes import (
    Entries,
    PackedClusters,
    PassResult,
    build_entries,
    finish_pass,
    launch_groups,
    pack_clusters,
)
from gpu_clustval._backends.segments import SegmentSlice, compute_offsets, split_segments

_EUCLIDEAN = Distance("euclidean")
_ENTRY_BYTES = 128  # an entry's indices and sums, and the temporaries of its error bound
_CLUSTER_ROWS = 16  # a cluster's padding and float64 moments take the memory of this many rows
_SIDE_FRACTION = 1 / 3  # of the scratch memory, for each side and for the entries
_CENTER_SAMPLE_ROWS = 1024  # the center only affects the speed


def count_max_rows(launcher: Launcher, feature_count: int) -> int:
    """Return how many rows of one side fit in the scratch memory, and at least a tile's."""
    row_bytes = count_packed_bytes(feature_count) + _ENTRY_BYTES
    max_rows = int(launcher.scratch_bytes * _SIDE_FRACTION) // row_bytes
    return max(max_rows - 2 * TILE_QUERIES, TILE_QUERIES)


def _slice_clusters(
    launcher: Launcher, points: SortedRows, max_rows: int = 1 << 62, max_clusters: int = 1 << 62
) -> list[SegmentSlice]:
    scratch_rows = count_max_rows(launcher, points.rows.shape[1])
    max_clusters = min(scratch_rows // _CLUSTER_ROWS, max_clusters)
    return split_segments(points.offsets, min(scratch_rows, max_rows), max_clusters)


def sum_to_clusters(
    launcher: Launcher,
    queries: Array,
    targets: SortedRows,
    work: QueryList,
    product_count: int | None = None,
) -> Array:
    """Return `Backend.reduce_to_clusters`. Both sides are centered on the target cluster."""
    out = launcher.xp.zeros(len(work.rows), np.float64)
    product_count = product_count or count_first_products(queries.shape[1])
    for span in _slice_clusters(launcher, targets):
        offsets = work.offsets[span.first : span.last + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        if entries.stop > entries.start:
            points, subset = (
                targets.slice_rows(span),
                QueryList(work.rows[entries], offsets - offsets[0]),
            )
            packed = pack_clusters(launcher, points, points.centroids)
            out[entries] += _sum_to_packed(launcher, queries, packed, subset, product_count)
            del packed  # before the next is allocated
    return out


def _sum_to_packed(
    launcher: Launcher, queries: Array, targets: PackedClusters, work: QueryList, product_count: int
) -> Array:
    out, start = launcher.xp.empty(len(work.rows), np.float64), 0
    max_rows = count_max_rows(launcher, queries.shape[1])
    for clusters, _, counts in slice_segments(np.diff(work.offsets), max_rows):
        sizes, stop = np.zeros_like(targets.points.sizes), start + int(counts.sum())
        sizes[clusters] = counts
        subset = QueryList(work.rows[start:stop], compute_offsets(sizes))
        entries = build_entries(launcher, queries, subset, targets)
        result = _run_list_pass(launcher, entries, product_count)
        out[start:stop], start = _retry_rejected(launcher, entries, result, product_count), stop
    return out


def _run_list_pass(launcher: Launcher, entries: Entries, product_count: int) -> PassResult:
    work, targets = entries.work, entries.targets
    packed = pack_rows(
        launcher,
        entries.queries,
        work.offsets,
        targets.points.centroids,
        with_low_parts=product_count == 3,
        row_indices=work.rows,
    )
    groups = _plan_list_groups(work, packed.offsets, targets, has_column_sums=False)
    sums = launch_groups(
        launcher, groups, entries, packed, work.rows, entries.mean_squares, product_count
    )
    return finish_pass(launcher, entries, packed.terms, sums, product_count)


def _plan_list_groups(
    work: QueryList, packed_offsets: np.ndarray, targets: PackedClusters, has_column_sums: bool
) -> np.ndarray:
    """Return one group for each cluster that has both rows and queries."""
    query_counts, points = np.diff(work.offsets), targets.points
    clusters = np.flatnonzero((query_counts > 0) & (points.sizes > 0))
    return make_groups(
        len(clusters),
        query_start=work.offsets[clusters],
        queries=query_counts[clusters],
        target_start=points.offsets[clusters],
        targets=points.sizes[clusters],
        row_output=work.offsets[clusters],
        column_output=work.offsets[clusters] if has_column_sums else -1,
        packed_query=packed_offsets[clusters],
        packed_target=targets.packed.offsets[clusters],
    )


def _retry_rejected(
    launcher: Launcher, entries: Entries, result: PassResult, product_count: int
) -> Array:
    """Return the sums, with the rejected ones recomputed by the next method."""
    queries, targets = entries.queries, entries.targets
    if len(result.rejected) and product_count == 1:
        result.sums[result.rejected] = _sum_to_packed(launcher, queries, targets, result.retry, 3)
    elif len(result.rejected):
        result.sums[result.rejected] = tiles.reduce_to_clusters(
            launcher, queries, targets.points, result.retry, _EUCLIDEAN, "sum"
        )
    return result.sums


def _run_symmetric_passes(
    run_pass: Callable[[int], list[PassResult]], feature_count: int
) -> tuple[list[PassResult], int]:
    """Return the results and their product count.

    A symmetric pass computes two sums for each pair, so it is repeated if over half are rejected.
    """
    if count_first_products(feature_count) == 1:
        results = run_pass(1)
        if sum(2 * result.rejected_pair_count - result.pair_count for result in results) <= 0:
            return results, 1
    return run_pass(3), 3


def sum_within_clusters(launcher: Launcher, points: SortedRows) -> Array:
    """Return `Backend.compute_intra_cluster_sums`, computing each pair once."""
    out = launcher.xp.empty(len(points.rows), np.float64)
    # The caller has already bounded the rows.
    max_clusters = count_max_rows(launcher, points.rows.shape[1]) // _CLUSTER_ROWS
    for span in split_segments(points.offsets, len(points.rows), max_clusters):
        out[span.start : span.stop] = _sum_within_slice(launcher, points.slice_rows(span))
    return out


def _sum_within_slice(launcher: Launcher, points: SortedRows) -> Array:
    targets = pack_clusters(launcher, points, points.centroids)
    work, packed = QueryList(launcher.xp.arange(len(points.rows)), points.offsets), targets.packed
    entries = build_entries(launcher, points.rows, work, targets)
    groups = _plan_list_groups(work, packed.offsets, targets, has_column_sums=True)

    def run_pass(product_count: int) -> list[PassResult]:
        sums = launch_groups(
            launcher, groups, entries, packed, None, entries.mean_squares, product_count
        )
        return [finish_pass(launcher, entries, packed.terms, sums, product_count)]

    (result,), product_count = _run_symmetric_passes(run_pass, points.rows.shape[1])
    return _retry_rejected(launcher, entries, result, product_count)


def sum_between_clusters(launcher: Launcher, a: SortedRows, b: SortedRows) -> tuple[Array, Array]:
    """Return `Backend.compute_cross_sums`. All rows share one center, for the column sums."""
    xp = launcher.xp
    to_b = xp.zeros((len(b.sizes), len(a.rows)), np.float64)
    to_a = to_b if a is b else xp.zeros((len(a.sizes), len(b.rows)), np.float64)
    for a_span, b_span in _pair_slices(launcher, a, b):
        first = a.slice_rows(a_span)
        second = first if a is b and a_span == b_span else b.slice_rows(b_span)
        sums = _sum_between_slices(launcher, first, second)
        to_b[b_span.first : b_span.last, a_span.start : a_span.stop] += sums[0]
        if second is not first:
            to_a[a_span.first : a_span.last, b_span.start : b_span.stop] += sums[1]
    return to_b, to_a


def _pair_slices(
    launcher: Launcher, a: SortedRows, b: SortedRows
) -> Iterator[tuple[SegmentSlice, SegmentSlice]]:
    # A pair of slices has an entry for each row of one and cluster of the other.
    scratch_entries = int(launcher.scratch_bytes * _SIDE_FRACTION) // (2 * _ENTRY_BYTES)
    max_entries = max(scratch_entries, 4 * TILE_QUERIES)
    mean_size = (len(a.rows) + len(b.rows)) / (len(a.sizes) + len(b.sizes))
    max_rows = max(min(math.isqrt(int(max_entries * mean_size)), max_entries), 1)
    max_rows = min(max_rows, max(len(a.rows), len(b.rows), 1))
    slice_side = partial(
        _slice_clusters, launcher, max_rows=max_rows, max_clusters=max(max_entries // max_rows, 1)
    )
    b_spans = slice_side(b)
    for index, a_span in enumerate(slice_side(a)):
        yield from ((a_span, b_span) for b_span in b_spans[index if a is b else 0 :])


def _sum_between_slices(launcher: Launcher, a: SortedRows, b: SortedRows) -> list[Array]:
    """Return the (clusters of b, rows of a) sums and, unless `a` is `b`, the reverse."""
    xp, sides = launcher.xp, [a] if a is b else [a, b]
    center = b.centroids[xp.asarray(_sample_clusters(b))].mean(axis=0, dtype=np.float64)
    packed = [pack_clusters(launcher, side, center.astype(np.float32)) for side in sides]
    all_entries = []
    for side, targets in zip(sides, reversed(packed), strict=True):
        row_count, cluster_count = len(side.rows), len(targets.points.sizes)
        rows = xp.arange(cluster_count * row_count) % row_count
        work = QueryList(rows, np.arange(cluster_count + 1) * row_count)
        all_entries.append(build_entries(launcher, side.rows, work, targets))
    groups, mean_squares = _plan_cross_groups(*packed), [each.mean_squares for each in all_entries]
    entry_offsets = compute_offsets(np.array(list(map(len, mean_squares)))).tolist()

    def run_pass(product_count: int) -> list[PassResult]:
        queries, squares = packed[0].packed, xp.concatenate(mean_squares)
        sums = launch_groups(
            launcher, groups, all_entries[0], queries, None, squares, product_count
        )
        results = []
        for index, entries in enumerate(all_entries):
            terms = packed[index].packed.terms[entries.work.rows]
            side_sums = sums[entry_offsets[index] : entry_offsets[index + 1]]
            results.append(finish_pass(launcher, entries, terms, side_sums, product_count))
        return results

    results = _run_symmetric_passes(run_pass, a.rows.shape[1])[0]
    packed.clear()
    all_entries.clear()
    for side, other, result in zip(sides, reversed(sides), results, strict=True):
        if len(result.rejected):  # about their own centers, most of these pass
            retried = sum_to_clusters(launcher, side.rows, other, result.retry, 3)
            result.sums[result.rejected] = retried
    return [
        each.sums.reshape(-1, len(side.rows)) for each, side in zip(results, sides, strict=True)
    ]


def _sample_clusters(points: SortedRows) -> np.ndarray:
    """Return the clusters of evenly spaced rows."""
    rows = np.arange(0, len(points.rows), divide_up(len(points.rows), _CENTER_SAMPLE_ROWS))
    return points.offsets.searchsorted(rows, side="right") - 1


def _plan_cross_groups(a: PackedClusters, b: PackedClusters | None = None) -> np.ndarray:
    """Return a group for each pair of clusters. Without `b`, each pair within `a` comes once."""
    targets = a if b is None else b
    is_needed = np.outer(targets.points.sizes > 0, a.points.sizes > 0)
    in_b, in_a = np.nonzero(np.tril(is_needed) if b is None else is_needed)
    a_count, b_count = len(a.points.rows), len(targets.points.rows)
    first_column_entry = 0 if b is None else len(b.points.sizes) * a_count
    return make_groups(
        len(in_a),
        query_start=a.points.offsets[in_a],
        queries=a.points.sizes[in_a],
        target_start=targets.points.offsets[in_b],
        targets=targets.points.sizes[in_b],
        row_output=in_b * a_count + a.points.offsets[in_a],
        column_output=first_column_entry + in_a * b_count + targets.points.offsets[in_b],
        packed_query=a.packed.offsets[in_a],
        packed_target=targets.packed.offsets[in_b],
    )
