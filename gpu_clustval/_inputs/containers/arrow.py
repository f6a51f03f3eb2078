"""Rows from Arrow arrays and tables.

For one batch of a longer table, `n_features` is the expected vector length, and `first_row` is the
batch's row offset in error messages.
"""

from typing import Any

import numpy as np

from gpu_clustval._inputs.containers import arrays
from gpu_clustval._inputs.containers.vector_text import (
    assemble_vectors,
    is_vector_text,
    parse_vectors,
)
from gpu_clustval._inputs.error_formatting import format_row_location, format_value
from gpu_clustval._inputs.libraries import import_pyarrow
from gpu_clustval._inputs.rows import Rows, StackedRows

# Smaller chunks are concatenated: one copy costs less than a call per chunk in every pass.
_MIN_CHUNK_BYTES = 4 << 20


def is_vector_type(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is a list of numbers, or Spark ML's vector."""
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    is_list = "list" in type(arrow_type).__name__.lower()
    return is_numeric_type(arrow_type.value_type) if is_list else _is_spark_vector(arrow_type)


def is_numeric_type(arrow_type: Any) -> bool:
    types = import_pyarrow().types
    if types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    predicates = (types.is_floating, types.is_integer, types.is_boolean, types.is_decimal)
    return any(predicate(arrow_type) for predicate in predicates)


def is_string_type(arrow_type: Any) -> bool:
    return str(arrow_type) in ("string", "large_string", "string_view")


def list_index_columns(schema: Any) -> list[str]:
    """Return the names of the columns in which pandas stored its index."""
    index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in schema.names if name in index_columns]


def from_table(table: Any, n_features: int | None = None, first_row: int = 0) -> Rows:
    """Return all columns of a table or record batch as rows."""
    names, types = table.schema.names, table.schema.types
    arrays.check_shape((table.num_rows, len(names)))
    if len(names) == 1 and (is_vector_type(types[0]) or is_string_type(types[0])):
        return from_column(table.column(0), n_features, first_row, names[0])
    is_uniform = types.count(types[0]) == len(types)
    if is_uniform and str(types[0]) in ("float", "double") and hasattr(table, "to_tensor"):
        # One call is 3.5 times as fast as a call for each of 384 columns.
        matrix = table.to_tensor(null_to_nan=True, row_major=False).to_numpy()
        return arrays.from_array(matrix, tuple(names))
    columns = [
        np.empty((0, 0)) if is_vector_type(column.type) else _convert_numbers(column, name)
        for name, column in zip(names, table.columns, strict=True)
    ]
    return arrays.from_columns(columns, names)


def from_column(
    column: Any, n_features: int | None = None, first_row: int = 0, name: object = 0
) -> Rows:
    """Return the rows of an array or chunked array of numbers or of vectors."""
    arrays.check_shape((len(column),))
    if is_string_type(column.type) and is_vector_text(column[0].as_py()):
        cells = column.to_pylist()
        matrix = parse_vectors(
            cells, lambda i: f"X has {format_value(cells[i])} in row {first_row + i}"
        )
        arrays.check_lengths(np.full(len(cells), matrix.shape[1]), n_features, first_row)
        return arrays.from_array(matrix)
    if not is_vector_type(column.type):
        return arrays.from_array(_convert_numbers(column, name))
    chunks = getattr(column, "chunks", [column])
    chunks = [getattr(chunk, "storage", chunk) for chunk in chunks if len(chunk)]
    if _is_spark_vector(chunks[0].type):
        fields = [chunk.flatten() for chunk in chunks]
        if any((tags.fill_null(1).to_numpy() == 0).any() for tags, *_ in fields):
            return _from_sparse_spark(fields, n_features, first_row)
        chunks = [values for *_, values in fields]
    has_nulls = any(chunk.null_count for chunk in chunks)
    if not has_nulls and n_features is None and hasattr(chunks[0].type, "list_size"):
        n_features = chunks[0].type.list_size
    else:
        lengths = np.concatenate([*map(_compute_lengths, chunks)])
        n_features = arrays.check_lengths(lengths, n_features, first_row)
    # `flatten` respects the offset of a slice, which `values` does not.
    blocks = [_convert_numbers(c.flatten(), name).reshape(len(c), n_features) for c in chunks]
    if len(blocks) == 1:
        return arrays.from_array(blocks[0])
    if sum(block.nbytes for block in blocks) < _MIN_CHUNK_BYTES * len(blocks):
        return arrays.from_array(np.concatenate(blocks))
    return StackedRows([arrays.from_array(block) for block in blocks])


def _convert_numbers(column: Any, name: object) -> np.ndarray:
    """Return a numeric column as a NumPy array, with NaN for null."""
    pa = import_pyarrow()
    if not is_numeric_type(column.type):
        raise arrays.make_non_numeric_error(name, column.type)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type) or (column.null_count and pa.types.is_boolean(column.type)):
        column = column.cast(pa.float64())
    return column.to_numpy(zero_copy_only=False)


def _compute_lengths(lists: Any) -> np.ndarray:
    """Return the length of each list, and -1 for a null."""
    return import_pyarrow("compute").list_value_length(lists).fill_null(-1).to_numpy()


def _is_spark_vector(arrow_type: Any) -> bool:
    fields = arrow_type if import_pyarrow().types.is_struct(arrow_type) else ()
    return [field.name for field in fields] == ["type", "size", "indices", "values"]


def _from_sparse_spark(fields: list[list[Any]], n_features: int | None, first_row: int) -> Rows:
    """Return Spark vectors, of which those of type 0 store only the values at `indices`."""
    pa = import_pyarrow()
    tags, sizes, indices, values = map(pa.concat_arrays, zip(*fields, strict=True))
    is_sparse, counts = tags.fill_null(1).to_numpy() == 0, _compute_lengths(values)
    lengths = np.where(is_sparse & (counts >= 0), sizes.fill_null(-1).to_numpy(), counts)
    n_features = arrays.check_lengths(lengths, n_features, first_row)
    if (is_invalid := is_sparse & (_compute_lengths(indices) != counts)).any():
        raise ValueError(
            f"X has a sparse vector whose indices and values differ in length, in "
            f"{format_row_location(is_invalid, first_row)}. Write the column again."
        )
    starts = np.cumsum(counts) - counts
    columns = np.arange(counts.sum()) - np.repeat(starts, counts)  # correct for dense rows
    if len(sparse_indices := indices.filter(pa.array(is_sparse)).flatten()):
        columns[np.repeat(is_sparse, counts)] = sparse_indices.to_numpy()
    entries = _convert_numbers(values.flatten(), 0)
    return arrays.from_array(assemble_vectors(entries, columns, counts, n_features))
