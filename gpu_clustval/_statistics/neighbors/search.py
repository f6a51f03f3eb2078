"""The exact nearest-neighbor search over a call's rows, for every metric and container."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from gpu_clustval._backends.arrays import is_sparse, move_to_same_device, to_dense, to_host
from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._backends.neighbors import (
    MAX_NEIGHBORS,
    Neighbors,
    NeighborSearch,
    merge_neighbors,
    search_tiles,
)
from gpu_clustval._backends.segments import split_evenly
from gpu_clustval._execution.blocks import Block
from gpu_clustval._execution.progress import ProgressCallback, scale_progress
from gpu_clustval._inputs.options import check_count
from gpu_clustval._statistics.neighbors.block import search_block
from gpu_clustval._statistics.precomputed import DistanceMatrix
from gpu_clustval._statistics.sampling import read_rows
from gpu_clustval._statistics.statistics import Statistics
from gpu_clustval._statistics.transforms import Transform, to_float64

# With more, the executor's cache-sized blocks are faster than large copies of the targets.
_MAX_TARGETS_PER_QUERY = 64
# Of the memory, for a block of queries and for a block of targets.
_BLOCK_FRACTION = 0.33
# For each neighbor of a query: the shortlist, the result, and the temporaries of a merge.
_NEIGHBOR_BYTES = 96
# The squared distance between two roundings of one unit row is less than this.
_PARALLEL_ROWS_TOLERANCE = 1e-30
# The transform is scaled for the clusters. Noise rows are clipped so that squares stay finite.
_MAX_COORDINATE = 1e140


def check_n_neighbors(n_neighbors: int, n_targets: int) -> None:
    if check_count("n_neighbors", n_neighbors) >= n_targets:
        raise ValueError(
            f"n_neighbors={n_neighbors} must be less than the number of rows to search, "
            f"{n_targets}, because a row is not its own neighbor."
        )
    if n_neighbors > MAX_NEIGHBORS:
        raise ValueError(f"n_neighbors={n_neighbors} exceeds the maximum of {MAX_NEIGHBORS}.")


def check_resolution(stats: Statistics) -> None:
    """Raise if two distinct rows would be 0 apart, because their squared difference underflows."""
    if stats.clustering.metric.has_features:
        stats.build_layout(wide=True)


def find_neighbors(
    stats: Statistics,
    n_neighbors: int,
    queries: np.ndarray | None = None,
    targets: np.ndarray | None = None,
) -> Neighbors:
    """Validate the rows, and return `NeighborFinder.find_neighbors`."""
    return NeighborFinder(stats).find_neighbors(n_neighbors, queries, targets)


class NeighborFinder:
    """Validates the rows of `stats` once, for any number of searches.

    `queries` and `targets` are ascending row indices, or None for all rows, noise included.
    """

    def __init__(self, stats: Statistics) -> None:
        self._stats, clustering = stats, stats.clustering
        self.transform: Transform | None = None  # None for a precomputed matrix
        if not clustering.metric.has_features:
            DistanceMatrix(stats)
            return
        transform = stats.get_metric_geometry(clustering.convention.zero_vectors_allowed).transform
        # Untransformed float32 rows are exact, so the backend widens only those that it measures.
        is_exact = transform.is_identity_for(np.dtype(np.float32))
        self.transform = transform if is_exact else replace(transform, dtype=np.dtype(np.float64))

    def find_neighbors(
        self, n_neighbors: int, queries: np.ndarray | None, targets: np.ndarray | None
    ) -> Neighbors:
        """Return the indices and distances of each query's nearest other targets, on the host."""
        shape = self._count_rows(queries), n_neighbors
        result = Neighbors(np.empty(shape, np.int64), np.empty(shape))
        for span, (indices, distances) in self.iter_neighbors(n_neighbors, queries, targets):
            # Tied distances may differ in their last bits. Callers expect them in ascending order.
            distances = self._stats.context.backend.xp.sort(distances, axis=1)
            result.indices[span], result.distances[span] = to_host(indices), to_host(distances)
        return result

    def iter_neighbors(
        self, n_neighbors: int, queries: np.ndarray | None, targets: np.ndarray | None
    ) -> Iterator[tuple[slice, Neighbors]]:
        """Yield `find_neighbors` on the backend, for consecutive slices of the queries."""
        clustering, context, transform = self._stats.clustering, self._stats.context, self.transform
        n_queries, n_targets = self._count_rows(queries), self._count_rows(targets)
        check_n_neighbors(n_neighbors, n_targets)
        has_unit_rows = transform is not None and transform.normalizes and transform.origin is None
        zero_tolerance = _PARALLEL_ROWS_TOLERANCE if has_unit_rows else 0
        search = NeighborSearch(clustering.metric.distance, n_neighbors + 1, zero_tolerance)
        has_noise = clustering.n_noise > 0 or clustering.weights is not None
        request = _Request(search, transform, targets, has_noise)

        memory, target_bytes = context.memory, self._estimate_row_bytes()
        query_bytes = target_bytes + _NEIGHBOR_BYTES * (n_neighbors + 8)
        if queries is targets and memory.can_fit(2 * _BLOCK_FRACTION, n_queries * query_bytes):
            query_spans = target_spans = [slice(0, n_queries)]
        else:
            query_spans, target_spans = (
                split_evenly(0, n, memory.grant_bytes(_BLOCK_FRACTION, n * n_bytes) // n_bytes)
                for n, n_bytes in ((n_queries, query_bytes), (n_targets, target_bytes))
            )
        with context.progress.track_stage("neighbors") as stage_callback:
            advice = "Its time grows as the square of the number of rows."
            callback = context.progress.add_forecast(stage_callback, "The neighbor search", advice)
            for span in query_spans:
                span_callback = scale_progress(callback, 1 / len(query_spans))
                nearest = self._search_span(request, queries, span, target_spans, span_callback)
                indices = np.arange(span.start, span.stop) if queries is None else queries[span]
                nearest = self._finalize(nearest, indices, targets)
                yield span, nearest
                del nearest  # before the next is allocated

    def _search_span(
        self,
        request: "_Request",
        queries: np.ndarray | None,
        span: slice,
        target_spans: list[slice],
        progress_callback: ProgressCallback,
    ) -> Neighbors:
        """Return the positions among the targets, and the transformed distances."""
        executor, backend = self._stats.executor, self._stats.context.backend
        search, targets = request.search, request.targets
        rows = request.transform_rows(backend, self._read_rows(queries, span))
        if self.transform is None:
            return request.search_matrix(backend, rows, progress_callback)
        merge = partial(merge_neighbors, search)
        n_queries, n_targets = self._count_rows(queries), self._count_rows(targets)
        stays_distributed = executor.is_distributed and len(target_spans) > 1
        if stays_distributed or n_targets > _MAX_TARGETS_PER_QUERY * n_queries:
            function = partial(request.search_streamed_block, rows)
            nearest = executor.reduce_blocks("neighbors", function, merge)
            progress_callback(1)
            return nearest

        def search_targets(other: slice) -> Neighbors:
            target_rows = rows
            if queries is not targets or other != span:
                target_rows = request.transform_rows(backend, self._read_rows(targets, other))
            callback = scale_progress(progress_callback, 1 / len(target_spans))
            indices, distances = search_block(backend, rows, target_rows, search, callback)
            indices += other.start
            return Neighbors(indices, distances)

        return reduce(merge, map(search_targets, target_spans))

    def _finalize(
        self, nearest: Neighbors, queries: np.ndarray, targets: np.ndarray | None
    ) -> Neighbors:
        """Remove the queries themselves, and convert to row indices and the data's units."""
        backend, (indices, distances) = self._stats.context.backend, nearest
        if targets is not None:
            indices = backend.asarray(targets)[indices]
        # A query that is not in its own list loses its last neighbor.
        is_shifted = (indices[:, :-1] == backend.asarray(queries)[:, None]).cumsum(1, np.int8) > 0
        indices = backend.xp.where(is_shifted, indices[:, 1:], indices[:, :-1])
        distances = backend.xp.where(is_shifted, distances[:, 1:], distances[:, :-1])
        if self.transform is not None and self.transform.normalizes:
            distances /= 2
        elif self.transform is not None and self.transform.exponent:
            with np.errstate(over="ignore", under="ignore"):
                for _ in range(self._stats.clustering.metric.degree):
                    distances *= 2.0**-self.transform.exponent
        return Neighbors(indices, distances)

    def _count_rows(self, indices: np.ndarray | None) -> int:
        return self._stats.clustering.n_rows if indices is None else len(indices)

    def _read_rows(self, indices: np.ndarray | None, span: slice) -> Array:
        """Return the raw rows `indices[span]`."""
        if indices is None and not self._stats.executor.is_distributed:
            return self._stats.executor.rows.read(span.start, span.stop)
        indices = np.arange(span.start, span.stop) if indices is None else indices[span]
        return read_rows(self._stats, indices, on_device=True).raw_rows

    def _estimate_row_bytes(self) -> int:
        """Return the bytes of a raw row and its transformed, deduplicated and projected copies."""
        clustering, transform = self._stats.clustering, self.transform
        n_rows, n_values = clustering.rows.shape
        if clustering.keep_sparse:
            n_values = 2 * clustering.rows.read(0, n_rows).nnz // n_rows + 1
        itemsize = 8 if transform is None else transform.dtype.itemsize
        # Subtracting an origin takes error-free sums, which have many float64 temporaries.
        n_copies = 3 if transform is None or transform.origin is None else 14
        return n_values * (clustering.rows.dtype.itemsize + n_copies * itemsize) + 64


@dataclass(frozen=True, eq=False)
class _Request:
    """The parameters of one search. It can be pickled, for Dask workers."""

    search: NeighborSearch  # for one more neighbor than requested: the query itself
    transform: Transform | None
    targets: np.ndarray | None
    has_noise: bool

    def transform_rows(self, backend: Backend, raw_rows: Array) -> Array:
        if self.transform is None:
            return raw_rows
        rows = self.transform.apply(backend, raw_rows)
        is_unbounded = self.has_noise and rows.dtype == np.float64 and not self.transform.normalizes
        if is_unbounded and not is_sparse(rows):
            return rows.clip(-_MAX_COORDINATE, _MAX_COORDINATE)
        return rows

    def search_matrix(
        self, backend: Backend, rows: Array, progress_callback: ProgressCallback
    ) -> Neighbors:
        """Search the queries' rows of a precomputed matrix."""
        if self.targets is not None:
            rows = rows[:, move_to_same_device(self.targets, rows)]

        def read_tile(queries: slice, targets: slice) -> Array:
            return to_float64(backend.asarray(to_dense(rows[queries, targets]))).copy()

        return search_tiles(backend, read_tile, rows.shape, 1, self.search, progress_callback)

    def search_streamed_block(self, queries: Array, block: Block) -> Neighbors:
        """Search the targets in one of the executor's blocks."""
        backend, first, last = block.backend, block.start, block.start + len(block.codes)
        if self.targets is not None:
            first, last = self.targets.searchsorted([first, last]).tolist()
        if first == last:
            shape = queries.shape[0], 0
            return Neighbors(backend.xp.empty(shape, np.int64), backend.xp.empty(shape))
        if self.targets is None or last - first == len(block.codes):
            raw_rows = block.raw_rows
        else:
            raw_rows = block.take_rows(backend.asarray(self.targets[first:last] - block.start))
        targets = self.transform_rows(backend, raw_rows)
        indices, distances = search_block(backend, backend.asarray(queries), targets, self.search)
        return Neighbors(indices + first, distances)
