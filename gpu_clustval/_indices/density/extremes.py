"""The minimum distance between clusters, and the maximum distance within one.

By the triangle inequality, the distance from x to a row of a cluster with centroid c and radius r
is within r of |x - c|. These bounds prune most queries where clusters are separated, which makes
Dunn 15x as fast on 10,000 rows in 20 clusters.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Array, Backend, Distance
from gpu_clustval._backends.columns import argmin_columns, reduce_columns
from gpu_clustval._backends.segments import split_evenly
from gpu_clustval._execution.partition import Partition
from gpu_clustval._execution.progress import ProgressCallback
from gpu_clustval._indices.silhouette.planner import Costs
from gpu_clustval._indices.silhouette.solvers.pruned import reduce_pairs
from gpu_clustval._statistics.centroids import CentroidDistances, Centroids
from gpu_clustval._statistics.statistics import Statistics

# The relative error of a radius, which comes from float32 differences.
_RADIUS_TOLERANCE = 1e-5
# Up to this many, one tile of all pairs is 1.4x to 2.5x as fast, unless clusters are far apart.
_MAX_SINGLE_TILE_PAIRS = 100_000
_MAX_BLOCK_TILES, _MAX_BLOCK_ROWS = 8, 1 << 13
_STORED_TILE_PASSES = 3


def fits_one_tile(backend: Backend, n_rows: int) -> bool:
    """Return whether there are so few pairs that bounds would cost more than they save."""
    return n_rows**2 <= min(_MAX_SINGLE_TILE_PAIRS, backend.hardware.tile_bytes // 8)


@dataclass(frozen=True)
class BoundingBalls:
    """A ball around each cluster. `radii` is None if the bounds are invalid or no faster."""

    backend: Backend
    distance: Distance
    centroids: Centroids
    radii: Array | None

    @classmethod
    def from_statistics(cls, stats: Statistics) -> "BoundingBalls":
        """A squared distance is replaced by its square root, which has the same extreme pairs."""
        backend, metric = stats.context.backend, stats.clustering.metric
        centroids = stats.get_metric_geometry().means
        distance = Distance("euclidean") if metric.is_euclidean else metric.distance
        is_norm = metric.degree > 0 and distance.p >= 1
        if not is_norm or fits_one_tile(backend, int(stats.clustering.sizes.sum())):
            return cls(backend, distance, centroids, None)
        scatter = stats.get_euclidean_scatter() if metric.is_euclidean else stats.get_scatter()
        radii = backend.asarray(scatter.max_distances * (1 + _RADIUS_TOLERANCE))
        return cls(backend, distance, centroids, radii)

    def _select_balls(self, partition: Partition) -> tuple[CentroidDistances, Array]:
        """Return the centroids and the radii of a partition's clusters."""
        assert self.radii is not None
        clusters = slice(partition.first_code, partition.first_code + partition.n_clusters)
        anchors, shifts = self.centroids.anchors[clusters], self.centroids.shifts[clusters]
        centroids = Centroids(self.centroids.transform, anchors, shifts)
        return centroids.prepare_distances(self.backend, self.distance), self.radii[clusters]

    def compute_separations(
        self,
        queries: Partition,
        targets: Partition,
        limits: np.ndarray,
        core_distances: tuple[Array, Array] | None,
        progress_callback: ProgressCallback,
    ) -> np.ndarray:
        """Return `limits`, lowered to the minimum distances from queries to later target clusters.

        There is one limit for all clusters, or one for each, which a pair lowers on both sides.
        Given the `core_distances` of both sides, the distance is mutual reachability.
        """
        backend, hardware = self.backend, self.backend.hardware
        result = backend.asarray(limits.copy())
        search = _SeparationSearch(backend, self.distance, queries, targets, result, core_distances)
        balls = None if self.radii is None else self._select_balls(targets)
        max_rows = _MAX_BLOCK_TILES * hardware.tile_bytes // (8 * targets.n_clusters)
        max_rows = min(max_rows, _MAX_BLOCK_ROWS * hardware.tile_rows)
        for block in split_evenly(0, queries.n_rows, max_rows):
            if balls is None:
                search.search_all_pairs(block)
            else:
                search.search_pruned_pairs(block, *balls)
            progress_callback((block.stop - block.start) / queries.n_rows)
        return to_host(result)

    def compute_diameter(self, queries: Partition, targets: Partition, limit: float) -> float:
        """Return `limit`, raised to the maximum distance within a cluster of both partitions."""
        backend, xp, distance = self.backend, self.backend.xp, self.distance
        rows, offsets = queries.points.rows, queries.points.offsets
        codes, points = queries.compute_local_codes(), replace(targets.points, weights=None)
        upper_bounds = xp.full(queries.n_rows, np.inf)
        if self.radii is not None:
            centroids, radii = self._select_balls(queries)
            upper_bounds = radii[codes] + backend.compute_centroid_distances(
                rows, xp.arange(len(codes)), offsets, centroids.anchors, centroids.shifts, distance
            )
        # Rows are measured by descending upper bound, until none can raise the limit.
        order = xp.argsort(-upper_bounds)
        start, count = 0, 64
        while start < len(order) and float(upper_bounds[order[start]]) > limit:
            batch = order[start : start + count]
            batch = batch[upper_bounds[batch] > limit]
            maxima = reduce_pairs(backend, rows, points, batch, codes[batch], distance, "max")
            limit = max(limit, float(maxima.max()))
            start, count = start + count, 4 * count
        return limit


@dataclass
class _SeparationSearch:
    """The state of one `compute_separations`, which lowers `limits` for each block of queries."""

    backend: Backend
    distance: Distance
    queries: Partition
    targets: Partition
    limits: Array
    core_distances: tuple[Array, Array] | None

    def __post_init__(self) -> None:
        self._query_codes = self.queries.compute_local_codes() + self.queries.first_code
        self._target_codes = self.targets.compute_local_codes() + self.targets.first_code

    def _lower_limits(self, codes: Array, distances: Array) -> None:
        xp = self.backend.xp
        if len(self.limits) > 1:
            xp.minimum.at(self.limits, codes, distances)
        elif len(distances):
            xp.minimum(self.limits, distances.min(), out=self.limits)

    def search_pruned_pairs(self, block: slice, centroids: CentroidDistances, radii: Array) -> None:
        """Measure the (query, cluster) pairs whose lower bound is below a limit."""
        backend, xp, targets = self.backend, self.backend.xp, self.targets
        clusters = xp.arange(targets.n_clusters) + targets.first_code

        def compute_lower_bounds(tile: slice) -> Array:
            bounds = centroids.compute_distances(self.queries.points.rows[tile]) - radii
            floors = 0 if self.core_distances is None else self.core_distances[0][tile, None]
            xp.maximum(bounds, floors, out=bounds)
            return xp.where(clusters > self._query_codes[tile, None], bounds, np.inf)

        def find_candidates() -> Array:
            limits = self.limits
            if len(limits) > 1:
                limits = xp.maximum(limits[self._query_codes[block], None], limits[clusters])
            return lower_bounds < limits

        n_features = centroids.anchors.shape[1]
        tile_rows = backend.hardware.tile_bytes // (8 * (targets.n_clusters + n_features))
        tiles = split_evenly(block.start, block.stop, tile_rows)
        lower_bounds = xp.concatenate(list(backend.map(compute_lower_bounds, tiles)))
        # The query with the lowest bound for each cluster is measured first, to lower the limits.
        columns = xp.flatnonzero(reduce_columns(backend, find_candidates(), "max"))
        rows = argmin_columns(backend, lower_bounds)[columns]
        self._measure_pairs(rows + block.start, columns)
        lower_bounds[rows, columns] = np.inf
        is_candidate, costs = find_candidates(), Costs(backend, n_features)
        query_counts = to_host(reduce_columns(backend, is_candidate, "sum"))
        n_pairs = len(lower_bounds) * (targets.n_rows - self._find_first_target(block.start))
        pair_cost = costs.pair_cost + _STORED_TILE_PASSES * backend.hardware.element_cost
        if query_counts @ costs.estimate_queries(targets.points.sizes) > n_pairs * pair_cost:
            self.search_all_pairs(block)
        else:
            rows, columns = xp.nonzero(is_candidate)
            self._measure_pairs(rows + block.start, columns)

    def _measure_pairs(self, rows: Array, columns: Array) -> None:
        """Lower the limits to the minimum distance from query `rows[i]` to cluster `columns[i]`."""
        # Under "min", a target's weight is a floor on its distances.
        weights = None if self.core_distances is None else self.core_distances[1]
        points = replace(self.targets.points, weights=weights)
        minima = reduce_pairs(
            self.backend, self.queries.points.rows, points, rows, columns, self.distance, "min"
        )
        if self.core_distances is not None:
            minima = self.backend.xp.maximum(minima, self.core_distances[0][rows])
        self._lower_limits(self._query_codes[rows], minima)
        self._lower_limits(columns + self.targets.first_code, minima)

    def _find_first_target(self, query: int) -> int:
        """Return the first target row whose cluster comes after that of row `query`."""
        queries, targets = self.queries, self.targets
        code = queries.first_code + int(queries.points.offsets.searchsorted(query, side="right"))
        local_code = np.clip(code - targets.first_code, 0, targets.n_clusters)
        return int(targets.points.offsets[local_code])

    def search_all_pairs(self, block: slice) -> None:
        """Measure every pair of rows. That is 3.5x as fast on 2,000 overlapping clusters of 4."""
        backend, xp, n_targets = self.backend, self.backend.xp, self.targets.n_rows
        max_side = math.isqrt(backend.hardware.tile_bytes // 4)

        def compute_minima(tile: tuple[slice, slice]) -> list[tuple[Array, Array]]:
            rows, columns = tile
            query_codes, target_codes = self._query_codes[rows], self._target_codes[columns]
            distances = backend.compute_distances(
                self.queries.points.rows[rows], self.targets.points.rows[columns], self.distance
            )
            if self.core_distances is not None:
                xp.maximum(distances, self.core_distances[0][rows, None], out=distances)
                xp.maximum(distances, self.core_distances[1][columns], out=distances)
            if columns.start < self._find_first_target(rows.stop - 1):
                distances = xp.where(query_codes[:, None] == target_codes, np.inf, distances)
            column_minima = reduce_columns(backend, distances, "min")
            return [(query_codes, distances.min(axis=1)), (target_codes, column_minima)]

        tiles = (
            (rows, columns)
            for rows in split_evenly(block.start, block.stop, max_side)
            for columns in split_evenly(self._find_first_target(rows.start), n_targets, max_side)
        )
        for sides in backend.map(compute_minima, tiles):
            for codes, minima in sides:
                self._lower_limits(codes, minima)
