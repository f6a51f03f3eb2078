"""The shuffle of a Dask array's rows into partitions by label, and of per-row results back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple

import dask
import numpy as np

from gpu_clustval._backends.arrays import ArrayRecord, move_to_same_device, to_host
from gpu_clustval._backends.base import Array, Backend, SortedRows
from gpu_clustval._backends.segments import (
    SegmentSlice,
    compute_offsets,
    concatenate_ranges,
    split_segments,
)
from gpu_clustval._execution.blocks import PerRow, RowTransform
from gpu_clustval._execution.context import Context
from gpu_clustval._execution.dask.graph import concatenate_columns, count_threads, defer_call
from gpu_clustval._execution.partition import Partition
from gpu_clustval._execution.partitions import Layout, Partitions
from gpu_clustval._inputs.dask.rows import DaskRows

# The memory of one task if there is no `memory_limit`. A partition takes a fifth of it.
_DEFAULT_TASK_BYTES = 2_500_000_000
_PARTITIONS_PER_THREAD = 2


class Chunk(NamedTuple):
    """One chunk of the input. Its arrays are `Delayed`, and `weights` may be None."""

    first_row: int
    raw_rows: Any
    codes: Any
    weights: Any


class _Fragment(NamedTuple):
    """The rows of one chunk that belong to one partition."""

    rows: Array
    weights: np.ndarray | None
    positions: np.ndarray  # among all sorted rows


@dataclass(frozen=True)
class _PartitionHandle(ArrayRecord):
    partition: Partition
    positions: Array  # in the partition, of its fragments' rows in chunk order

    def load(self) -> Partition:
        return self.partition


class DaskPartitions(Partitions):
    is_lazy = True

    def __init__(
        self, context: Context, rows: DaskRows, chunks: Sequence[Chunk], layout: Layout
    ) -> None:
        self._backend, self._chunks = context.backend, chunks
        self._lengths = rows.dask_array.chunks[0]
        self._partition_bytes = (context.memory.limit or _DEFAULT_TASK_BYTES) // 5
        self.offsets, self.dtype = compute_offsets(layout.sizes), layout.transform.dtype
        self.n_workers = count_threads()
        max_rows = max(1, self._partition_bytes // (rows.shape[1] * self.dtype.itemsize + 32))
        worker_rows = math.ceil(self.offsets[-1] / self.n_workers)
        # Splitting a cluster loosens its bounds, so only one above `worker_rows` is split.
        target_rows = min(max_rows, worker_rows // _PARTITIONS_PER_THREAD + 1)
        self.slices = split_segments(
            self.offsets, target_rows, max_unsplit_rows=min(max_rows, worker_rows)
        )

        n_clusters = len(layout.sizes)
        tasks = [defer_call(_count_codes, chunk.codes, n_clusters) for chunk in chunks]
        counts = np.array(self.fetch_results(tasks))
        # Within a cluster, each chunk's rows follow those of the preceding chunks.
        starts = self.offsets[:-1] + counts.cumsum(axis=0) - counts
        # (n_chunks, n_partitions): the number of rows in each fragment.
        self._fragment_sizes = np.array([_count_overlap(starts, counts, s) for s in self.slices]).T
        splits = [
            self.submit_task(_split_chunk, self._backend, layout.transform, *chunk[1:], *plan)
            for chunk, *plan in zip(chunks, starts, self._fragment_sizes, strict=True)
        ]
        handles = []
        for index, span in enumerate(self.slices):
            fragments = _select_fragments(splits, self._fragment_sizes[:, index], index)
            clusters, offsets = slice(span.first, span.last), span.get_local_offsets(self.offsets)
            metadata = span, offsets, layout.centroids[clusters], layout.totals[clusters]
            handles.append(
                self.submit_task(_assemble_partition, self._backend, *metadata, *fragments)
            )
        self._handles = self.persist_results(handles)

    @property
    def task_bytes(self) -> int:
        return min(self._partition_bytes, 96 * self._backend.hardware.tile_bytes)

    def get_handle(self, index: int) -> Any:
        return self._handles[index]

    def submit_task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return defer_call(function, *arguments, backend=self._backend)

    def persist_results(self, results: list[Any]) -> list[Any]:
        return list(dask.persist(*results, traverse=False))

    def fetch_results(self, results: list[Any]) -> list[Any]:
        return list(dask.compute(*results, traverse=False))

    def restore_row_order(
        self, results: Sequence[Any], fills: Sequence[np.generic]
    ) -> list[PerRow]:
        partitions = zip(self._handles, results, self._fragment_sizes.T, strict=True)
        splits = [self.submit_task(_split_results, *partition) for partition in partitions]
        outputs = []
        for index, chunk in enumerate(self._chunks):
            fragments = _select_fragments(splits, self._fragment_sizes[index], index)
            outputs.append(defer_call(_restore_order, chunk.codes, tuple(fills), *fragments))
        return concatenate_columns(outputs, self._lengths, [fill.dtype for fill in fills])


def _select_fragments(splits: Sequence[Any], sizes: np.ndarray, index: int) -> list[Any]:
    """Return the lazy element `index` of each of `splits` whose entry in `sizes` is nonzero."""
    return [defer_call(getitem, splits[source], index) for source in np.flatnonzero(sizes).tolist()]


def _count_codes(codes: np.ndarray, n_clusters: int) -> np.ndarray:
    return np.bincount(codes, minlength=n_clusters + 1)[:-1]  # without the noise


def _count_overlap(starts: np.ndarray, counts: np.ndarray, span: SegmentSlice) -> np.ndarray:
    """Return the number of rows that each chunk sends to `span`."""
    starts, counts = starts[:, span.first : span.last], counts[:, span.first : span.last]
    bounds = span.start, span.stop
    return (np.clip(starts + counts, *bounds) - np.clip(starts, *bounds)).sum(axis=1)


def _split_chunk(
    backend: Backend,
    transform: RowTransform,
    raw_rows: Array,
    codes: np.ndarray,
    weights: np.ndarray | None,
    starts: np.ndarray,
    fragment_sizes: np.ndarray,
) -> dict[int, _Fragment]:
    order, bounds = codes.argsort(kind="stable"), compute_offsets(fragment_sizes)
    positions = concatenate_ranges(starts, _count_codes(codes, len(starts)))
    fragments = {}
    for index in np.flatnonzero(fragment_sizes).tolist():
        span = slice(bounds[index], bounds[index + 1])
        rows = transform.apply(backend, raw_rows[move_to_same_device(order[span], raw_rows)])
        row_weights = None if weights is None else weights[order[span]]
        fragments[index] = _Fragment(rows, row_weights, positions[span])
    return fragments


def _assemble_partition(
    backend: Backend,
    span: SegmentSlice,
    offsets: np.ndarray,
    centroids: Array,
    totals: Array,
    *fragments: _Fragment,
) -> _PartitionHandle:
    xp, first = backend.xp, fragments[0]
    rows = xp.empty((span.stop - span.start, first.rows.shape[1]), first.rows.dtype)
    weights = None if first.weights is None else xp.empty(len(rows))
    positions = [xp.asarray(fragment.positions - span.start) for fragment in fragments]
    for fragment, indices in zip(fragments, positions, strict=True):
        rows[indices] = fragment.rows
        if weights is not None:
            weights[indices] = xp.asarray(fragment.weights)
    partition = Partition(SortedRows(rows, offsets, centroids, weights), span.first, totals)
    return _PartitionHandle(partition, xp.concatenate(positions))


def _split_results(
    handle: _PartitionHandle, arrays: Sequence[Array], fragment_sizes: np.ndarray
) -> list[Any]:
    bounds = fragment_sizes.cumsum()[:-1]
    columns = (np.split(to_host(array[handle.positions]), bounds) for array in arrays)
    return list(zip(*columns, strict=True))


def _restore_order(
    codes: np.ndarray, fills: Sequence[np.generic], *fragments: Any
) -> list[np.ndarray]:
    outputs = [np.full(len(codes), fill) for fill in fills]
    order = codes.argsort(kind="stable")
    for output, column in zip(outputs, zip(*fragments, strict=True), strict=False):
        values = np.concatenate(column)
        output[order[: len(values)]] = values
    return outputs
