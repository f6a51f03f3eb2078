"""Rows that are decoded from Arrow record batches on demand: Parquet files and Arrow datasets."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import to_dense
from gpu_clustval._backends.base import Array
from gpu_clustval._backends.cpu.layout import copy_rows
from gpu_clustval._inputs.containers import arrow
from gpu_clustval._inputs.containers.arrays import check_shape
from gpu_clustval._inputs.error_formatting import format_row_location
from gpu_clustval._inputs.libraries import import_pyarrow
from gpu_clustval._inputs.rows import Rows

# Decoding lists needs several times their size in memory. A table costs a call per batch column.
_LIST_BATCH_VALUES, _TABLE_BATCH_VALUES = 1 << 19, 1 << 21
_MIN_BATCH_ROWS = 2048
_MAX_BATCH_VALUES = 1 << 24  # long sparse vectors are densified one batch at a time

# Given a group's index and a batch size, yields the batches from that group to the end.
type BatchReader = Callable[[int, int], Iterator[Any]]


class BatchRows(Rows):
    """Groups of rows, such as Parquet's row groups, each of which is decoded sequentially."""

    starts_sparse = False  # the first vectors are long, and stored as sparse

    def __init__(
        self, fields: Sequence[Any], group_sizes: Sequence[int], read_batches: BatchReader
    ) -> None:
        self._group_starts, self._read_batches = np.cumsum([0, *group_sizes]), read_batches
        n_rows, arrow_types = int(self._group_starts[-1]), {field.type for field in fields}
        check_shape((n_rows, len(fields)))
        types = import_pyarrow().types
        if all(types.is_floating(type_) or types.is_integer(type_) for type_ in arrow_types):
            self.shape, self.feature_names = (n_rows, len(fields)), tuple(f.name for f in fields)
            self.dtype = np.result_type(*(type_.to_pandas_dtype() for type_ in arrow_types))
        else:  # the schema does not have the length of a list
            head = arrow.from_table(next(batch for batch in read_batches(0, 16) if batch.num_rows))
            self.shape, self.feature_names = (n_rows, head.shape[1]), head.feature_names
            self.dtype, self.starts_sparse = head.dtype, head.sparse
        self.itemsize = self.dtype.itemsize
        self._lock = threading.Lock()
        self._reset_cursor()

    def read(self, start: int, stop: int) -> Array:
        # A table of numbers is decoded column-major. Streamed blocks are transposed later, in
        # parallel. The whole matrix stays in memory, so it is transposed here, once for all passes.
        shape = (stop - start, self.shape[1])
        is_column_major = self.feature_names and shape != self.shape
        block = np.empty(shape, self.dtype, "F" if is_column_major else "C")
        row = start
        with self._lock:
            try:
                while row < stop:
                    self._seek_row(row)
                    values = self._decoded[row - self._decoded_start : stop - self._decoded_start]
                    copy_rows(block[row - start : row - start + len(values)], values)
                    row += len(values)
            finally:
                if row < stop or stop == self.shape[0]:  # an exception, or the end of a pass
                    self._reset_cursor()
        return block

    def _reset_cursor(self) -> None:
        self._batches: Iterator[Any] | None = None
        self._decoded, self._decoded_start = np.empty((0, self.shape[1]), self.dtype), 0

    def _seek_row(self, row: int) -> None:
        """Decode the batch that contains `row`, continuing from the last batch if possible."""
        end = self._decoded_start + len(self._decoded)
        if self._decoded_start <= row < end:
            return
        group = int(np.searchsorted(self._group_starts, row, side="right")) - 1
        if self._batches is None or not self._group_starts[group] <= end <= row:
            n_values = _TABLE_BATCH_VALUES if self.feature_names else _LIST_BATCH_VALUES
            batch_rows = max(n_values // self.shape[1], _MIN_BATCH_ROWS)
            if self.starts_sparse:
                batch_rows = min(batch_rows, _MAX_BATCH_VALUES // self.shape[1] + 1)
            self._batches = self._read_batches(group, batch_rows)
            end = int(self._group_starts[group])
        for batch in self._batches:
            if row < end + batch.num_rows:
                self._decoded = decode_batch(batch, self.shape[1], self.dtype, end)
                self._decoded_start = end
                return
            end += batch.num_rows
        raise ValueError(
            f"X ended after {end:,} of its {self.shape[0]:,} rows. Do not modify it during a call."
        )


def decode_batch(batch: Any, n_features: int, dtype: np.dtype, first_row: int) -> np.ndarray:
    """Return `batch` as a matrix. `n_features` and `dtype` are those of the earlier batches."""
    block = to_dense(arrow.from_table(batch, n_features, first_row).read_all())
    if block.dtype != dtype and (is_null := np.isnan(block)).any():
        raise ValueError(
            f"X has a null in {format_row_location(is_null, first_row)}. Fill or drop it."
        )
    return block


def from_parquet_file(file: Any, names: Sequence[str]) -> Rows:
    """Return the columns `names` of the caller's `ParquetFile` as rows."""
    fields = list(map(file.schema_arrow.field, names))
    return BatchRows(fields, list_group_sizes(file), partial(read_parquet_batches, file, names))


def list_group_sizes(file: Any) -> list[int]:
    """Return the number of rows in each row group of a `ParquetFile`."""
    metadata = file.metadata
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


def read_parquet_batches(
    file: Any, names: Sequence[str], first_group: int, batch_rows: int
) -> Iterator[Any]:
    for group in range(first_group, file.num_row_groups):  # one reader would retain all buffers
        yield from file.iter_batches(batch_rows, [group], list(names))


def from_dataset(dataset: Any, names: Sequence[str]) -> Rows:
    """Return the columns `names` of a `pyarrow.dataset.Dataset`, with its filter applied."""
    options = {"batch_readahead": 0, "fragment_readahead": 0, "use_threads": False}
    if getattr(getattr(dataset, "format", None), "default_extname", "") == "parquet":
        options["fragment_scan_options"] = import_pyarrow("dataset").ParquetFragmentScanOptions(
            use_buffered_stream=True, pre_buffer=False
        )
    return BatchRows(
        list(map(dataset.schema.field, names)),
        [dataset.count_rows()],
        lambda _, batch_rows: dataset.to_batches(columns=names, batch_size=batch_rows, **options),
    )
