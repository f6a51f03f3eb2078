"""Rows of a Dask array, which stay on the workers."""

from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import is_on_device
from gpu_clustval._backends.base import Array
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.libraries import is_dask
from gpu_clustval._inputs.rows import Rows, StackedRows


def gather_index(frame: Any) -> Any:
    """Compute the index of a Dask data frame, and return it as a pandas index."""
    index = frame.index.compute()
    return index.to_pandas() if hasattr(index, "to_pandas") else index


def normalize_chunks(value: Any, name: str) -> Any:
    """Return a Dask array whose chunk lengths are known and nonzero."""
    if not hasattr(type(value), "chunks"):
        raise TypeError(
            f"{name} is a Dask {type(value).__name__}: pass a Dask array or data frame."
        )
    # `compute_chunk_sizes` works in place, and the caller's array must not change.
    value = value.copy().compute_chunk_sizes() if np.isnan(value.shape).any() else value
    if value.size and value.ndim and 0 in value.chunks[0]:  # as after a filter
        value = value.blocks[np.flatnonzero(value.chunks[0])]
    return value


def restore_categories(values: Array, source: Any) -> Any:
    """Return `values` as a categorical if the Dask array `source` was made from one."""
    if not hasattr(source, "categories"):
        return values
    import pandas

    return pandas.Categorical(values, source.categories)


def compute_if_lazy(values: Any) -> Any:
    """Return labels or weights in memory, computing them if they are a Dask array."""
    return restore_categories(values.compute(), values) if is_dask(values) else values


def is_scheduler_local() -> bool:
    """Return whether the active scheduler is Dask's threaded or synchronous one."""
    import dask.local
    import dask.threaded

    return dask.base.get_scheduler() in (None, dask.threaded.get, dask.local.get_sync)


class DaskRows(Rows):
    """A Dask array that is chunked only along its rows. `read` returns only empty blocks."""

    sample: Any = None  # a `Sample` of a data frame's rows, for validating its columns

    def __init__(self, X: Any) -> None:
        array = normalize_chunks(X, "X")
        if array.ndim not in (1, 2) or array.size == 0:
            raise ValueError(
                f"X has shape {array.shape}: pass a matrix with a row for each sample."
            )
        if array.dtype.name == "bfloat16":
            array = array.astype(np.float32)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"X has dtype {array.dtype}: convert it to real numbers with astype.")
        self.one_dimensional, self.on_device = array.ndim == 1, is_on_device(array._meta)
        self.dask_array = array[:, None] if self.one_dimensional else array.rechunk({1: -1})
        self.shape, self.dtype, self.itemsize = self.dask_array.shape, array.dtype, array.itemsize

    def read(self, start: int, stop: int) -> Array:
        if stop > start:
            raise ValueError(
                "This computation cannot be distributed, and would gather X in one process. If X "
                "fits in memory, pass X.compute()."
            )
        return self.dask_array._meta

    def gather_rows(self) -> Rows:
        """Compute the chunks, and return them as rows in this process."""
        import dask

        chunks = dask.compute(*self.dask_array.to_delayed().ravel())
        rows = StackedRows([convert_to_rows(chunk) for chunk in chunks])
        if rows.shape != self.shape:
            raise ValueError(
                f"X declares the shape {self.shape}, but its chunks have the total shape "
                f"{rows.shape}. Pass the true sizes to map_blocks or from_delayed."
            )
        return self.wrap_matrix(rows.read_all())

    def export_result(self, values: Any) -> Any:
        import dask.array

        if not is_dask(values):
            values = dask.array.from_array(values, self.dask_array.chunks[:1], name=False)
        return super().export_result(values)

    def make_zero_labels(self) -> Any:
        import dask.array

        return dask.array.zeros(self.shape[0], dtype=np.int8, chunks=self.dask_array.chunks[:1])
