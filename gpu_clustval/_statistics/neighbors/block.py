"""The neighbor search within one block of targets, which measures each distinct row once."""

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, is_sparse
from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._backends.neighbors import Neighbors, NeighborSearch, compute_sort_keys
from gpu_clustval._backends.segments import split_into_tiles
from gpu_clustval._execution.progress import ProgressCallback, ignore_progress
from gpu_clustval._statistics.duplicates import group_equal_rows

# Deduplicating a target costs as much as its distances to this many queries.
_DEDUPLICATION_COST = 128


def search_block(
    backend: Backend,
    queries: Array,
    targets: Array,
    search: NeighborSearch,
    progress_callback: ProgressCallback = ignore_progress,
) -> Neighbors:
    """Return `backend.find_neighbors`, with fewer columns if there are too few targets."""
    xp, n_targets = backend.xp, targets.shape[0]
    search = search._replace(n_neighbors=min(search.n_neighbors, n_targets))
    min_fraction, groups = _DEDUPLICATION_COST / queries.shape[0], None
    if min_fraction < 1 and not is_sparse(targets):
        groups = group_equal_rows(backend, targets, xp.zeros(n_targets, np.int8), min_fraction)
    if groups is None:
        return backend.find_neighbors(queries, targets, search, progress_callback)

    # Groups are searched in the order of their first rows, so that ties break by row index.
    order, starts = groups
    sizes = xp.diff(xp.concatenate([starts, xp.full(1, n_targets, starts.dtype)]))
    group_order = xp.argsort(order[starts])
    distinct = targets.take(order[starts[group_order]], axis=0)
    positions, distances = backend.find_neighbors(
        distinct if queries is targets else queries,
        distinct,
        search._replace(n_neighbors=min(search.n_neighbors, len(starts))),
        progress_callback,
    )
    del distinct

    def expand_tile(tile: slice) -> Neighbors:
        nearest = group_order[positions[tile]]
        return _expand_groups(
            order, starts[nearest], sizes[nearest], distances[tile], search.n_neighbors
        )

    shape = len(distances), search.n_neighbors
    result = Neighbors(xp.empty(shape, np.int64), xp.empty(shape))
    tiles = split_into_tiles(backend, shape[0], 64 * shape[1])
    for tile, expanded in zip(tiles, backend.map(expand_tile, tiles), strict=True):
        result.indices[tile], result.distances[tile] = expanded
    if queries is not targets:
        return result
    row_positions = xp.empty(n_targets, np.int64)
    row_positions[order] = xp.argsort(group_order)[_find_segments(starts, n_targets)]
    return Neighbors(*(array.take(row_positions, axis=0) for array in result))


def _expand_groups(
    order: Array, starts: Array, sizes: Array, distances: Array, n_neighbors: int
) -> Neighbors:
    """Return the nearest rows, given the nearest groups, each `order[start : start + size]`."""
    xp, n_groups = get_namespace(order), sizes.shape[1]
    keys, is_untied = compute_sort_keys(distances), xp.ones(sizes.shape, bool)
    is_untied[:, 1:] = keys[:, 1:] != keys[:, :-1]
    first_tied = xp.flatnonzero(is_untied)[is_untied.cumsum() - 1]
    # All rows of the nearer groups precede a group, and so does one row of each earlier tied one.
    n_preceding = (sizes.cumsum(axis=1) - sizes).take(first_tied)
    n_preceding += xp.arange(sizes.size) - first_tied
    counts = xp.minimum(sizes.ravel(), xp.maximum(n_neighbors - n_preceding, 0))
    offsets = counts.cumsum() - counts
    cells = _find_segments(offsets, int(counts.sum()))
    rows = order[(starts.ravel() - offsets)[cells] + xp.arange(len(cells))]
    entries = xp.argsort(first_tied[cells] * len(order) + rows)
    entries = entries[offsets[::n_groups, None] + xp.arange(n_neighbors)]
    return Neighbors(rows[entries], distances.take(cells[entries]))


def _find_segments(starts: Array, length: int) -> Array:
    """Return the segment of each index below `length`, given the segments' `starts`."""
    xp = get_namespace(starts)
    return xp.searchsorted(starts, xp.arange(length), side="right") - 1
