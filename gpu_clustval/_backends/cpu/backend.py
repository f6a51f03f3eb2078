"""The NumPy backend: cache-sized tiles on a thread pool."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import is_sparse, to_host
from gpu_clustval._backends.base import (
    DBCV_RULES,
    REDUCTION_IDENTITIES,
    Array,
    Backend,
    Distance,
    Hardware,
    QueryList,
    Reduction,
    SortedRows,
    TreeRules,
)
from gpu_clustval._backends.cpu import mst, sparse, statistics
from gpu_clustval._backends.cpu.kd_tree import search_kd_tree, suits_kd_tree
from gpu_clustval._backends.cpu.layout import convert_dtype, to_c_order
from gpu_clustval._backends.cpu.neighbors import ShortlistSearch
from gpu_clustval._backends.cpu.point_to_cluster import PointToCluster
from gpu_clustval._backends.cpu.threads import Workers
from gpu_clustval._backends.cpu.tiles import make_tiler
from gpu_clustval._backends.host_memory import get_free_host_memory
from gpu_clustval._backends.neighbors import Neighbors, NeighborSearch
from gpu_clustval._backends.rowwise import UFUNCS, reduce_at, sum_segments
from gpu_clustval._backends.segments import (
    SegmentSlice,
    compute_offsets,
    split_evenly,
    split_segments,
)

_TILE_PASSES = 3  # elementwise, over a tile of distances
# A direct difference costs this many multiply-adds, for distances with no matrix-product form.
_DIRECT_COST = 24
_PRODUCT_KINDS = ("euclidean", "sqeuclidean", "squared_dot")
# With fewer, measuring a shortlist costs more than it saves. Wide rows need more of them.
_MIN_TARGETS_PER_NEIGHBOR, _FEATURES_PER_EXTRA_TARGET = 16, 128


class NumpyBackend(Backend):
    """Runs on the host, on as many threads as BLAS is allowed, or `max_threads` if fewer."""

    name = "numpy"
    xp = np
    has_own_memory = False
    float32_needs_averaging = True
    hardware = Hardware(
        tile_bytes=1 << 21,
        max_cross_rows=2048,
        tile_rows=1,
        call_cost=3e5,
        element_cost=20,
        batch_cost=3e11,
        thread_fraction=1 / 4,
    )

    def __init__(self, max_threads: int | None = None) -> None:
        self._max_threads = max_threads
        self._workers = Workers(max_threads)

    def __reduce__(self) -> tuple[Any, ...]:
        return NumpyBackend, (self._max_threads,), {"hardware": self.hardware}

    def activate(self) -> AbstractContextManager[object]:
        return self._workers

    def asarray(self, array: Any) -> Array:
        return array if is_sparse(array) else to_c_order(np.asarray(to_host(array)))

    def astype(self, array: Array, dtype: Any) -> Array:
        return convert_dtype(array, dtype)

    def get_free_memory(self) -> int:
        return get_free_host_memory()

    def estimate_pair_cost(self, n_features: int, kind: str, dtype: Any) -> float:
        feature_cost = 1 if kind in _PRODUCT_KINDS else _DIRECT_COST
        return n_features * feature_cost + _TILE_PASSES * self.hardware.element_cost

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        return self._workers.map(function, items)

    def group_codes(self, codes: Array, n_groups: int) -> tuple[Array, np.ndarray]:
        offsets = compute_offsets(np.bincount(codes, minlength=n_groups))
        # NumPy's stable sort is a radix sort only up to 16 bits, so wider codes take two passes.
        order = codes.astype(np.uint8 if n_groups <= 1 << 8 else np.uint16).argsort(kind="stable")
        if n_groups > 1 << 16:
            order = order[(codes >> 16).astype(np.uint16)[order].argsort(kind="stable")]
        return order.astype(np.int64, copy=False), offsets

    def reduce_segments(self, values: Array, offsets: np.ndarray, reduction: Reduction) -> Array:
        values = values.astype(np.float64, copy=False)
        return reduce_at(UFUNCS[reduction], values, offsets, REDUCTION_IDENTITIES[reduction])

    def compute_label_sums(
        self, rows: Array, order: Array, offsets: np.ndarray, anchors: Array, weights: Array | None
    ) -> tuple[Array, Array]:
        arguments = rows, order, offsets, anchors, weights
        if is_sparse(rows):
            return sparse.compute_label_sums(*arguments)
        tile_rows = statistics.count_tile_rows(self.hardware.tile_bytes, *rows.shape)
        return statistics.compute_label_sums(self._workers, tile_rows, *arguments)

    def compute_centroid_distances(
        self,
        rows: Array,
        order: Array,
        offsets: np.ndarray,
        anchors: Array,
        shifts: Array,
        distance: Distance,
    ) -> Array:
        arguments = (rows, order, offsets, anchors, shifts, distance)
        if is_sparse(rows):
            return sparse.compute_centroid_distances(*arguments)
        tile_rows = statistics.count_tile_rows(self.hardware.tile_bytes, *rows.shape)
        return statistics.compute_centroid_distances(self._workers, tile_rows, *arguments)

    def compute_distances(self, a: Array, b: Array, distance: Distance) -> Array:
        tiler = make_tiler(self._workers, distance, a)
        matrix = np.empty((a.shape[0], b.shape[0]), a.dtype)
        for columns in split_evenly(0, b.shape[0], tiler.max_side_rows):
            # Centering on a row keeps integer data exact, so that tied distances stay tied.
            center = b[columns.start : columns.start + 1]
            right = tiler.prepare_right(b[columns], center)
            for rows in split_evenly(0, a.shape[0], tiler.max_side_rows):
                left = tiler.prepare_left(a[rows], center)
                matrix[rows, columns] = tiler.compute_tile(left, right)
        return matrix

    def reduce_to_clusters(
        self,
        queries: Array,
        targets: SortedRows,
        work: QueryList,
        distance: Distance,
        reduction: Reduction = "sum",
    ) -> Array:
        tasks = PointToCluster(self._workers, queries, targets, work, distance, reduction)
        results = np.full(len(work.rows), REDUCTION_IDENTITIES[reduction])
        for entries, values in self.map(tasks.reduce_pairs, tasks.plan_pair_tasks()):
            results[entries] = values
        for tiles in self.map(tasks.reduce_tiles, tasks.plan_tile_tasks()):
            for span, values in tiles:
                UFUNCS[reduction](results[span], values, out=results[span])
        return results

    def find_neighbors(
        self,
        queries: Array,
        targets: Array,
        search: NeighborSearch,
        progress_callback: Callable[[float], None],
    ) -> Neighbors:
        arguments = self._workers, queries, targets, search, self.hardware.tile_bytes
        min_ratio = _MIN_TARGETS_PER_NEIGHBOR + targets.shape[1] // _FEATURES_PER_EXTRA_TARGET
        has_many_targets = targets.shape[0] >= min_ratio * search.n_neighbors
        can_shortlist = has_many_targets and not is_sparse(targets)
        is_euclidean = search.distance.kind in ("euclidean", "sqeuclidean")
        if can_shortlist and suits_kd_tree(queries, search):
            result = search_kd_tree(*arguments, progress_callback)
        elif (
            can_shortlist and is_euclidean and (tiles := ShortlistSearch(*arguments)).suits_float32
        ):
            result = tiles.find_neighbors(progress_callback)
        else:
            return super().find_neighbors(queries, targets, search, progress_callback)
        if len(overflowed := np.flatnonzero(result.indices[:, 0] < 0)):
            remaining = super().find_neighbors(queries[overflowed], targets, search, lambda _: None)
            result.indices[overflowed], result.distances[overflowed] = remaining
        return result

    def compute_minimum_spanning_trees(
        self,
        rows: Array,
        order: Array,
        offsets: np.ndarray,
        distance: Distance,
        memory: int,
        progress_callback: Callable[[float], None],
        rules: TreeRules = DBCV_RULES,
    ) -> tuple[Array, Array, Array]:
        return mst.compute_minimum_spanning_trees(
            self, rows, order, offsets, distance, memory, progress_callback, rules
        )

    def compute_cross_sums(
        self, a: SortedRows, b: SortedRows, distance: Distance
    ) -> tuple[Array, Array]:
        tiler = make_tiler(self._workers, distance, a.rows)
        to_b = np.zeros((len(b.offsets) - 1, a.rows.shape[0]))
        to_a = to_b if a is b else np.zeros((len(a.offsets) - 1, b.rows.shape[0]))
        center = b.centroids.sum(axis=0) / len(b.centroids)
        prepared_rows = [
            (span, tiler.prepare_left(a.rows[span.start : span.stop], center, f"left{i}"))
            for i, span in enumerate(split_segments(a.offsets, tiler.max_side_rows))
        ]
        for j, columns in enumerate(split_segments(b.offsets, tiler.max_side_rows)):
            right = tiler.prepare_right(b.rows[columns.start : columns.stop], center)
            for rows, left in prepared_rows[: j + 1] if a is b else prepared_rows:
                tile = tiler.compute_tile(left, right)
                if a is b and rows == columns:
                    np.fill_diagonal(tile, 0)
                else:
                    _add_sums(to_b, tile.T, b, columns, rows)
                _add_sums(to_a, tile, a, rows, columns)
        return to_b, to_a


def _add_sums(
    sums: np.ndarray,
    tile: np.ndarray,
    points: SortedRows,
    members: SegmentSlice,
    others: SegmentSlice,
) -> None:
    """Add a tile from `members` of `points` to `others` into the sums by the members' clusters."""
    weights = None if points.weights is None else points.weights[members.start : members.stop]
    partial = sum_segments(tile, members.get_local_offsets(points.offsets), weights)
    sums[members.first : members.last, others.start : others.stop] += partial
