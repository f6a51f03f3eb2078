"""Objects with the Arrow C stream protocol. A stream is read once, and its rows are cached."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_clustval._backends.base import Array
from gpu_clustval._backends.host_memory import get_free_host_memory
from gpu_clustval._inputs.containers import arrow
from gpu_clustval._inputs.containers.disk_arrays import SpillFile
from gpu_clustval._inputs.containers.queries import has_stable_order
from gpu_clustval._inputs.containers.record_batches import decode_batch
from gpu_clustval._inputs.libraries import import_pyarrow, is_instance_of
from gpu_clustval._inputs.rows import Rows

# DuckDB's default batch has a million rows. Batches below 16,384 rows are slower.
_QUERY_BATCH_ROWS, _LIMITED_QUERY_BATCH_ROWS = 16_384, 2048
_BLOCK_VALUES = 1 << 20
_MAX_FREE_MEMORY_FRACTION = 1 / 8  # for the cached rows, if there is no memory_limit


def is_stream(value: object) -> bool:
    """Return whether `value` has the protocol, and is not a table that supports indexing."""
    return hasattr(type(value), "__arrow_c_stream__") and not (
        type(value).__module__.startswith(("cudf", "xarray"))
        or is_instance_of(value, "pandas", "DataFrame", "Series")
        or is_instance_of(value, "polars", "DataFrame", "Series")
        or is_instance_of(value, "pyarrow", "Table", "RecordBatch", "ChunkedArray")
    )


def open_stream(stream: Any, max_bytes: int | None = None) -> Any:
    """Return a `RecordBatchReader`, or a `ChunkedArray` for a stream of a single column."""
    pa = import_pyarrow()
    if is_instance_of(stream, "duckdb", "DuckDBPyRelation"):
        stream = stream.project("*")  # DuckDB 1.3 streams each relation object only once
        open_reader = getattr(stream, "to_arrow_reader", None) or stream.fetch_arrow_reader
        return open_reader(_QUERY_BATCH_ROWS if max_bytes is None else _LIMITED_QUERY_BATCH_ROWS)
    if isinstance(stream, pa.RecordBatchReader):
        return stream
    try:
        return pa.RecordBatchReader.from_stream(stream)
    except pa.ArrowInvalid:  # its type is not a struct
        return pa.chunked_array(stream)


def check_stable_order(stream: Any, name: str) -> None:
    """Reject a query for pairing by position, unless every run returns the same row order."""
    if not has_stable_order(stream):
        raise ValueError(
            f"{name} is a query whose row order is not guaranteed, so it cannot be paired with "
            "another input by position. Select the features and the labels in one query, and "
            "pass the label column's name, or fetch it with to_arrow_table() if you know its order."
        )


def read_stream_column(stream: Any, name: str) -> Any:
    """Return a stream of labels, weights or ids as a `ChunkedArray`."""
    check_stable_order(stream, name)
    reader = open_stream(stream)
    if not hasattr(reader, "schema"):
        return reader
    if len(reader.schema) != 1:
        raise ValueError(f"{name} has {len(reader.schema)} columns. Pass one.")
    return reader.read_all().column(0)


def read_stream(
    reader: Any, features: Sequence[str], other_names: Sequence[str], max_bytes: int | None
) -> tuple[Rows, Any]:
    """Return the columns `features` as rows, and the columns `other_names` as a table."""
    pa = import_pyarrow()
    rows: _CachedRows | None = None
    # A selection from a batch would keep all its buffers alive, so `other_names` are serialized.
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_stream(buffer, pa.schema(map(reader.schema.field, other_names))) as writer:
        for batch in reader:
            batch = batch.replace_schema_metadata()
            writer.write_batch(batch.select(other_names))
            if batch.num_rows:
                row_bytes, batch = batch.nbytes / batch.num_rows, batch.select(features)
                rows = rows or _CachedRows(arrow.from_table(batch.slice(0, 16)), max_bytes)
                block_rows = _BLOCK_VALUES // rows.shape[1] + 1
                for start in range(0, batch.num_rows, block_rows):
                    rows.append_batch(batch.slice(start, block_rows), row_bytes)
    if rows is None:
        raise ValueError("X has no rows. If it is a stream that was read before, open it again.")
    return rows.finish_writing(), pa.ipc.open_stream(buffer.getvalue()).read_all()


class _CachedRows(Rows):
    """Rows with the columns of `head`, in memory up to `max_bytes` and else in a `SpillFile`."""

    def __init__(self, head: Rows, max_bytes: int | None) -> None:
        self.copy_metadata(head)
        self.shape = (0, head.shape[1])
        self._available_bytes = max_bytes or _MAX_FREE_MEMORY_FRACTION * get_free_host_memory()
        self._blocks: list[np.ndarray] = []
        self._file: SpillFile | None = None

    def append_batch(self, batch: Any, row_bytes: float) -> None:
        """`row_bytes` counts all of the stream's columns, which a view of one may keep alive."""
        n_rows, n_features = self.shape
        block = decode_batch(batch, n_features, self.dtype, n_rows)
        self.shape = (n_rows + len(block), n_features)
        self._blocks.append(block)
        self._available_bytes -= max(block.nbytes, row_bytes * len(block))
        if self._available_bytes < 0:
            self._file = self._file or SpillFile()
            for block in self._blocks:
                self._file.append_array(block.astype(self.dtype, copy=False))
            self._blocks.clear()

    def finish_writing(self) -> Rows:
        if self._file is not None:
            return self
        return self.wrap_matrix(np.concatenate(self._blocks, out=np.empty(self.shape, self.dtype)))

    def read(self, start: int, stop: int) -> Array:
        assert self._file is not None
        offset = start * self.shape[1] * self.dtype.itemsize
        return self._file.read_array(offset, (stop - start, self.shape[1]), self.dtype)
