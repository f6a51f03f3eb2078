"""The exact Euclidean silhouette, computed only for the clusters that bounds cannot exclude.

A query is one row's sum of distances to one cluster. Each row queries its assigned cluster, the
best-ranked other cluster, and then the clusters whose lower bound is below the best mean so far.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np

from gpu_clustval._backends.arrays import ArrayRecord, get_namespace
from gpu_clustval._backends.base import Array, Backend, Distance, QueryList, Reduction, SortedRows
from gpu_clustval._backends.products import pack_rows
from gpu_clustval._backends.segments import split_evenly, split_into_tiles, split_segments
from gpu_clustval._execution.partition import Partition
from gpu_clustval._execution.progress import ProgressCallback, ignore_progress, scale_progress
from gpu_clustval._indices.silhouette.solvers.bounds import Bounds, Candidates, PrefilterResult
from gpu_clustval._indices.silhouette.solvers.brute_force import solve_by_brute_force
from gpu_clustval._statistics.centroids import split_into_product_tiles
from gpu_clustval._statistics.nearest_clusters import (
    TIE_TOLERANCES,
    NearestClusters,
    record_nearest,
)

EUCLIDEAN = Distance("euclidean")
SQUARED_DOT = Distance("squared_dot")
BYTES_PER_CANDIDATE, BYTES_PER_ROW = 72, 64
# A block takes about one second. In a smaller block, each cluster would have too few queries.
MIN_BLOCK_ROWS = 8192


@dataclass(frozen=True)
class PruningPlan(ArrayRecord):
    bounds: Bounds
    row_cost: float  # the expected multiply-adds per row
    memory: int  # the working memory, in bytes


def solve_by_pruning(
    backend: Backend,
    partition: Partition,
    plan: PruningPlan,
    progress_callback: ProgressCallback,
    limits: Array | None = None,
) -> NearestClusters:
    """Solve a partition of complete clusters. `limits` are known upper bounds on b^2."""
    rows, sizes = partition.points.rows, partition.points.sizes
    pair_cost = backend.estimate_pair_cost(rows.shape[1], EUCLIDEAN.kind, rows.dtype)
    fraction = min(1, float((sizes**2.0).sum()) * pair_cost / 2 / (plan.row_cost * len(rows)))
    intra = _compute_intra_cluster_means(
        backend, partition, scale_progress(progress_callback, fraction)
    )
    assigned, on_progress = (
        partition.compute_local_codes(),
        scale_progress(progress_callback, 1 - fraction),
    )
    result = find_nearest_clusters(backend, partition, plan, rows, assigned, limits, on_progress)
    return replace(result, intra=intra)


def _compute_intra_cluster_means(
    backend: Backend, partition: Partition, progress_callback: ProgressCallback
) -> Array:
    """Return each row's mean distance to its cluster. Large clusters compute each pair once."""
    xp, points, codes = backend.xp, partition.points, partition.compute_local_codes()
    max_fused_rows = backend.get_max_intra_cluster_rows(points.rows.shape[1])
    max_rows = max_fused_rows or backend.hardware.max_cross_rows
    fractions = points.sizes**2.0 / (points.sizes**2.0).sum()
    means = xp.zeros(partition.n_rows)
    for span in split_segments(points.offsets, max_rows, max_unsplit_rows=partition.n_rows):
        group, rows = partition.slice_rows(span), slice(span.start, span.stop)
        progress = scale_progress(progress_callback, fractions[span.first : span.last].sum())
        if group.n_rows > max_rows:
            means[rows] = solve_by_brute_force(backend, EUCLIDEAN, group, group, progress)[0].intra
        elif max_fused_rows:
            sums = backend.compute_intra_cluster_sums(group.points, EUCLIDEAN, progress)
            means[rows] = sums / partition.totals[codes[rows]]
    if not max_fused_rows:  # one call for all small clusters keeps the thread pool busy
        is_small = (points.sizes > 1) & (points.sizes <= max_rows)
        small = xp.flatnonzero(xp.asarray(is_small)[codes])
        means[small] = compute_mean_distances(backend, points.rows, partition, small, codes[small])
        progress_callback(fractions[is_small].sum())
    return means


def find_nearest_clusters(
    backend: Backend,
    targets: Partition,
    plan: PruningPlan,
    queries: Array,
    assigned: Array | None,
    limits: Array | None,
    progress_callback: ProgressCallback = ignore_progress,
) -> NearestClusters:
    """Return b and the neighbor of `queries` among the complete clusters of `targets`.

    `assigned` is each query's own cluster in `targets`, and `limits` are upper bounds on b^2.
    """
    xp, results = backend.xp, []
    blocks = _iterate_blocks(backend, plan, queries, assigned, limits)
    for rows, packed, (best_clusters, block_limits, candidates) in blocks:
        result = NearestClusters.create_empty(
            xp, len(rows), TIE_TOLERANCES[plan.bounds.center.dtype]
        )
        is_best = candidates.clusters == best_clusters[candidates.rows]
        indices, clusters, _ = candidates.take(xp.flatnonzero(is_best))
        result.nearest[indices] = compute_mean_distances(backend, rows, targets, indices, clusters)
        result.neighbor[indices] = clusters + targets.first_code

        block_limits = xp.minimum(block_limits, result.nearest**2)
        remaining = candidates.take(xp.flatnonzero(~is_best))
        remaining = filter_by_moments(backend, plan.bounds, remaining, block_limits)
        indices, clusters, _ = filter_by_factors(
            backend, plan.bounds, remaining, block_limits, packed
        )
        means = compute_mean_distances(backend, rows, targets, indices, clusters)
        record_nearest(result, indices, clusters + targets.first_code, means, backend)
        results.append(result)
        progress_callback(len(rows) / len(queries))
    return NearestClusters.concatenate(results)


def _iterate_blocks(
    backend: Backend, plan: PruningPlan, queries: Array, assigned: Array, limits: Array | None
) -> Iterator[tuple[Array, Array | None, PrefilterResult]]:
    """Yield blocks of `queries`, their packed form if there are factors, and their candidates.

    The rows get half of `plan.memory`. A block ends early if its candidates fill the other half.
    """
    bounds, n_columns, center = plan.bounds, queries.shape[1] + 2, plan.bounds.center
    packed_bytes = 0 if bounds.factors is None else n_columns * center.dtype.itemsize
    max_rows = max(MIN_BLOCK_ROWS, int(backend.hardware.batch_cost / plan.row_cost))
    max_rows = min(max_rows, plan.memory // 2 // (BYTES_PER_ROW + packed_bytes))
    blocks, buffer = split_evenly(0, len(queries), max_rows), None
    if packed_bytes:
        buffer = backend.xp.empty((len(queries) // len(blocks) + 1, n_columns), center.dtype)
    for block in blocks:
        rows, pending, start, count = queries[block], [], 0, 0
        arrays = rows, _slice_rows(assigned, block), _slice_rows(limits, block), buffer
        tiles = split_into_product_tiles(backend, rows, len(bounds.sigma2))
        results = backend.map(partial(_prefilter_tile, bounds, *arrays), tiles)
        for tile, result in zip(tiles, results, strict=True):
            pending.append(result)
            count += len(result.candidates.rows)
            if tile is tiles[-1] or count * BYTES_PER_CANDIDATE > plan.memory // 2:
                span, result = slice(start, tile.stop), _concatenate_results(pending)
                pending, start, count = [], tile.stop, 0
                yield rows[span], _slice_rows(buffer, span), result


def prefilter_rows(
    backend: Backend, bounds: Bounds, rows: Array, assigned: Array, limits: Array | None = None
) -> PrefilterResult:
    """Apply `Bounds.prefilter` to a few rows, whose candidates all fit in memory."""
    prefilter = partial(_prefilter_tile, bounds, rows, assigned, limits, None, all_members=False)
    tiles = split_into_product_tiles(backend, rows, len(bounds.sigma2))
    return _concatenate_results(list(backend.map(prefilter, tiles)))


def _prefilter_tile(
    bounds: Bounds,
    rows: Array,
    assigned: Array,
    limits: Array,
    buffer: Array,
    tile: slice,
    all_members: bool = True,
) -> PrefilterResult:
    packed = pack_rows(
        get_namespace(rows), rows[tile], bounds.center, out=_slice_rows(buffer, tile)
    )
    return bounds.prefilter(
        packed, _slice_rows(assigned, tile), _slice_rows(limits, tile), all_members
    )


def filter_by_moments(
    backend: Backend, bounds: Bounds, candidates: Candidates, limits: Array
) -> Candidates:
    """Return the candidates whose lower bound is within their row's limit."""
    return candidates.take(
        backend.xp.flatnonzero(_test_bounds(backend, bounds, candidates, limits))
    )


def filter_by_factors(
    backend: Backend, bounds: Bounds, candidates: Candidates, limits: Array, packed: Array
) -> Candidates:
    """Like `filter_by_moments`, with the tighter bound of the clusters that have factors."""
    if bounds.factors is None:
        return candidates
    keep = backend.xp.asarray(bounds.factors.sizes == 0)[candidates.clusters]
    projected = backend.xp.flatnonzero(~keep)
    subset = candidates.take(projected)
    projections = reduce_pairs(backend, packed, bounds.factors, *subset[:2], SQUARED_DOT)
    keep[projected] = _test_bounds(backend, bounds, subset, limits, projections)
    return candidates.take(backend.xp.flatnonzero(keep))


def _test_bounds(
    backend: Backend, bounds: Bounds, pairs: Candidates, limits: Array, projections: Array = None
) -> Array:
    def test_tile(tile: slice) -> Array:
        lower = bounds.compute_lower_bounds(pairs.take(tile), _slice_rows(projections, tile))
        return lower <= limits[pairs.rows[tile]]

    masks = backend.map(test_tile, split_into_tiles(backend, len(pairs.rows), 64))
    return backend.xp.concatenate([backend.xp.zeros(0, bool), *masks])


def compute_mean_distances(
    backend: Backend, queries: Array, targets: Partition, rows: Array, clusters: Array
) -> Array:
    """Return the mean Euclidean distance from `queries[rows[i]]` to `clusters[i]`, for each i."""
    sums = reduce_pairs(backend, queries, targets.points, rows, clusters, EUCLIDEAN)
    return sums / targets.totals[clusters]


def reduce_pairs(
    backend: Backend,
    queries: Array,
    targets: SortedRows,
    rows: Array,
    clusters: Array,
    distance: Distance,
    reduction: Reduction = "sum",
) -> Array:
    """Reduce the distances of (row, cluster) pairs in any order, and return them in that order."""
    values = backend.xp.empty(len(rows))
    if len(rows):
        order, offsets = backend.group_codes(clusters, len(targets.offsets) - 1)
        pairs = QueryList(rows[order].astype(np.int64, copy=False), offsets)
        values[order] = backend.reduce_to_clusters(queries, targets, pairs, distance, reduction)
    return values


def _concatenate_results(tiles: list[PrefilterResult]) -> PrefilterResult:
    """Concatenate the results of consecutive tiles, and renumber their rows."""
    if len(tiles) == 1:
        return tiles[0]
    best_clusters, limits, candidates = zip(*tiles, strict=True)
    rows, clusters, mu = zip(*candidates, strict=True)
    starts = np.cumsum([0, *map(len, limits[:-1])]).tolist()
    concatenate = get_namespace(limits[0]).concatenate
    joined = Candidates(*map(concatenate, (list(map(add, rows, starts)), clusters, mu)))
    return PrefilterResult(concatenate(best_clusters), concatenate(limits), joined)


def _slice_rows(array: Array | None, rows: slice) -> Array | None:
    return None if array is None else array[rows]
