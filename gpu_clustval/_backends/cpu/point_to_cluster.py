"""Reducing queries' distances to clusters on the CPU: by tiles, or pair by pair if small."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import is_sparse
from gpu_clustval._backends.base import Distance, QueryList, Reduction, SortedRows
from gpu_clustval._backends.cpu.statistics import gather_rows
from gpu_clustval._backends.cpu.threads import Workers
from gpu_clustval._backends.cpu.tiles import make_tiler
from gpu_clustval._backends.rowwise import UFUNCS, compute_paired_distances
from gpu_clustval._backends.segments import (
    compute_offsets,
    concatenate_ranges,
    split_evenly,
    split_segments,
)

# A tile's dozen NumPy calls cost as much as gathering and subtracting this many values.
_TILE_OVERHEAD = 1 << 16
_PAIR_OVERHEAD = 32
_PAIR_TASK_VALUES = 1 << 18
# In multiply-adds: enough to amortize the pool's overhead, and few enough to interrupt promptly.
_TILE_TASK_WORK = 1 << 28
_TILES_PER_SIDE = 4
_MAX_MEMBERS = 1024
_MAX_QUERY_VALUES = 1 << 19


class _Tiles(NamedTuple):
    """A slice of one cluster's queries, and a slice of its rows."""

    cluster: int
    entries: slice
    members: slice


class PointToCluster:
    """The tasks of one `reduce_to_clusters`. Each returns values for a subset of the entries."""

    def __init__(
        self,
        workers: Workers,
        queries: Any,
        targets: SortedRows,
        work: QueryList,
        distance: Distance,
        reduction: Reduction,
    ) -> None:
        self.workers = workers
        self.queries = queries
        self.targets = targets
        self.work = work
        self.distance = distance
        self.reduction = reduction
        self.tiler = make_tiler(workers, distance, queries)
        self.pair_cost = queries.shape[1] + _PAIR_OVERHEAD
        self.ones = np.ones(max(self.tiler.max_side_rows, _MAX_MEMBERS), queries.dtype)
        self.costs = np.diff(work.offsets) * targets.sizes * self.pair_cost  # by cluster
        needs_tiles = is_sparse(queries) or distance.pairwise is not None
        self.max_paired_cost = 0 if needs_tiles else _TILE_OVERHEAD

    def plan_pair_tasks(self) -> list[np.ndarray]:
        """Return groups of the clusters whose pairs are too few for a tile."""
        clusters = np.flatnonzero((self.costs > 0) & (self.costs <= self.max_paired_cost))
        groups = split_segments(compute_offsets(self.costs[clusters]), _PAIR_TASK_VALUES)
        return [clusters[group.first : group.last] for group in groups]

    def reduce_pairs(self, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets, targets = self.work.offsets, self.targets
        n_queries = offsets[clusters + 1] - offsets[clusters]
        entries = concatenate_ranges(offsets[clusters], n_queries)
        starts = targets.offsets[clusters].repeat(n_queries)
        sizes = targets.offsets[clusters + 1].repeat(n_queries) - starts
        members = concatenate_ranges(starts, sizes)
        values = compute_paired_distances(
            gather_rows(self.workers, "rows", self.queries, self.work.rows[entries].repeat(sizes)),
            gather_rows(self.workers, "table", targets.rows, members),
            self.distance,
        ).astype(np.float64)
        if targets.weights is not None:
            combine = np.multiply if self.reduction == "sum" else np.maximum
            combine(values, targets.weights[members], out=values)
        return entries, UFUNCS[self.reduction].reduceat(values, compute_offsets(sizes)[:-1])

    def plan_tile_tasks(self) -> Iterator[list[_Tiles]]:
        side = max(self.tiler.max_side_rows, min(2 * self.tiler.max_side_rows, _MAX_MEMBERS))
        task: list[_Tiles] = []
        task_work = 0
        for cluster in np.flatnonzero(self.costs > self.max_paired_cost).tolist():
            first_member, last_member = self.targets.offsets[cluster : cluster + 2].tolist()
            first_entry, last_entry = self.work.offsets[cluster : cluster + 2].tolist()
            for members in split_evenly(first_member, last_member, side):
                n_members = members.stop - members.start
                for entries in split_evenly(first_entry, last_entry, side * _TILES_PER_SIDE):
                    task.append(_Tiles(cluster, entries, members))
                    task_work += (entries.stop - entries.start + 256) * n_members * self.pair_cost
                    if task_work >= _TILE_TASK_WORK:
                        yield task
                        task, task_work = [], 0
        if task:
            yield task

    def reduce_tiles(self, task: list[_Tiles]) -> list[tuple[slice, np.ndarray]]:
        """Tiles are large, because every NumPy call releases and reacquires the GIL."""
        results, side = [], self.tiler.max_side_rows
        max_rows = max(side, _MAX_QUERY_VALUES // self.pair_cost)
        for cluster, entries, members in task:
            center = self.targets.centroids[cluster]
            right = self.tiler.prepare_right(self.targets.rows[members], center)
            n_rows = min(max_rows, 2 * side**2 // (members.stop - members.start))
            for span in split_evenly(entries.start, entries.stop, n_rows):
                left = self.tiler.prepare_left(self._gather_queries(self.work.rows[span]), center)
                tile = self.tiler.compute_tile(left, right)
                results.append((span, self._reduce_tile(tile, members)))
        return results

    def _gather_queries(self, indices: np.ndarray) -> Any:
        if is_sparse(self.queries):
            return self.queries[indices]
        return gather_rows(self.workers, "rows", self.queries, indices)

    def _reduce_tile(self, tile: np.ndarray, members: slice) -> np.ndarray:
        weights = self.targets.weights
        if self.reduction == "sum":
            factors = self.ones[: tile.shape[1]] if weights is None else weights[members]
            return tile @ factors.astype(tile.dtype, copy=False)
        if weights is not None:
            tile = np.maximum(tile, weights[members])
        return UFUNCS[self.reduction].reduce(tile, axis=1)
