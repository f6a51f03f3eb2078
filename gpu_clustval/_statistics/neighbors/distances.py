"""The distance matrices of samples of rows, for their neighbor graphs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, move_to_same_device, to_dense, to_host
from gpu_clustval._backends.base import Array
from gpu_clustval._backends.segments import compute_offsets, split_evenly
from gpu_clustval._execution.memory import MemoryBudget
from gpu_clustval._inputs.metrics import EUCLIDEAN
from gpu_clustval._statistics.neighbors.graph import (
    MAX_DISTANCE,
    DistanceRows,
    NeighborGraph,
    build_neighbor_graph,
)
from gpu_clustval._statistics.neighbors.search import NeighborFinder
from gpu_clustval._statistics.sampling import read_rows
from gpu_clustval._statistics.statistics import Statistics

_TILES_PER_BATCH = 4


class RowDistances:
    """Distances between sampled rows, noise included. Squared metrics give their square roots."""

    def __init__(self, stats: Statistics) -> None:
        self.stats, metric = stats, stats.clustering.metric
        self.distance = EUCLIDEAN.distance if metric.is_euclidean else metric.distance
        self.finder = NeighborFinder(stats)
        transform = self.finder.transform
        self.transform = transform and replace(transform, dtype=np.dtype(np.float64))

    def build_graphs(self, samples: list[np.ndarray]) -> Iterator[tuple[slice, NeighborGraph]]:
        """Yield slices of `samples`, which are sorted row indices, each with its joint graph."""
        context, sizes = self.stats.context, np.array(list(map(len, samples)))
        memory, max_size = context.memory, int(sizes.max())
        row_bytes = 0 if self.transform is None else 8 * self.stats.clustering.n_features
        sample_bytes = max_size * (row_bytes + 8 * max_size)
        max_bytes = memory.grant_bytes(0.25, len(samples) * sample_bytes)
        batch_bytes = min(max_bytes, _TILES_PER_BATCH * context.backend.hardware.tile_bytes)
        # Rows that are not in memory take a pass to read, so several batches share one.
        for span in split_evenly(0, len(samples), max_bytes // max(1, max_size * row_bytes)):
            if self.transform is not None:
                indices = np.unique(np.concatenate(samples[span]))
                raw_rows = read_rows(self.stats, indices, on_device=True).raw_rows
            for batch in split_evenly(span.start, span.stop, batch_bytes // sample_bytes):
                batch_indices = np.concatenate(samples[batch])
                if self.transform is None:
                    compute = partial(self._read_entries, batch_indices)
                else:
                    positions = move_to_same_device(indices.searchsorted(batch_indices), raw_rows)
                    rows = self.transform.apply(context.backend, raw_rows[positions])
                    compute = partial(self._compute_distances, rows)
                distances = _cache_distances(compute, sizes[batch], memory)
                yield batch, build_neighbor_graph(distances, sizes[batch], memory)

    def _compute_distances(self, rows: Array, queries: slice | np.ndarray, targets: slice) -> Array:
        backend = self.stats.context.backend
        queries = queries if isinstance(queries, slice) else move_to_same_device(queries, rows)
        distances = backend.compute_distances(rows[queries], rows[targets], self.distance)
        return backend.xp.fmin(distances, MAX_DISTANCE, out=distances)

    def _read_entries(
        self, indices: np.ndarray, queries: slice | np.ndarray, targets: slice
    ) -> np.ndarray:
        read, columns = self.stats.executor.rows.read, indices[targets]
        entries = np.empty((len(indices[queries]), len(columns)))
        for position, row in enumerate(indices[queries].tolist()):
            entries[position] = to_dense(to_host(read(row, row + 1)))[0, columns]
        return entries.clip(0, MAX_DISTANCE, out=entries)


def _cache_distances(
    compute: Callable[[slice | np.ndarray, slice], Array], sizes: np.ndarray, memory: MemoryBudget
) -> DistanceRows:
    """Store the samples' distance matrices. One that does not fit is recomputed on each read."""
    spans = [slice(*ends) for ends in pairwise(compute_offsets(sizes).tolist())]
    if len(spans) == 1 and not memory.can_fit(0.75, 8 * int(sizes[0]) ** 2):
        return lambda rows: compute(rows, spans[0])
    matrix = compute(spans[0], spans[0])
    if len(spans) > 1:
        shape = int(sizes.sum()), int(sizes.max())
        first, matrix = matrix, get_namespace(matrix).full(shape, np.inf)
        for span in spans:
            matrix[span, : span.stop - span.start] = compute(span, span) if span.start else first
    return lambda rows: matrix.take(move_to_same_device(rows, matrix), axis=0)
