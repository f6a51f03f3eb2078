"""Squared Euclidean distances as one matrix product, and the pairs for which it is inaccurate.

    |u - c|^2 = [u, 1, |u|^2] . [-2 c, |c|^2, 1]

Here u and c are measured from a common center. The terms cancel where |u - c| is much less than
|u|, so such near pairs are recomputed from their differences.
"""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import to_arithmetic_dtype
from gpu_clustval._backends.base import Array
from gpu_clustval._backends.rowwise import compute_row_dots
from gpu_clustval._backends.segments import split_evenly

# NumPy's loops are slow on short rows, so arrays with fewer columns are in Fortran order.
_MIN_ROW_MAJOR_COLUMNS = 16
# OpenBLAS multiplies up to this many terms without first copying its operands. With 2 to 20
# centroids of 384 features, a stack of such products takes half the time of one large one.
_MAX_UNPACKED_TERMS = 1_000_000
_MIN_STACK_ROWS, _MAX_STACK_ROWS = 64, 128
_MEDIAN_SAMPLE_ROWS = 31


def estimate_median(xp: Any, points: Array) -> Array:
    """Return the coordinate-wise median of a sample of `points`."""
    sample = xp.sort(points[:: 1 + len(points) // _MEDIAN_SAMPLE_ROWS], axis=0)
    return sample[len(sample) // 2]


def pack_rows(xp: Any, rows: Array, center: Array, out: Array | None = None) -> Array:
    """Return [u, 1, |u|^2] for u = row - center, in the center's dtype."""
    packed, shape = out, (len(rows), rows.shape[1] + 2)
    if packed is None and xp is np and shape[1] < _MIN_ROW_MAJOR_COLUMNS:
        packed = np.empty(shape, center.dtype, order="F")
    elif packed is None:
        packed = xp.empty(shape, center.dtype)
    centered, rows = packed[:, :-2], to_arithmetic_dtype(rows)
    if xp is np and not center.any():  # a copy is three times as fast
        centered[...] = rows
    else:
        xp.subtract(rows, center, out=centered)
    packed[:, -2] = 1
    packed[:, -1] = compute_row_dots(centered, centered) if xp is np else xp.square(centered).sum(1)
    return packed


def to_right_factors(packed: Array) -> Array:
    """Turn packed rows into the other side of the product, [-2 c, |c|^2, 1], in place."""
    packed *= -2
    packed[:, -2] = packed[:, -1] / -2
    packed[:, -1] = 1
    return packed


def build_product_factors(xp: Any, centered: Array, constants: Array, dtype: Any) -> Array:
    """Return F such that `pack_rows(rows) @ F.T` is |u|^2 - 2 u.c + constant, for each c."""
    factors = xp.empty((len(centered), centered.shape[1] + 2), dtype)
    factors[:, :-2] = -2 * centered
    factors[:, -2] = constants
    factors[:, -1] = 1
    return factors


def compute_product_error_bound(xp: Any, dtype: np.dtype, n_terms: int) -> float:
    """Return a bound on a matrix product's error, relative to its operands' squared norms."""
    rounds_inputs = xp is not np and dtype == np.float32 and os.getenv("CUPY_TF32", "0") != "0"
    return (n_terms + 16) * float(np.finfo(dtype).eps) + (2e-3 if rounds_inputs else 0)


def iter_near_pairs(xp: Any, is_near: Array, max_pairs: int) -> Iterator[tuple[Array, Array]]:
    """Yield the rows and the columns of a tile's marked pairs, up to `max_pairs` at a time."""
    is_row_major = is_near.flags.c_contiguous
    mask = is_near if is_row_major else is_near.T
    cells = xp.flatnonzero(mask)
    for chunk in split_evenly(0, len(cells), max_pairs):
        major = cells[chunk] // mask.shape[1]  # several times faster than divmod
        minor = cells[chunk] - major * mask.shape[1]
        yield (major, minor) if is_row_major else (minor, major)


def compute_thin_product(rows: Array, centroids: Array) -> Array:
    """Return `rows @ centroids.T`, as a stack of small products if that is faster."""
    stack_rows = min(_MAX_STACK_ROWS, _MAX_UNPACKED_TERMS // max(centroids.size, 1))
    is_contiguous = isinstance(rows, np.ndarray) and rows.flags.c_contiguous
    if not is_contiguous or stack_rows < _MIN_STACK_ROWS or len(rows) < 2 * stack_rows:
        return rows @ centroids.T
    columns, n_stacked = np.ascontiguousarray(centroids.T), len(rows) // stack_rows * stack_rows
    product = np.empty((len(rows), len(centroids)), np.result_type(rows, centroids))
    stack = rows[:n_stacked].reshape(-1, stack_rows, rows.shape[1])
    np.matmul(stack, columns, out=product[:n_stacked].reshape(-1, stack_rows, len(centroids)))
    np.matmul(rows[n_stacked:], columns, out=product[n_stacked:])
    return product
