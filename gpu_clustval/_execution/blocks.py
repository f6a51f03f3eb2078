"""Reading labeled rows in blocks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from gpu_clustval._backends.arrays import decode_bfloat16, move_to_same_device
from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._backends.segments import split_evenly
from gpu_clustval._execution.context import Context
from gpu_clustval._execution.memory import get_max_threads
from gpu_clustval._inputs.rows import BFloat16Rows, Rows

type PerRow = Any  # one value per row, in the caller's order: a NumPy or a lazy Dask array

_TILES_PER_BLOCK = 8
# Each block produces a k x d table, whose cost is negligible at this many rows per cluster.
_ROWS_PER_CLUSTER = 16
# Up to this many blocks are merged into one, which is converted and grouped once for all passes.
# The cosine silhouette of 10,000 x 384 gains 1.2x.
_MAX_MERGED_BLOCKS = 2
# Of the memory budget. A block has several copies, and each thread has several blocks in flight.
_BLOCK_FRACTION = 1 / 12
# Larger blocks, processed serially, halve the time of a file's moments at 1,000 clusters.
_SERIAL_BLOCK_FACTOR, _SERIAL_BLOCK_FRACTION = 9, 3 / 8
# A row's results, its position in the sorted order, and the sort's temporaries.
_RESULT_BYTES = 48


class RowTransform(Protocol):
    """Maps raw rows to the coordinates that distances are computed in."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def keep_sparse(self) -> bool: ...

    def is_identity_for(self, dtype: np.dtype) -> bool: ...

    def apply(self, backend: Backend, raw_rows: Array) -> Array: ...


def can_keep_16_bits(backend: Backend, transform: RowTransform) -> bool:
    """Return whether `transform` only widens to float32, which the backend does as it reads."""
    return backend.takes_16_bit_rows and transform.is_identity_for(np.dtype(np.float32))


@dataclass
class Block:
    """Consecutive rows, with their codes and weights on the backend. Noise has code k."""

    backend: Backend
    start: int
    encoded_rows: Array
    codes: Array
    weights: Array | None
    n_clusters: int
    is_bfloat16: bool = False  # then `encoded_rows` holds the bits
    _grouping: tuple[Array, np.ndarray] | None = None
    _transformed: tuple[RowTransform, Array] | None = None

    @cached_property
    def raw_rows(self) -> Array:
        """The rows as `Rows.read` returns them."""
        return decode_bfloat16(self.encoded_rows) if self.is_bfloat16 else self.encoded_rows

    def get_compact_rows(self, transform: RowTransform) -> Array:
        """Return `transform_rows` for a Euclidean reduction, in 16 bits if the backend can."""
        is_16_bit = self.is_bfloat16 or self.encoded_rows.dtype == np.float16
        if is_16_bit and can_keep_16_bits(self.backend, transform):
            return self.backend.asarray(self.encoded_rows)
        return self.transform_rows(transform)

    def transform_rows(self, transform: RowTransform) -> Array:
        """Return the transformed rows, which must not be written to."""
        if self._transformed is None or self._transformed[0] is not transform:
            self._transformed = transform, transform.apply(self.backend, self.raw_rows)
        return self._transformed[1]

    def take_rows(self, rows: Array) -> Array:
        """Return a copy of the raw rows at the positions `rows`, which are on the backend."""
        taken = self.encoded_rows[move_to_same_device(rows, self.encoded_rows)]
        return decode_bfloat16(taken) if self.is_bfloat16 else taken

    def group_by_code(self) -> tuple[Array, np.ndarray]:
        """Return the order that sorts the rows by code, and k + 2 offsets: noise comes last."""
        if self._grouping is None:
            self._grouping = self.backend.group_codes(self.codes, self.n_clusters + 1)
        return self._grouping


@dataclass(eq=False)
class BlockReader:
    """Splits labeled rows into blocks that fit the memory budget."""

    context: Context
    rows: Rows
    codes: Array
    weights: Array | None  # like the codes, on the host or on a device
    n_clusters: int
    values_per_row: float  # of working memory
    first_row: int = 0  # the index of this chunk's first row in a Dask array
    _single_block: Block | None = field(default=None, init=False)
    _device_grouping: tuple[Array, np.ndarray] | None = field(default=None, init=False)

    @property
    def backend(self) -> Backend:
        return self.context.backend

    def can_keep_results_on_device(self) -> bool:
        n_bytes = _RESULT_BYTES * self.rows.shape[0]
        return self.backend.has_own_memory and self.context.memory.can_fit(0.5, n_bytes)

    def map_blocks[Result](
        self, name: str, function: Callable[[Block], Result], serial: bool = False
    ) -> Iterator[tuple[slice, Result]]:
        """Yield each block's rows and result, in order. Only this thread reads the source.

        `serial` is for a `function` that copies no rows, and allows much larger blocks.
        """
        spans = split_evenly(0, self.rows.shape[0], self._choose_block_size(serial))
        if len(spans) == 1:
            block = self.get_single_block() if self.rows.in_memory else self._read_block(spans[0])
            yield spans[0], function(block)
            return
        with self.context.progress.track_stage(name) as progress_callback:
            blocks = map(self._read_block, spans)
            results = map(function, blocks) if serial else self.backend.map(function, blocks)
            for span, result in zip(spans, results, strict=True):
                yield span, result
                progress_callback(1 / len(spans))

    def get_single_block(self) -> Block:
        """Return all rows as one block, whose grouping is then shared by every pass."""
        if self._single_block is None:
            self._single_block = self._read_block(slice(0, self.rows.shape[0]))
            self._single_block._grouping = self._device_grouping
        return self._single_block

    def group_by_code(self) -> tuple[Array, np.ndarray]:
        """Return the order that sorts all rows by code, and its offsets."""
        if self._single_block is not None:
            return self._single_block.group_by_code()
        grouping = self._device_grouping or self.backend.group_codes(
            self.backend.asarray(self.codes), self.n_clusters + 1
        )
        if self.can_keep_results_on_device():
            self._device_grouping = grouping
        return grouping

    def _read_block(self, span: slice) -> Block:
        backend = self.backend
        weights = None if self.weights is None else backend.asarray(self.weights[span])
        source = self.get_encoded_rows()
        encoded_rows, codes = source.read(span.start, span.stop), backend.asarray(self.codes[span])
        start, is_bfloat16 = self.first_row + span.start, source is not self.rows
        return Block(backend, start, encoded_rows, codes, weights, self.n_clusters, is_bfloat16)

    def get_encoded_rows(self) -> Rows:
        """Return the rows, or their bits if they are bfloat16 on the backend's device."""
        rows = self.rows
        is_resident = rows.on_device and self.backend.takes_16_bit_rows
        return rows.bits if is_resident and isinstance(rows, BFloat16Rows) else rows

    def _choose_block_size(self, serial: bool) -> int:
        (n_rows, n_features), memory = self.rows.shape, self.context.memory
        row_bytes = self.estimate_row_bytes(self.rows.dtype.itemsize if serial else 8)
        n_bytes = max(
            _TILES_PER_BLOCK * self.backend.hardware.tile_bytes,
            _ROWS_PER_CLUSTER * self.n_clusters * n_features * 8,
        )
        on_cpu = not self.backend.has_own_memory
        if on_cpu and n_rows * row_bytes <= _MAX_MERGED_BLOCKS * n_bytes:
            n_bytes *= _MAX_MERGED_BLOCKS
        threads = get_max_threads(memory.limit) if on_cpu else 1
        fraction = _BLOCK_FRACTION / max(2, threads)
        if serial and on_cpu:
            n_bytes, fraction = _SERIAL_BLOCK_FACTOR * n_bytes, _SERIAL_BLOCK_FRACTION
        return max(1, memory.grant_bytes(fraction, min(n_bytes, n_rows * row_bytes)) // row_bytes)

    def estimate_row_bytes(self, itemsize: int = 8) -> int:
        """Return the bytes per transformed row, including its entries in per-row arrays."""
        return int(self.values_per_row * itemsize) + 32
