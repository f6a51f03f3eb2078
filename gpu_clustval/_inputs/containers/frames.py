"""Rows from pandas, Polars and cuDF data frames and series."""

import sys
from typing import Any

import numpy as np

from gpu_clustval._inputs.containers import arrays, arrow
from gpu_clustval._inputs.libraries import import_pyarrow
from gpu_clustval._inputs.rows import Rows


def from_pandas(data: Any) -> Rows:
    """Return the rows of a pandas DataFrame, Series, Index or extension array."""
    arrays.check_shape(data.shape)
    if data.ndim == 1:
        if _is_arrow_vector(data.dtype):
            return arrow.from_column(import_pyarrow().array(data))
        return arrays.from_array(_convert_pandas_column(data, getattr(data, "name", None) or 0))
    dtypes, names = set(data.dtypes.tolist()), tuple(map(str, data.columns.tolist()))
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biufc" for dtype in dtypes):
        return arrays.from_array(data.to_numpy(dtype=np.result_type(*dtypes)), names)
    sparse_dtype = sys.modules["pandas"].SparseDtype
    if all(isinstance(dtype, sparse_dtype) and dtype.fill_value == 0 for dtype in dtypes):
        return arrays.from_sparse(data.sparse.to_coo(), names)
    if len(names) == 1 and _is_arrow_vector(dtypes.pop()):
        return from_pandas(data.iloc[:, 0])
    columns = [_convert_pandas_column(column, name) for name, column in data.items()]
    return arrays.from_columns(columns, data.columns)


def _is_arrow_vector(dtype: Any) -> bool:
    return hasattr(dtype, "pyarrow_dtype") and arrow.is_vector_type(dtype.pyarrow_dtype)


def _convert_pandas_column(column: Any, name: object) -> np.ndarray:
    dtype = column.dtype
    if not isinstance(dtype, np.dtype) and dtype.kind in "biuf" and column.isna().any():
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    values = np.asarray(column)
    if values.dtype.kind == "O":
        return arrays.stack_objects(values, f"Column {name!r} of X")
    if values.dtype.kind not in "biufc":
        raise arrays.make_non_numeric_error(name, dtype)
    return values


def from_polars(data: Any) -> Rows:
    """Return the rows of a Polars DataFrame or Series.

    Conversion through Arrow would need pyarrow, and would copy floats that Polars can share.
    """
    arrays.check_shape(data.shape)
    if len(data.shape) == 1:
        return arrays.from_array(_convert_polars_column(data))
    dtypes = set(data.dtypes)
    if len(dtypes) == 1 and dtypes.pop().is_float():
        return arrays.from_array(data.to_numpy(), tuple(data.columns))
    return arrays.from_columns(list(map(_convert_polars_column, data)), data.columns)


def _convert_polars_column(column: Any) -> np.ndarray:
    polars, dtype = sys.modules["polars"], column.dtype
    if dtype in (polars.List, polars.Array) and not dtype.inner.is_nested():
        is_list = dtype == polars.List
        lengths = column.list.len().cast(polars.Int64).to_numpy() if is_list else dtype.size
        lengths = np.where(column.is_null().to_numpy(), -1, lengths).astype(np.int64)
        shape = len(column), arrays.check_lengths(lengths)
        arrays.check_shape(shape)
        values = column.reshape((-1,))
        if len(values) != shape[0] * shape[1]:  # Polars 1.35 ignores that a column is a slice
            values = column.explode()
        return _convert_polars_column(values).reshape(shape)
    if dtype == polars.String:
        return arrays.stack_objects(column.to_numpy(), f"Column {column.name!r} of X")
    if not (dtype.is_numeric() or dtype == polars.Boolean):
        raise arrays.make_non_numeric_error(column.name, dtype)
    lacks_numpy_dtype = dtype.is_decimal() or "128" in str(dtype)
    if lacks_numpy_dtype or (dtype == polars.Boolean and column.null_count()):
        column = column.cast(polars.Float64)
    return column.to_numpy()


def from_cudf(data: Any) -> Rows:
    """Return the rows of a cuDF DataFrame or Series, on its device."""
    arrays.check_shape(data.shape)
    columns = {name: data[name] for name in data.columns} if data.ndim == 2 else {0: data}
    for name, column in columns.items():
        if len(columns) == 1 and hasattr(column.dtype, "element_type"):
            shape = len(column), arrays.check_lengths(column.list.len().fillna(-1).to_numpy())
            return arrays.from_array(_convert_cudf(column.list.leaves).reshape(shape))
        if getattr(column.dtype, "kind", "O") not in "biuf":
            raise arrays.make_non_numeric_error(name, column.dtype)
    names = tuple(map(str, columns)) if data.ndim == 2 else None
    return arrays.from_array(_convert_cudf(data), names)


def _convert_cudf(data: Any) -> Any:
    has_nulls = data.isna().to_cupy().any()
    return data.astype("float64").to_cupy(na_value=np.nan) if has_nulls else data.to_cupy()
