"""Each row's distance to its own and to the nearest other cluster, and merging partial results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import ArrayRecord, get_namespace
from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._backends.columns import find_first_true

# Means within this relative distance count as tied, since exact ties differ by their rounding.
TIE_TOLERANCES = {np.dtype(np.float32): 3e-7, np.dtype(np.float64): 1e-14}
NO_CLUSTER = np.iinfo(np.int32).max


@dataclass(frozen=True)
class NearestClusters(ArrayRecord):
    """Each row's a, b and neighboring cluster."""

    intra: Array  # the mean distance to the row's own cluster, the row itself included
    nearest: Array  # the minimum mean distance to another cluster
    neighbor: Array  # the code of that cluster; of tied ones, the first
    tie_tolerance: float
    row_indices: Array | None = None  # the rows that it covers, if not all

    @classmethod
    def create_empty(cls, xp: Any, n_rows: int, tie: float) -> "NearestClusters":
        no_cluster = xp.full(n_rows, NO_CLUSTER, np.int32)
        return cls(xp.zeros(n_rows), xp.full(n_rows, np.inf), no_cluster, tie)

    @classmethod
    def from_means(
        cls, means: Array, assigned_columns: Array | None, first: int, tie: float
    ) -> "NearestClusters":
        """Reduce, and overwrite, a (rows, clusters) tile of mean distances.

        `first` is the code of its first column. A row's own column may be outside the tile.
        """
        xp = get_namespace(means)
        intra = xp.zeros(len(means))
        if assigned_columns is not None:
            rows = xp.flatnonzero((assigned_columns >= 0) & (assigned_columns < means.shape[1]))
            columns = assigned_columns[rows]
            intra[rows] = means[rows, columns]
            means[rows, columns] = np.inf
        nearest = means.min(axis=1)
        neighbor = find_first_true(means <= (nearest * (1 + tie))[:, None]) + first
        return cls(intra, nearest.astype(np.float64, copy=False), neighbor.astype(np.int32), tie)

    @classmethod
    def concatenate(cls, results: Sequence["NearestClusters"]) -> "NearestClusters":
        """Concatenate the results for consecutive rows."""
        if len(results) == 1:
            return results[0]
        xp = get_namespace(results[0].intra)
        columns = zip(*map(attrgetter("intra", "nearest", "neighbor"), results), strict=True)
        intra, nearest, neighbor = (xp.concatenate(column) for column in columns)
        return cls(intra, nearest, neighbor, results[0].tie_tolerance)

    def slice_rows(self, start: int, stop: int) -> "NearestClusters":
        """Return the results for the rows `start:stop`."""
        return self._take(slice(start, stop))

    def _take(self, rows: Any) -> "NearestClusters":
        columns = self.intra[rows], self.nearest[rows], self.neighbor[rows]
        return NearestClusters(*columns, self.tie_tolerance)


def record_nearest(
    result: NearestClusters, rows: Array, clusters: Array, means: Array, backend: Backend
) -> None:
    """Update `result` in place with the `means` of the pairs (`rows`, `clusters`)."""
    xp, before = backend.xp, result.nearest.copy()
    with np.errstate(invalid="ignore"):
        xp.minimum.at(result.nearest, rows, means)
    tied = result.nearest * (1 + result.tie_tolerance)
    result.neighbor[:] = xp.where(before <= tied, result.neighbor, NO_CLUSTER)
    candidates = xp.where(means <= tied[rows], clusters, NO_CLUSTER)
    xp.minimum.at(result.neighbor, rows, candidates.astype(np.int32, copy=False))


def add_means(a: NearestClusters, b: NearestClusters) -> NearestClusters:
    """Combine the same rows' results against two slices of one cluster."""
    return replace(a, intra=a.intra + b.intra, nearest=a.nearest + b.nearest)


def keep_nearer(a: NearestClusters, b: NearestClusters) -> NearestClusters:
    """Combine the same rows' results against different clusters."""
    xp = get_namespace(a.intra)
    if b.row_indices is not None:
        merged = keep_nearer(a._take(b.row_indices), replace(b, row_indices=None))
        nearest, neighbor = a.nearest.copy(), a.neighbor.copy()
        nearest[b.row_indices], neighbor[b.row_indices] = merged.nearest, merged.neighbor
        return NearestClusters(a.intra, nearest, neighbor, a.tie_tolerance)
    nearest = xp.minimum(a.nearest, b.nearest)
    tied = nearest * (1 + a.tie_tolerance)
    neighbor = xp.minimum(
        xp.where(a.nearest <= tied, a.neighbor, NO_CLUSTER),
        xp.where(b.nearest <= tied, b.neighbor, NO_CLUSTER),
    )
    return NearestClusters(a.intra + b.intra, nearest, neighbor, a.tie_tolerance)


class Accumulator:
    """Combines the results for numbered slices of rows against numbered slices of clusters.

    `groups` lists the slices that share a cluster. Their means add up before they are compared.
    """

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        self._group_of = {member: group for group in groups for member in group}
        self._pending: dict[tuple[int, int], tuple[Any, int]] = {}
        self.results: dict[int, Any] = {}  # by the slice of rows

    def combine(self, function: Callable[[Any, Any], NearestClusters], a: Any, b: Any) -> Any:
        return function(a, b)

    def add(self, rows: int, targets: int, result: Any) -> None:
        group = self._group_of[targets]
        earlier, count = self._pending.pop((rows, group[0]), (None, 0))
        if count:
            result = self.combine(add_means, earlier, result)
        if count + 1 < len(group):
            self._pending[rows, group[0]] = result, count + 1
        elif rows in self.results:
            self.results[rows] = self.combine(keep_nearer, self.results[rows], result)
        else:
            self.results[rows] = result
