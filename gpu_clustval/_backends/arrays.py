"""Type checks and conversions of arrays, without importing CuPy or SciPy.

A library may be listed in `sys.modules` while another thread is still importing it.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

# NumPy and CuPy have no bfloat16. Where a backend takes 16-bit rows, this dtype holds its bits.
BFLOAT16_BITS = np.dtype(np.uint16)


def get_arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which a backend computes on rows of `dtype`."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def decode_bfloat16(bits: Any) -> Any:
    """Return the float32 values of bfloat16 bit patterns, which are their upper halves."""
    with use_array_device(bits):
        wide = bits.astype(np.uint32, order="C")
        wide <<= 16
    return wide.view(np.float32)


def to_arithmetic_dtype(rows: Any) -> Any:
    """Return a backend's rows in the dtype of `get_arithmetic_dtype`, or `rows` itself."""
    if rows.dtype == BFLOAT16_BITS:
        return decode_bfloat16(rows)
    return rows.astype(get_arithmetic_dtype(rows.dtype), copy=False)


def is_on_device(array: object) -> bool:
    """Return whether `array` is a CuPy array."""
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_sparse(array: object) -> bool:
    """Return whether `array` is a SciPy sparse array or matrix."""
    issparse = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return issparse is not None and issparse(array)


def get_namespace(array: object) -> Any:
    """Return `cupy` for a CuPy array, and `numpy` for anything else."""
    return sys.modules["cupy"] if is_on_device(array) else np


def to_host(array: Any) -> Any:
    """Return a CuPy array as a NumPy array, and anything else unchanged."""
    return array.get() if is_on_device(array) else array


def to_dense(array: Any) -> Any:
    """Return a sparse block as a dense one, and anything else unchanged."""
    return array.toarray() if is_sparse(array) else array


def move_to_same_device(array: Any, other: Any) -> Any:
    """Return `array` on the device if `other` is there, and on the host if not."""
    return get_namespace(other).asarray(array) if is_on_device(other) else to_host(array)


def use_array_device(array: Any) -> AbstractContextManager[object]:
    """Return a context in which CuPy uses the GPU of `array`."""
    return array.device if is_on_device(array) else nullcontext()


def count_keys(keys: Any, length: int) -> np.ndarray:
    """Return, on the host, the count of each key. All `keys` are in [0, `length`).

    A GPU sorts. CuPy's `bincount` keeps a table for each of hundreds of blocks, which takes
    gigabytes for a million bins, and before 14.2 overflows its 32-bit index into them.
    """
    if not is_on_device(keys):
        return np.bincount(keys, minlength=length)
    xp, dtype = get_namespace(keys), np.min_scalar_type(length)  # a radix sort's cost is per byte
    offsets = xp.searchsorted(xp.sort(keys.astype(dtype)), xp.arange(length + 1, dtype=dtype))
    return np.diff(offsets.get())


class ArrayRecord:
    """A record whose `sizeof` includes its arrays, so that Dask transfers the smaller operand."""

    def __sizeof__(self) -> int:
        return sum(
            getattr(field, "nbytes", None) or sys.getsizeof(field) for field in vars(self).values()
        )
