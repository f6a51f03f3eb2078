"""Reductions of a tall matrix, in the form that is fastest in NumPy and in CuPy.

CuPy reduces columns with one thread block for about every 32, which leaves a GPU nearly idle.
`reduce_segments` also distributes the rows.
"""

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, is_on_device
from gpu_clustval._backends.base import Array, Backend, Reduction
from gpu_clustval._backends.products import compute_thin_product
from gpu_clustval._backends.rowwise import UFUNCS, compute_row_dots

_MIN_ROW_MAJOR_COLUMNS = 64
# From this many features, a stack of small products makes predict 1.1x to 1.6x as fast.
_MIN_THIN_PRODUCT_FEATURES = 128


def reduce_columns(backend: Backend, values: Array, reduction: Reduction) -> Array:
    """Return the float64 sum, minimum or maximum of each column. There is at least one row."""
    if not is_on_device(values):
        dtype = np.float64 if reduction == "sum" else None
        return UFUNCS[reduction].reduce(values, axis=0, dtype=dtype).astype(np.float64, copy=False)
    if values.dtype not in (np.float32, np.float64):
        values = values.astype(np.promote_types(values.dtype, np.float32))
    return backend.reduce_segments(values, np.array([0, len(values)]), reduction)[0]


def argmin_columns(backend: Backend, values: Array) -> Array:
    """Return the first row that holds each column's minimum. No value is NaN."""
    if not is_on_device(values):
        return values.argmin(axis=0)
    xp, is_minimum = backend.xp, values == reduce_columns(backend, values, "min")
    rows = xp.where(is_minimum, xp.arange(len(values), dtype=np.float64)[:, None], np.inf)
    return reduce_columns(backend, rows, "min").astype(np.int64)


def find_first_true(mask: Array) -> Array:
    """Return the int32 index of the first true column of each row, which must have one."""
    if mask.flags.c_contiguous:
        return mask.argmax(axis=1).astype(np.int32)
    # `argmax` would copy the mask, and take its short rows one at a time.
    last = mask.shape[1] - 1
    countdown = (last - get_namespace(mask).arange(last + 1)).astype(np.min_scalar_type(last))
    return last - (mask * countdown).max(axis=1).astype(np.int32)


def argmin_rows(values: Array) -> Array:
    """Return the int32 index of the first column that holds each row's minimum."""
    if values.flags.c_contiguous:
        return values.argmin(axis=1).astype(np.int32)
    return find_first_true(values == values.min(axis=1, keepdims=True))


def sum_row_squares(rows: Array) -> Array:
    """Return the sum of squares along the last axis."""
    return (rows * rows).sum(axis=-1) if is_on_device(rows) else compute_row_dots(rows, rows)


def multiply_for_row_reductions(rows: Array, others: Array) -> Array:
    """Return `rows @ others.T`. NumPy reduces short rows slowly, so those are in Fortran order."""
    if is_on_device(rows) or len(others) >= _MIN_ROW_MAJOR_COLUMNS:
        return rows @ others.T
    if rows.shape[1] >= _MIN_THIN_PRODUCT_FEATURES:
        return np.asfortranarray(compute_thin_product(rows, others))
    return (others @ rows.T).T
