"""The order of nearest neighbors, and a search over tiles of distances, for either backend.

Neighbors are ordered by their float64 distance rounded to 36 significant bits, and then by index.
Distances that are equal apart from their summation order therefore tie on every backend.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import get_namespace
from gpu_clustval._backends.segments import split_evenly

if TYPE_CHECKING:
    from gpu_clustval._backends.base import Array, Backend, Distance

# A sort key holds a column index in the bits that the rounding clears.
_COLUMN_BITS = 17
_COLUMN_MASK = (1 << _COLUMN_BITS) - 1
# A row of a tile or of a shortlist has up to nine times this many columns.
MAX_NEIGHBORS = 10_000


class NeighborSearch(NamedTuple):
    distance: "Distance"
    n_neighbors: int
    zero_tolerance: float = 0  # distances up to this are set to 0


class Neighbors(NamedTuple):
    """Two arrays of shape (n_queries, n_neighbors), nearest first."""

    indices: Any  # int64
    distances: Any  # float64


def compute_sort_keys(distances: "Array") -> "Array":
    """Return the int64 bits of non-negative float64 `distances`, rounded to 36 significant bits."""
    keys = distances.view(np.int64) + (1 << _COLUMN_BITS - 1)
    keys &= ~_COLUMN_MASK
    return keys


def select_nearest(
    distances: "Array", search: NeighborSearch, indices: "Array | None" = None
) -> Neighbors:
    """Return the nearest columns of each row of the float64 `distances`, which it overwrites.

    `indices` replaces the column indices, and ascends along each row. NaN counts as infinity.
    """
    xp, n_columns = get_namespace(distances), distances.shape[1]
    xp.copyto(distances, 0.0, where=distances <= search.zero_tolerance)
    keys = compute_sort_keys(xp.fmin(distances, np.inf, out=distances))
    keys |= xp.arange(n_columns)
    if n_columns > 2 * search.n_neighbors:
        keys = xp.partition(keys, search.n_neighbors - 1, axis=1)[:, : search.n_neighbors]
    columns = xp.sort(keys, axis=1)[:, : search.n_neighbors] & _COLUMN_MASK
    cells = columns + n_columns * xp.arange(len(keys))[:, None]
    return Neighbors(columns if indices is None else indices.take(cells), distances.take(cells))


def merge_neighbors(search: NeighborSearch, earlier: Neighbors, later: Neighbors) -> Neighbors:
    """Merge two results for the same queries. Each index in `later` exceeds those in `earlier`."""
    xp = get_namespace(earlier.indices)
    indices, distances = (xp.concatenate(pair, axis=1) for pair in zip(earlier, later, strict=True))
    return select_nearest(distances, search, indices)


def search_tiles(
    backend: "Backend",
    compute_tile: Callable[[slice, slice], "Array"],
    shape: tuple[int, int],
    row_values: int,
    search: NeighborSearch,
    progress_callback: Callable[[float], None],
) -> Neighbors:
    """Return the nearest targets, given `compute_tile(queries, targets)` in float64.

    `shape` is (n_queries, n_targets), and `compute_tile` copies `row_values` values for each row.
    """
    xp, (n_queries, n_targets) = backend.xp, shape
    tile_values = backend.hardware.tile_bytes // 4
    max_rows = min(math.isqrt(tile_values // 2), 4 * tile_values // row_values, n_queries)
    max_columns = min(tile_values // max(max_rows, row_values // 4, 1), 8 * MAX_NEIGHBORS)
    row_slices = split_evenly(0, n_queries, max_rows)
    column_slices = split_evenly(0, n_targets, max(max_columns, 4 * search.n_neighbors))

    def search_tile(tile: tuple[slice, slice]) -> Neighbors:
        with np.errstate(over="ignore", invalid="ignore"):  # noise rows may be out of range
            indices, distances = select_nearest(compute_tile(*tile), search)
        return Neighbors(indices + tile[1].start, distances)

    result_shape = n_queries, search.n_neighbors
    result = Neighbors(xp.empty(result_shape, np.int64), xp.empty(result_shape))
    partials = backend.map(search_tile, product(row_slices, column_slices))
    for rows in row_slices:
        nearest = next(partials)
        for _ in column_slices[1:]:
            nearest = merge_neighbors(search, nearest, next(partials))
        result.indices[rows], result.distances[rows] = nearest
        progress_callback(1 / len(row_slices))
    return result
