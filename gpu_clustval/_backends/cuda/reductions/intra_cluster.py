"""Intra-cluster sums by the direct kernel: all clusters at once, most pairs only once.

Each cluster is split into an odd number m of slices. In round s, from 0 to (m - 1) / 2, slice i is
paired with slice (i + s) % m, and for s > 0 each tile gives row and column sums. No two groups of a
round share their queries or their targets, so their writes do not conflict.
"""

from collections.abc import Callable

import numpy as np

from gpu_clustval._backends.base import Array, Distance, SortedRows
from gpu_clustval._backends.cuda.launcher import Launcher, divide_up
from gpu_clustval._backends.cuda.reductions.plan import TILE_QUERIES, make_groups
from gpu_clustval._backends.cuda.reductions.tiles import (
    COLUMN_PARTIALS_FRACTION,
    TileOperands,
    reduce_groups,
)
from gpu_clustval._backends.segments import compute_offsets, compute_segment_ids

_MAX_SLICE_TILES = 32  # a row has a partial sum for each tile of its paired slice
_MIN_SLICES = 7  # the work is (m + 1) / 2m of all pairs, and each round costs a few calls


def count_max_rows(launcher: Launcher) -> int:
    """Return the most rows whose partial sums fit in the scratch memory."""
    return int(launcher.scratch_bytes * COLUMN_PARTIALS_FRACTION) // (8 * _MAX_SLICE_TILES + 8)


def _plan_rounds(offsets: np.ndarray) -> list[np.ndarray]:
    """Return the groups of each round."""
    tiles = divide_up(np.diff(offsets), TILE_QUERIES)
    slice_counts = np.maximum(divide_up(tiles, _MAX_SLICE_TILES), _MIN_SLICES)
    counts = np.where(tiles > 0, np.minimum(slice_counts, tiles // 2) | 1, 0)
    first_slices = compute_offsets(counts)
    clusters = compute_segment_ids(first_slices)
    counts, first_slices = counts[clusters], first_slices[clusters]
    slice_indices = np.arange(len(clusters)) - first_slices
    starts = offsets[clusters] + tiles[clusters] * slice_indices // counts * TILE_QUERIES
    sizes = np.diff(starts, append=offsets[-1])
    rounds = []
    for shift in range(int(counts.max()) // 2 + 1):
        queries = np.flatnonzero(counts > 2 * shift)
        targets = first_slices[queries] + (slice_indices[queries] + shift) % counts[queries]
        groups = make_groups(
            len(queries),
            query_start=starts[queries],
            queries=sizes[queries],
            target_start=starts[targets],
            targets=sizes[targets],
            row_output=starts[queries],
            column_output=starts[targets] if shift else -1,
        )
        rounds.append(groups)
    return rounds


def compute_intra_cluster_sums(
    launcher: Launcher,
    points: SortedRows,
    distance: Distance,
    progress_callback: Callable[[float], None],
) -> Array:
    xp, rows, weights = launcher.xp, points.rows, points.weights
    out = xp.zeros(len(rows), np.float64)
    if len(rows) == 0:
        return out
    operands = TileOperands(rows, rows, distance, query_weights=weights, target_weights=weights)
    rounds = _plan_rounds(points.offsets)
    pairs = np.array([groups["queries"] @ groups["targets"] for groups in rounds])
    for shift, groups in enumerate(rounds):
        partials = None  # frees the previous round's array
        if shift:
            tiles = int(divide_up(groups["queries"].max(), TILE_QUERIES))
            partials = xp.zeros((tiles, len(rows)), np.float64)
        reduce_groups(launcher, operands, groups, out, partials)
        if partials is not None:
            out += partials.sum(axis=0)
        progress_callback(pairs[shift] / pairs.sum())
    return out
