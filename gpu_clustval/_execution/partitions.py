"""The scored rows sorted by cluster, in partitions that each fit in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from gpu_clustval._backends.arrays import move_to_same_device, to_host, use_array_device
from gpu_clustval._backends.base import Array, SortedRows
from gpu_clustval._backends.segments import (
    SegmentSlice,
    compute_offsets,
    split_evenly,
    split_into_tiles,
    split_segments,
)
from gpu_clustval._execution.blocks import (
    Block,
    BlockReader,
    PerRow,
    RowTransform,
    can_keep_16_bits,
)
from gpu_clustval._execution.partition import Partition
from gpu_clustval._execution.spill import PartitionSpill

# Fractions of the unreserved memory, for a single partition and for one of several. Two of several
# are loaded at a time, and a third holds the query rows that are sent between them.
_SINGLE_PARTITION_FRACTION, _PARTITION_FRACTION = 0.6, 0.2
_TASK_FRACTION, _TASK_TILES = 0.15, 128
_COLUMN_READER_FRACTION = 0.45
_SMALL_PARTITION_BYTES = 1 << 26


@dataclass(frozen=True)
class Layout:
    """The per-cluster data that partitions are built from."""

    transform: RowTransform
    sizes: np.ndarray
    centroids: Array  # in the transform's coordinates and dtype
    totals: Array  # the clusters' weights
    allows_16_bits: bool = False  # the rows go only to the backend's Euclidean reductions


class PartitionHandle(Protocol):
    def load(self) -> Partition: ...


class Partitions(ABC):
    """Tasks go through `submit_task`, so the same code drives a local loop or a Dask graph."""

    slices: list[SegmentSlice]
    offsets: np.ndarray  # of all clusters
    dtype: np.dtype = np.dtype(np.float64)  # of the rows in a partition
    is_lazy = False
    n_workers = 1  # the threads that run lazy tasks

    @property
    @abstractmethod
    def task_bytes(self) -> int:
        """The bytes that one task may use in addition to its partitions."""

    @abstractmethod
    def get_handle(self, index: int) -> Any:
        """Return the argument that a task receives as a `PartitionHandle`."""

    @property
    def max_rows(self) -> int:
        """The rows in the largest partition."""
        return max(span.stop - span.start for span in self.slices)

    def load_if_single(self) -> Partition | None:
        """Return all rows as one partition, if they fit in this process's memory."""
        return None

    def get_column_reader_bytes(self) -> int:
        """Return the bytes that a caller of `read_columns` may use, or 0 if it is unsupported."""
        return 0

    def read_columns(self) -> tuple[Partition, Iterable[Array]]:
        """Return all rows as a partition of no features, and an iterable of column groups."""
        raise NotImplementedError

    def submit_task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return a task's result, or a future for it that later tasks accept."""
        return function(*arguments)

    def persist_results(self, results: list[Any]) -> list[Any]:
        """Compute tasks that many others depend on, and leave the results on the workers."""
        return results

    def fetch_results(self, results: list[Any]) -> list[Any]:
        """Return the values of tasks with small results."""
        return results

    @abstractmethod
    def restore_row_order(
        self, results: Sequence[Any], fills: Sequence[np.generic]
    ) -> list[PerRow]:
        """Put each partition's tuple of arrays into the caller's row order. Noise gets the fills.

        Local results stay on the backend.
        """

    def close(self) -> None:  # noqa: B027
        """Release the rows."""


@dataclass(frozen=True)
class _LocalHandle:
    partitions: "LocalPartitions"
    index: int

    def load(self) -> Partition:
        return self.partitions.load(self.index)


@dataclass(frozen=True)
class _LocalColumns:
    """Each iteration reads all partitions, and keeps as many of their columns as would fill one."""

    partitions: "LocalPartitions"
    xp: Any
    shape: tuple[int, int]

    def __iter__(self) -> Iterator[Array]:
        partitions, (n_rows, n_features) = self.partitions, self.shape
        for features in split_evenly(0, n_features, n_features * partitions.max_rows // n_rows):
            columns = self.xp.empty((n_rows, features.stop - features.start), partitions.dtype)
            for span in partitions.slices:
                columns[span.start : span.stop] = partitions.read_rows(span)[:, features]
            yield columns


class LocalPartitions(Partitions):
    """One partition if it fits. Several are gathered from memory, or from a spill file."""

    def __init__(self, blocks: BlockReader, layout: Layout) -> None:
        self._blocks, self._layout, self._backend = blocks, layout, blocks.backend
        self.offsets, self.dtype = compute_offsets(layout.sizes), layout.transform.dtype
        self._loaded: dict[int, Partition] = {}
        self._spill: PartitionSpill | None = None
        budget, transform = blocks.context.memory, layout.transform
        source = blocks.get_encoded_rows()
        self._keeps_16_bits = (
            layout.allows_16_bits
            and source.on_device
            and (source.dtype == np.float16 or source is not blocks.rows)
            and can_keep_16_bits(self._backend, transform)
        )
        itemsize = 2 if self._keeps_16_bits else transform.dtype.itemsize
        n_scored, row_bytes = int(self.offsets[-1]), blocks.estimate_row_bytes(itemsize)
        n_bytes = n_scored * row_bytes
        partition_bytes = n_bytes
        # Rows of under 4 bytes per value are never converted all at once.
        if blocks.rows.itemsize < 4 <= itemsize and not transform.keep_sparse:
            raw_bytes = n_scored * blocks.rows.shape[1] * blocks.rows.itemsize
            partition_bytes = min(n_bytes, max(_SMALL_PARTITION_BYTES, raw_bytes // 3))
        if transform.keep_sparse:
            budget.require_bytes(n_bytes, "a sorted copy of the sparse rows")
        elif partition_bytes < n_bytes or not budget.can_fit(_SINGLE_PARTITION_FRACTION, n_bytes):
            partition_bytes = budget.grant_bytes(_PARTITION_FRACTION, partition_bytes)
        self.slices = split_segments(self.offsets, max(1, partition_bytes // row_bytes))
        self._order = blocks.group_by_code()[0]
        self._spills = not blocks.rows.in_memory and len(self.slices) > 1

    @cached_property
    def task_bytes(self) -> int:
        n_bytes = _TASK_TILES * self._backend.hardware.tile_bytes
        return self._blocks.context.memory.grant_bytes(_TASK_FRACTION, n_bytes)

    def get_handle(self, index: int) -> PartitionHandle:
        return _LocalHandle(self, index)

    def load_if_single(self) -> Partition | None:
        return self.load(0) if len(self.slices) == 1 else None

    def load(self, index: int) -> Partition:
        partition = self._loaded.pop(index, None)
        if partition is None:
            if len(self._loaded) > 1:
                del self._loaded[next(iter(self._loaded))]
            span = self.slices[index]
            partition = self._build_partition(span, self.read_rows(span))
        self._loaded[index] = partition
        return partition

    def restore_row_order(
        self, results: Sequence[Any], fills: Sequence[np.generic]
    ) -> list[PerRow]:
        outputs = []
        for column, fill in enumerate(fills):
            output = self._backend.xp.full(len(self._order), fill, fill.dtype)
            for span, arrays in zip(self.slices, results, strict=True):
                output[self._order[span.start : span.stop]] = arrays[column]
            outputs.append(output)
        return outputs

    def close(self) -> None:
        self._loaded.clear()
        if self._spill is not None:
            self._spill.close()

    def get_column_reader_bytes(self) -> int:
        memory, is_split = self._blocks.context.memory, len(self.slices) > 1
        return memory.grant_bytes(_COLUMN_READER_FRACTION, memory.total) if is_split else 0

    def read_columns(self) -> tuple[Partition, Iterable[Array]]:
        xp, n_rows = self._backend.xp, int(self.offsets[-1])
        span = SegmentSlice(0, n_rows, 0, len(self.offsets) - 1)
        partition = self._build_partition(span, xp.empty((n_rows, 0), self.dtype))
        return partition, _LocalColumns(self, xp, (n_rows, self._blocks.rows.shape[1]))

    def _build_partition(self, span: SegmentSlice, rows: Array) -> Partition:
        clusters, layout = slice(span.first, span.last), self._layout
        offsets = span.get_local_offsets(self.offsets)
        points = SortedRows(rows, offsets, layout.centroids[clusters], self.gather_weights(span))
        return Partition(points, span.first, layout.totals[clusters])

    def gather_weights(self, span: SegmentSlice) -> Array | None:
        """Return the weights of one partition's rows, on the backend."""
        weights = self._blocks.weights
        if weights is None:
            return None
        with use_array_device(weights):
            weights = weights[move_to_same_device(self._order[span.start : span.stop], weights)]
        return self._backend.asarray(weights)

    def read_rows(self, span: SegmentSlice) -> Array:
        """Return one partition's transformed rows."""
        if not self._spills:
            return self._gather_rows(span)
        if self._spill is None:
            self._spill = PartitionSpill(self._blocks, self._layout.transform, self.slices)
            self._spill.write(to_host(self._compute_ranks()))
        return self._backend.asarray(self._spill.read(span))

    def _gather_rows(self, span: SegmentSlice) -> Array:
        source, transform, backend = self._blocks.rows, self._layout.transform, self._backend
        order = self._order[span.start : span.stop]
        if self._keeps_16_bits:
            return backend.asarray(self._blocks.get_encoded_rows().take(order))
        indices = move_to_same_device(order, source.read(0, 0)) if source.in_memory else order
        array = getattr(source, "array", None)
        is_row_major = array is not None and not source.sparse and array.flags.c_contiguous
        shape = (len(order), source.shape[1])
        tiles = split_into_tiles(backend, shape[0], self._blocks.estimate_row_bytes())
        if source.in_memory and (transform.keep_sparse or len(tiles) == 1):
            return transform.apply(backend, source.take(indices))
        rows = backend.xp.empty(shape, transform.dtype)

        def gather(tile: slice) -> None:
            rows[tile] = transform.apply(backend, source.take(indices[tile]))

        if is_row_major or len(self.slices) > 1:
            tasks: Any = backend.map(gather, tiles)
        else:  # columns and files are much faster to read sequentially and scatter
            ranks = self._compute_ranks()

            def scatter(block: Block) -> None:
                positions = ranks[block.start : block.start + len(block.codes)]
                values = block.transform_rows(transform)
                if len(rows) < len(ranks):
                    scored = backend.xp.flatnonzero(positions < len(rows))
                    positions, values = positions[scored], values[scored]
                rows[positions] = values

            tasks = self._blocks.map_blocks("sorting", scatter)
        for _ in tasks:
            pass
        return rows

    def _compute_ranks(self) -> Array:
        xp = self._backend.xp
        ranks = xp.empty(len(self._order), np.int64)
        ranks[self._order] = xp.arange(len(ranks))
        return ranks
