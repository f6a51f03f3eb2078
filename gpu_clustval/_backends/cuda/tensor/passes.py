"""One pass of kernels/tensor_sums.cu, with the packed target clusters and their moments."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_clustval._backends.base import Array, Distance, QueryList, SortedRows
from gpu_clustval._backends.cuda import costs
from gpu_clustval._backends.cuda.launcher import Launcher, divide_up
from gpu_clustval._backends.cuda.reductions import segments
from gpu_clustval._backends.cuda.reductions.plan import TILE_QUERIES, schedule_launches
from gpu_clustval._backends.cuda.sources import Kernel
from gpu_clustval._backends.cuda.tensor import error_bound
from gpu_clustval._backends.cuda.tensor.packing import PackedRows, pack_rows
from gpu_clustval._backends.segments import compute_offsets, compute_segment_ids

_SQUARED_EUCLIDEAN = Distance("sqeuclidean")
# Near pairs among the 4,096 of a warp and tile, by the number of products. Past this many, the next
# method is faster than recomputing them.
_NEAR_PAIR_BUDGETS = {1: 32, 3: 256}
_MAX_ITEM_TARGETS = 1 << 15  # bounds the float32 additions that error_bound.py allows for


@dataclass(frozen=True)
class PackedClusters:
    """Target clusters with both of their float16 parts, and their moments."""

    points: SortedRows
    packed: PackedRows
    totals: Array  # (k,) of weight
    anchors: Array  # (k, d) float64: the mean of these rows is anchor + shift
    shifts: Array
    variances: Array
    spectra: Array  # (k, 3), as `error_bound.bound_square_errors` takes them


def pack_clusters(launcher: Launcher, points: SortedRows, centers: Array) -> PackedClusters:
    """Pack clusters about `centers`. The moments are of these rows, not of a whole cluster's."""
    xp, rows, offsets, weights = launcher.xp, points.rows, points.offsets, points.weights
    if weights is None:
        totals = xp.asarray(points.sizes.astype(np.float64))
    else:
        totals = segments.reduce_segments(launcher, weights, offsets, "sum")
    packed = pack_rows(
        launcher, rows, offsets, centers, with_low_parts=True, weights=weights, totals=totals
    )
    anchors, divisors = points.centroids.astype(np.float64), xp.where(totals > 0, totals, 1)
    shifts, squares = segments.compute_label_sums(
        launcher, rows, xp.arange(len(rows)), offsets, anchors, weights
    )
    shifts /= divisors[:, None]
    variances = xp.maximum(squares / divisors - (shifts * shifts).sum(axis=1), 0)
    spectra = _bound_spectra(launcher, points, packed)
    return PackedClusters(points, packed, totals, anchors, shifts, variances, spectra)


def _bound_spectra(launcher: Launcher, points: SortedRows, packed: PackedRows) -> Array:
    """The largest eigenvalue of a sum is at most the sum of the tiles' largest eigenvalues."""
    feature_count = points.rows.shape[1]
    tile_offsets = compute_offsets(divide_up(points.sizes, TILE_QUERIES))
    by_tile = launcher.xp.empty((int(tile_offsets[-1]), 3), np.float64)
    tables = launcher.upload_tables(points.offsets, packed.offsets, tile_offsets)
    launcher.launch(
        Kernel("tensor_spectra", wgmma=launcher.uses_wgmma),
        2 * len(by_tile),
        **packed.to_arguments("row"),
        offsets=tables[0],
        packed_offsets=tables[1],
        tile_offsets=tables[2],
        segment_count=len(points.sizes),
        feature_count=feature_count,
        product_error=error_bound.compute_product_error(feature_count, launcher.is_hopper),
        out=by_tile,
    )
    return segments.reduce_segments(launcher, by_tile, tile_offsets, "sum", is_merge_pass=True)


@dataclass(frozen=True)
class Entries:
    """The (row, cluster) pairs of `work`, before their distances are summed."""

    queries: Array
    work: QueryList
    targets: PackedClusters
    clusters: Array  # of each entry
    mean_squares: Array


def build_entries(
    launcher: Launcher, queries: Array, work: QueryList, targets: PackedClusters
) -> Entries:
    clusters = compute_segment_ids(work.offsets, launcher.xp)
    centroids = targets.anchors, targets.shifts
    squares = segments.compute_centroid_distances(
        launcher, queries, work.rows, work.offsets, *centroids, _SQUARED_EUCLIDEAN
    )
    return Entries(queries, work, targets, clusters, squares + targets.variances[clusters])


def iter_launches(
    launcher: Launcher, groups: np.ndarray, pair_steps: float
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the block count and the work list arguments of each launch of a tensor-core kernel."""
    plan = schedule_launches(
        groups,
        pair_steps,
        launcher.processor_count,
        max_items=1 << 30,
        tile_targets=2 * TILE_QUERIES,
        max_split_targets=_MAX_ITEM_TARGETS,
    )
    table, item_offsets = launcher.upload_tables(groups.view(np.int64), plan.item_offsets)
    work_list = {"groups": table, "item_offsets": item_offsets, "group_count": len(groups)}
    for first_item, item_count, steps in plan.launches:
        yield (
            item_count,
            {**work_list, "first_item": first_item, "split_targets": plan.split_targets},
        )
        launcher.throttle_launches(steps)


def launch_groups(
    launcher: Launcher,
    groups: np.ndarray,
    entries: Entries,
    packed_queries: PackedRows,
    query_rows: Array | None,
    mean_squares: Array,
    product_count: int,
) -> Array:
    """Return the kernel's two sums for each of `mean_squares`, which the groups' outputs index.

    If `packed_queries` are the targets themselves, each pair is computed once.
    """
    targets, feature_count = entries.targets, entries.queries.shape[1]
    sums = launcher.xp.zeros((len(mean_squares), 2), np.int64)
    if len(groups) == 0:
        return sums
    pair_steps = costs.estimate_tensor_pair_steps(feature_count, product_count)
    for item_count, work_list in iter_launches(launcher, groups, pair_steps):
        launcher.launch(
            Kernel("tensor_sums", entries.queries.dtype, wgmma=launcher.uses_wgmma),
            item_count,
            **packed_queries.to_arguments("query"),
            **targets.packed.to_arguments("target"),
            queries=entries.queries,
            query_rows=query_rows,
            targets=targets.points.rows,
            feature_count=feature_count,
            product_count=product_count,
            near_fraction=error_bound.NEAR_FRACTIONS[product_count],
            near_pair_budget=_NEAR_PAIR_BUDGETS[product_count],
            is_symmetric=packed_queries is targets.packed,
            mean_squares=mean_squares,
            sums=sums,
            **work_list,
        )
    return sums


@dataclass(frozen=True)
class PassResult:
    sums: Array  # of weighted distances, for each entry
    rejected: Array  # the entries whose error bound exceeds the budget
    retry: QueryList  # the same entries
    pair_count: int  # of all entries
    rejected_pair_count: int


def finish_pass(
    launcher: Launcher, entries: Entries, terms: Array, sums: Array, product_count: int
) -> PassResult:
    """Apply the error bound to the kernel's `sums`. `terms` has a row for each entry."""
    xp, targets, work = launcher.xp, entries.targets, entries.work
    square_errors = error_bound.bound_square_errors(
        terms,
        targets.spectra,
        entries.clusters,
        entries.queries.shape[1],
        product_count,
        launcher.is_hopper,
    )
    means, is_accurate = error_bound.compute_means(
        sums, entries.mean_squares, square_errors, product_count
    )
    means *= targets.totals[entries.clusters]
    rejected, offsets = xp.flatnonzero(~is_accurate), np.zeros_like(work.offsets)
    if len(rejected):
        offsets = xp.searchsorted(rejected, xp.asarray(work.offsets)).get()
    pair_counts = (int(np.diff(each) @ targets.points.sizes) for each in (work.offsets, offsets))
    return PassResult(means, rejected, QueryList(work.rows[rejected], offsets), *pair_counts)
