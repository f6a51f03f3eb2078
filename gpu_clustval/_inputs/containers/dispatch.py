"""Conversion of any supported array or in-memory table to `Rows`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import is_sparse
from gpu_clustval._inputs.containers import arrays, arrow, frames
from gpu_clustval._inputs.containers.disk_arrays import FileArray, SlicedRows, check_stored_rows
from gpu_clustval._inputs.libraries import is_instance_of, is_pandas, is_tensor
from gpu_clustval._inputs.rows import Rows


def convert_to_rows(X: Any) -> Rows:
    """Return `X` as rows, without a copy if its layout allows."""
    if isinstance(X, np.ndarray):
        return arrays.from_array(X)
    if isinstance(X, Rows):
        return X
    if isinstance(X, Sequence) and not isinstance(X, str | bytes):
        if len(X) and is_instance_of(X[0], "torch", "Tensor"):
            X = [arrays.convert_tensor(row.cpu()) if hasattr(row, "cpu") else row for row in X]
        return arrays.from_array(arrays.stack_objects(X))
    if is_sparse(X):
        return arrays.from_sparse(X)
    if is_instance_of(X, "cupyx.scipy.sparse", "spmatrix", "sparray"):
        return arrays.from_sparse(X.get())
    if hasattr(X, "to_cupy"):
        return frames.from_cudf(X)
    if is_pandas(X):
        return frames.from_pandas(X)
    if is_instance_of(X, "polars", "DataFrame", "Series"):
        return frames.from_polars(X)
    if is_instance_of(X, "pyarrow", "Table", "RecordBatch"):
        return arrow.from_table(X.drop_columns(arrow.list_index_columns(X.schema)))
    if is_instance_of(X, "pyarrow", "Array", "ChunkedArray"):
        return arrow.from_column(X)
    is_chunked = is_instance_of(X, "zarr", "Array") or is_instance_of(X, "h5py", "Dataset")
    if is_chunked or isinstance(X, FileArray):
        arrays.check_shape(X.shape or ())
        check_stored_rows(X)
        return arrays.convert_dtype(SlicedRows(X))
    if is_tensor(X):
        return arrays.from_tensor(X)
    remedy = "Pass an array, a table or a list, with one row for each sample."
    if isinstance(X, Mapping):
        remedy = "Pass the array that holds the vectors, or make a table of the columns."
    elif hasattr(X, "collect"):
        remedy = "Collect it first, or write it as Parquet and pass the path."
    raise TypeError(f"X is of type {type(X).__name__}. {remedy}")
