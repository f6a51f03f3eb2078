"""The rows in the coordinates of k-means, and its passes over them.

The passes take the argmin of one product in the rows' own precision. The exact tie-breaking of
`CentroidDistances.assign_nearest` would make a fit about 1.2x as slow.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, to_dense
from gpu_clustval._backends.base import Array, CentroidSearch
from gpu_clustval._backends.columns import argmin_rows, multiply_for_row_reductions
from gpu_clustval._backends.segments import split_evenly, split_into_tiles
from gpu_clustval._execution.executor import LocalExecutor
from gpu_clustval._execution.row_subset import take_rows
from gpu_clustval._execution.spill import SpilledRows
from gpu_clustval._inputs.rows import ArrayRows, Rows
from gpu_clustval._statistics.statistics import Statistics
from gpu_clustval._statistics.transforms import Transform, compute_squared_norms

# Products need no centering while the mean's squared norm is within this many variances.
_MAX_UNCENTERED_OFFSET = 16
_RESIDENT_FRACTION = 0.3


def compute_scores(rows: Array, centroids: Array) -> Array:
    """Return the (rows, centroids) squared distances, minus the rows' squared norms."""
    centroids = centroids.astype(rows.dtype, copy=False)
    scores = multiply_for_row_reductions(rows, -2 * centroids)
    scores += compute_squared_norms(centroids)
    return scores


def _concatenate(tiles: Iterable[Array]) -> Array:
    first, *others = tiles
    return get_namespace(first).concatenate([first, *others]) if others else first


class KMeansRows:
    """Unlabeled rows, prepared once for fits with any k. `weights` have a mean of 1.

    Streamed rows that do not fit in memory are copied to a temporary file, and get the same fit.
    """

    def __init__(self, stats: Statistics) -> None:
        executor, clustering, backend = stats.executor, stats.clustering, stats.context.backend
        assert isinstance(executor, LocalExecutor)
        is_angular = clustering.metric.is_angular
        geometry = stats.get_metric_geometry() if is_angular else stats.get_geometry()
        transform, moments = geometry.transform, geometry.moments
        mean, self.variance = moments.anchors + moments.shifts, float(moments.variances[0])
        is_offset = float(compute_squared_norms(mean)[0]) > _MAX_UNCENTERED_OFFSET * self.variance
        self.backend, self.is_sparse = backend, transform.keep_sparse
        self.n_rows, self.n_features = clustering.n_rows, mean.shape[1]
        self._transform, self._dtype = (
            transform,
            clustering.dtype if is_angular else transform.dtype,
        )
        self._origin = mean.astype(transform.dtype) if is_offset and not self.is_sparse else None
        self._mean = mean if self._origin is None else mean - self._origin
        self._is_weighted, weights = executor.weights is not None, executor.weights
        weights = backend.xp.ones(self.n_rows) if weights is None else weights / weights.mean()
        self.weights = backend.asarray(weights)
        self._row_bytes = executor.estimate_row_bytes(self._dtype.itemsize)
        self._source: Rows = clustering.rows
        if not stats.context.memory.can_fit(_RESIDENT_FRACTION, self.n_rows * self._row_bytes):
            self._source = self._source if self._source.in_memory else SpilledRows(executor)
        elif self._source.itemsize >= 4 or not self._source.in_memory:
            # Transform once, and not in every pass. Rows of under 4 bytes per value stay compact.
            self._source = ArrayRows(self._convert_all())
            self._transform, self._origin = Transform(self._dtype, keep_sparse=self.is_sparse), None

    def _convert(self, raw_rows: Array) -> Array:
        rows = self._transform.apply(self.backend, raw_rows)
        rows = rows if self._origin is None else rows - self._origin
        return rows if rows.dtype == self._dtype else rows.astype(self._dtype)

    def _convert_all(self) -> Array:
        is_identity = self._origin is None and self._transform.is_identity_for(self._source.dtype)
        if is_identity or self.is_sparse:
            return self._convert(self._source.read_all())
        rows = self.backend.xp.empty((self.n_rows, self.n_features), self._dtype)
        for tile in split_into_tiles(self.backend, self.n_rows, self._row_bytes // 2):
            rows[tile] = self._convert(self._source.read(tile.start, tile.stop))
        return rows

    def take(self, indices: Array) -> Array:
        return self._convert(take_rows(self._source, indices))

    def take_centroids(self, indices: Array) -> Array:
        return to_dense(self.take(indices)).astype(np.float64)

    def _map_tiles[Result](
        self, function: Callable[[Array, Any], Result], n_scores: int, indices: Array | None = None
    ) -> Iterator[Result]:
        """Yield `function(rows, their index)` for tiles of all rows, or of those at `indices`."""

        def process_tile(tile: slice) -> Result:
            if indices is not None:
                return function(self.take(indices[tile]), indices[tile])
            return function(self._convert(self._source.read(tile.start, tile.stop)), tile)

        n_rows = self.n_rows if indices is None else len(indices)
        row_bytes = self._row_bytes // 2 + n_scores * self._dtype.itemsize
        return self.backend.map(process_tile, split_into_tiles(self.backend, n_rows, row_bytes))

    @cached_property
    def _squared_norms(self) -> Array:
        return _concatenate(self._map_tiles(lambda rows, _: compute_squared_norms(rows), 0))

    @cached_property
    def squares_to_mean(self) -> Array:
        """Each row's squared distance to the mean of all rows."""
        factors = (-2 * self._mean[0]).astype(self._dtype)
        tiles = self._map_tiles(lambda rows, _: compute_squared_norms(rows) + rows @ factors, 1)
        return (_concatenate(tiles) + compute_squared_norms(self._mean)).clip(0)

    def compute_squares(self, centroids: Array, nearest_only: bool = False) -> Array:
        """Return the squared distances from every row to each centroid, or to the nearest."""
        squared_norms = self._squared_norms

        def process_tile(rows: Array, tile: slice) -> Array:
            squares = compute_scores(rows, centroids)
            squares = squares.min(axis=1, keepdims=True) if nearest_only else squares
            squares += squared_norms[tile, None]
            return self.backend.xp.maximum(squares, 0, out=squares)

        return _concatenate(self._map_tiles(process_tile, len(centroids)))

    def assign(
        self, centroids: Array, indices: Array | None = None, with_margins: bool = False
    ) -> list[Array]:
        """Return the nearest centroid of all rows, or of those at `indices`, in a list.

        `with_margins` adds a lower bound on how much farther the second nearest centroid is.
        """
        backend, xp = self.backend, self.backend.xp
        squared_norms = self._squared_norms if with_margins else None

        def assign_by_scores(rows: Array, norms: Array | None) -> list[Array]:
            scores = compute_scores(rows, centroids)
            codes = argmin_rows(scores)
            if norms is None:
                return [codes]
            positions = xp.arange(len(scores))
            first = scores[positions, codes]
            scores[positions, codes] = np.inf
            second = scores.min(axis=1)
            near, far = (xp.sqrt(xp.maximum(score + norms, 0)) for score in (first, second))
            return [codes, far - near]

        def assign_tile(rows: Array, index: Any) -> list[Array]:
            norms = None if squared_norms is None else squared_norms[index]
            if not backend.has_own_memory:
                return assign_by_scores(rows, norms)
            search = CentroidSearch(centroids.astype(np.float64, copy=False), needs_squares=False)
            if fused := backend.find_nearest_centroids(rows, search):
                results, unresolved = [fused.indices], xp.flatnonzero(fused.indices < 0)
                if with_margins:
                    results.append(xp.sqrt(fused.runner_up_squares) - xp.sqrt(fused.squares))
            else:
                results = [xp.empty(len(rows), np.int32), xp.empty(len(rows))][: 1 + with_margins]
                unresolved = None
            n_rows = len(rows if unresolved is None else unresolved)
            for tile in split_into_tiles(backend, n_rows, rows.itemsize * sum(centroids.shape)):
                subset = tile if unresolved is None else unresolved[tile]
                values = assign_by_scores(rows[subset], None if norms is None else norms[subset])
                for result, column in zip(results, values, strict=True):
                    result[subset] = column
            return results

        # A GPU's fused search stores no scores, so they do not limit the size of its tiles.
        tiles = self._map_tiles(assign_tile, len(centroids) * (not backend.has_own_memory), indices)
        return [_concatenate(column) for column in zip(*tiles, strict=True)]

    def assign_and_sum(self, centroids: Array, batch: Array | None) -> tuple[Array, Array, Array]:
        """Return the codes, total weights and sums of all rows, or of an unweighted `batch`.

        It uses only products, so it never synchronizes the device.
        """
        xp, k = self.backend.xp, len(centroids)

        def process_tile(rows: Array, index: Any) -> tuple[Array, Array, Array]:
            codes = argmin_rows(compute_scores(rows, centroids))
            members = (xp.arange(k)[:, None] == codes).astype(rows.dtype)
            if batch is None and self._is_weighted:
                members *= self.weights[index]
            return codes, members @ xp.ones(len(codes), rows.dtype), members @ rows

        codes, totals, sums = zip(*self._map_tiles(process_tile, k, batch), strict=True)
        return _concatenate(codes), reduce(add, totals), reduce(add, sums)

    def sum_by_cluster(
        self, indices: Array, codes: Array, weights: Array, k: int
    ) -> tuple[Array, Array]:
        """Return the total weights and the weighted sums of the rows at `indices`, by code."""
        backend, zeros = self.backend, self.backend.xp.zeros((k, self.n_features))

        def process_tile(tile: slice) -> tuple[Array, Array]:
            rows, (order, offsets) = self.take(indices[tile]), backend.group_codes(codes[tile], k)
            sums = backend.compute_label_sums(rows, order, offsets, zeros, weights[tile])[0]
            return backend.reduce_segments(weights[tile][order], offsets, "sum"), sums

        totals, sums = backend.xp.zeros(k), zeros.copy()
        tile_rows = max(4 * k, 4 * backend.hardware.tile_bytes // self._row_bytes)
        tiles = split_evenly(0, len(indices), tile_rows)
        for tile_totals, tile_sums in backend.map(process_tile, tiles):
            totals += tile_totals
            sums += tile_sums
        return totals, sums
