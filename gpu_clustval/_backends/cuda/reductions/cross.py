"""`Backend.compute_cross_sums` by the direct kernels: one group for each pair of clusters."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpu_clustval._backends.base import Array, Distance, SortedRows
from gpu_clustval._backends.cuda.costs import (
    BYTE_STEPS,
    GROUP_STEPS,
    estimate_direct_pair_steps,
    estimate_packing_steps,
    estimate_tensor_pair_steps,
)
from gpu_clustval._backends.cuda.launcher import Launcher, divide_up
from gpu_clustval._backends.cuda.reductions.plan import (
    TILE_QUERIES,
    TILE_TARGETS,
    count_padded_pairs,
    make_groups,
    round_up,
    slice_segments,
)
from gpu_clustval._backends.cuda.reductions.segments import reduce_segments
from gpu_clustval._backends.cuda.reductions.tiles import (
    COLUMN_PARTIALS_FRACTION,
    TileOperands,
    compute_distances,
    reduce_groups,
)
from gpu_clustval._backends.segments import compute_offsets


@dataclass(frozen=True)
class _RowSlice:
    """A slice of one side's rows, and the part of each cluster that lies in it."""

    clusters: slice
    offsets: np.ndarray  # (clusters + 1,) into the side's rows

    @property
    def rows(self) -> slice:
        return slice(int(self.offsets[0]), int(self.offsets[-1]))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)


def compute_cross_sums(
    launcher: Launcher, a: SortedRows, b: SortedRows, distance: Distance
) -> tuple[Array, Array]:
    fused, stored, _ = estimate_steps(a, b)
    if fused <= stored:
        return _sum_fused_tiles(launcher, a, b, distance)
    to_b = _sum_stored_tiles(launcher, a, b, distance)
    return to_b, to_b if a is b else _sum_stored_tiles(launcher, b, a, distance)


def estimate_steps(a: SortedRows, b: SortedRows) -> tuple[float, float, float]:
    """Return the cost by the direct kernel, by stored tiles, and by the tensor cores."""
    feature_count = a.rows.shape[1]
    fraction = 0.5 if a is b else 1.0
    planning = GROUP_STEPS * np.count_nonzero(a.sizes) * np.count_nonzero(b.sizes)
    queries = round_up(a.sizes, TILE_QUERIES).sum()
    direct = count_padded_pairs(queries, round_up(b.sizes, TILE_TARGETS).sum())
    tensor = count_padded_pairs(queries, round_up(b.sizes, TILE_QUERIES).sum())
    entry_count = len(a.rows) * len(b.sizes) + len(b.rows) * len(a.sizes)  # each reads its row
    stored_pair_steps = estimate_direct_pair_steps(feature_count) + 2 * a.rows.itemsize * BYTE_STEPS
    return (
        fraction * (planning + direct * estimate_direct_pair_steps(feature_count)),
        fraction * 2 * count_padded_pairs(len(a.rows), len(b.rows)) * stored_pair_steps,
        fraction * (planning + tensor * estimate_tensor_pair_steps(feature_count))
        + estimate_packing_steps(len(a.rows) + len(b.rows), feature_count)
        + fraction * entry_count * feature_count * a.rows.itemsize * BYTE_STEPS,
    )


def _sum_stored_tiles(
    launcher: Launcher, sources: SortedRows, targets: SortedRows, distance: Distance
) -> Array:
    """Sum stored tiles in one direction. Tiles span clusters, so small clusters add no padding."""
    out = launcher.xp.empty((len(targets.sizes), len(sources.rows)), np.float64)
    column_bytes = max(targets.rows.itemsize, 4) * len(targets.rows) + 16 * len(targets.sizes)
    column_count = max(launcher.scratch_bytes // (2 * column_bytes + 1), 1)
    for first in range(0, len(sources.rows), column_count):
        columns = slice(first, first + column_count)
        tile = compute_distances(launcher, targets.rows, sources.rows[columns], distance)
        out[:, columns] = reduce_segments(launcher, tile, targets.offsets, "sum", targets.weights)
        del tile  # before the next is allocated
    return out


def _slice_rows(side: SortedRows, unit_rows: int, max_units: int) -> Iterator[_RowSlice]:
    """Split `side` into slices of whole units, where each cluster starts a new unit."""
    for clusters, skipped, units in slice_segments(divide_up(side.sizes, unit_rows), max_units):
        starts = side.offsets[clusters] + skipped * unit_rows
        stop = min(starts[-1] + units[-1] * unit_rows, side.offsets[clusters.stop])
        yield _RowSlice(clusters, np.append(starts, stop))


def _pair_clusters(a: _RowSlice, b: _RowSlice, a_row_count: int, is_symmetric: bool) -> np.ndarray:
    """Return the groups of two slices. If `is_symmetric`, each pair of clusters comes once."""
    in_b, in_a = np.nonzero(np.outer(b.sizes > 0, a.sizes > 0))
    a_clusters, b_clusters = in_a + a.clusters.start, in_b + b.clusters.start
    if is_symmetric:
        in_a, in_b = in_a[a_clusters <= b_clusters], in_b[a_clusters <= b_clusters]
    is_diagonal = is_symmetric & (in_a + a.clusters.start == in_b + b.clusters.start)
    query_starts, target_starts = a.offsets[in_a], b.offsets[in_b]
    first_tiles = compute_offsets(divide_up(a.sizes, TILE_QUERIES))[in_a]
    column_outputs = first_tiles * (b.rows.stop - b.rows.start) + target_starts - b.rows.start
    return make_groups(
        len(in_a),
        query_start=query_starts,
        queries=a.sizes[in_a],
        target_start=target_starts,
        targets=b.sizes[in_b],
        row_output=(in_b + b.clusters.start) * a_row_count + query_starts,
        # A cluster against itself has every pair among its row sums already.
        column_output=np.where(is_diagonal, -1, column_outputs),
    )


def _sum_fused_tiles(
    launcher: Launcher, a: SortedRows, b: SortedRows, distance: Distance
) -> tuple[Array, Array]:
    """Compute row and column sums from each tile, in slices that fit the scratch memory."""
    xp = launcher.xp
    to_b = xp.zeros((len(b.sizes), len(a.rows)), np.float64)
    to_a = to_b if a is b else xp.zeros((len(a.sizes), len(b.rows)), np.float64)
    if len(a.rows) == 0 or len(b.rows) == 0:
        return to_b, to_a

    # Half of this fraction is for the column partials, and half for their sums.
    max_partials = max(int(launcher.scratch_bytes * COLUMN_PARTIALS_FRACTION) // 16, TILE_QUERIES)
    max_targets = min(len(b.rows), max_partials)
    max_tiles = max_partials // max_targets
    operands = TileOperands(
        a.rows, b.rows, distance, query_weights=a.weights, target_weights=b.weights
    )

    def add_slices(a_slice: _RowSlice, b_slice: _RowSlice) -> None:
        groups = _pair_clusters(a_slice, b_slice, len(a.rows), is_symmetric=a is b)
        if len(groups) == 0:
            return
        tile_offsets = compute_offsets(divide_up(a_slice.sizes, TILE_QUERIES))
        partials = xp.zeros((int(tile_offsets[-1]), int(b_slice.sizes.sum())), np.float64)
        reduce_groups(launcher, operands, groups, to_b, partials)
        sums = to_a[a_slice.clusters, b_slice.rows]
        sums += reduce_segments(launcher, partials, tile_offsets, "sum")

    for b_slice in _slice_rows(b, 1, max_targets):
        for a_slice in _slice_rows(a, TILE_QUERIES, max_tiles):
            add_slices(a_slice, b_slice)
    return to_b, to_a
