"""Parquet and Arrow (Feather) files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpu_clustval._backends.host_memory import get_free_host_memory
from gpu_clustval._files import limits
from gpu_clustval._files.source import Kind, ReadResult, Source, report_corruption
from gpu_clustval._inputs.column_roles import HEAD_ROWS
from gpu_clustval._inputs.containers import arrow, record_batches
from gpu_clustval._inputs.containers.vector_text import is_vector_text
from gpu_clustval._inputs.libraries import import_pyarrow

# Without a buffer, the reader loads a column of a whole row group at once.
_READ_BUFFER_BYTES = 1 << 20


class _ArrowSource(Source):
    def __init__(self, schema: Any) -> None:
        self._schema = schema
        with report_corruption("Arrow data"):
            self.kinds = {field.name: _infer_kind(field.type) for field in schema}
            self.index_columns = sorted(arrow.list_index_columns(schema))
        if len(self.kinds) < len(schema):
            raise ValueError("Duplicate column names. Column names must be unique.")
        if Kind.VECTOR not in self.kinds.values():
            for name in [field.name for field in schema if arrow.is_string_type(field.type)]:
                cells = self.read_head(name)
                if 2 * sum(map(is_vector_text, cells)) > len(cells):
                    self.kinds[name] = Kind.VECTOR


class ParquetSource(_ArrowSource):
    """A Parquet file, which is open only while it is being read."""

    def __init__(self, path: Path) -> None:
        self._path, self._metadata = path, None
        with self._open_file() as file:
            self._metadata, schema = file.metadata, file.schema_arrow
            self._group_sizes = record_batches.list_group_sizes(file)
            if sum(self._group_sizes) != file.metadata.num_rows:
                raise ValueError("the sizes of its row groups do not sum to its row count")
        super().__init__(schema)

    def read(
        self, features: Sequence[str], labels: Sequence[str], ids: Sequence[str]
    ) -> ReadResult:
        def read_batches(group: int, batch_rows: int) -> Iterator[Any]:
            with self._open_file() as file:
                yield from record_batches.read_parquet_batches(file, features, group, batch_rows)

        names, n_rows = list(dict.fromkeys((*labels, *ids))), sum(self._group_sizes)
        limits.check_loaded_size(8 * len(names) * n_rows)
        table = self._read_table(names)
        columns = {name: _convert_views(table.column(name)) for name in names}
        if not (features and n_rows):
            return None, columns
        fields = list(map(self._schema.field, features))
        rows = record_batches.BatchRows(fields, self._group_sizes, read_batches)
        # Sparse vectors are loaded as CSR, since dense blocks would be far larger.
        return arrow.from_table(self._read_table(features)) if rows.starts_sparse else rows, columns

    def read_head(self, name: str) -> np.ndarray:
        with self._open_file() as file:
            for batch in file.iter_batches(HEAD_ROWS, columns=[name]):
                return _convert_views(batch.column(0)).to_numpy()
        return np.empty(0, np.int64)

    def _read_table(self, names: Sequence[str]) -> Any:
        with self._open_file() as file:
            return file.read(names)

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        options = {"buffer_size": _READ_BUFFER_BYTES, "page_checksum_verification": True}
        open_file = import_pyarrow("parquet").ParquetFile
        with (
            report_corruption("Parquet"),
            open_file(self._path, metadata=self._metadata, pre_buffer=False, **options) as file,
        ):
            yield file


class FeatherSource(_ArrowSource):
    """An Arrow IPC file or stream. It is memory-mapped, so only a compressed one is copied."""

    def __init__(self, path: Path) -> None:
        pa = import_pyarrow()
        with report_corruption("Arrow"), pa.memory_map(str(path)) as file:
            is_file = file.read_at(6, 0) == b"ARROW1"
            reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file)
            stream = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
            free_bytes, initial_bytes = get_free_host_memory(), pa.total_allocated_bytes()
            batches = []
            for batch in stream:
                batches.append(batch)
                limits.check_loaded_size(pa.total_allocated_bytes() - initial_bytes, free_bytes)
            self._table = pa.Table.from_batches(batches, reader.schema)
            self._table.validate(full=True)  # a corrupt offset would crash the process
        super().__init__(self._table.schema)

    def read(
        self, features: Sequence[str], labels: Sequence[str], ids: Sequence[str]
    ) -> ReadResult:
        table = self._table
        rows = arrow.from_table(table.select(features)) if features and table.num_rows else None
        return rows, {name: _convert_views(table.column(name)) for name in (*labels, *ids)}

    def read_head(self, name: str) -> np.ndarray:
        return _convert_views(self._table.column(name)[:HEAD_ROWS]).to_numpy()


def _convert_views(column: Any) -> Any:
    """Return a `ChunkedArray`, with Polars' string views, which lack `take`, as plain strings."""
    pa = import_pyarrow()
    column = pa.chunked_array(getattr(column, "chunks", [column]), column.type)
    is_dictionary = pa.types.is_dictionary(column.type)
    plain_types = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    target = plain_types.get(str(column.type.value_type if is_dictionary else column.type))
    if target is None:
        return column
    return column.cast(
        pa.dictionary(pa.int32(), target, column.type.ordered) if is_dictionary else target
    )


def _infer_kind(arrow_type: Any) -> Kind:
    if arrow.is_vector_type(arrow_type):
        return Kind.VECTOR
    if import_pyarrow().types.is_integer(arrow_type):
        return Kind.INTEGER
    return Kind.REAL if arrow.is_numeric_type(arrow_type) else Kind.OTHER
