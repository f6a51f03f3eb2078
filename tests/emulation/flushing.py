"""Flushing float32 subnormals to zero, as every kernel that CuPy compiles does (`-ftz=true`).

An x86 processor has the same mode: arithmetic, comparisons and conversions see zero, and copies
keep the bits. It applies to float64 too, which a GPU does not flush, so it is switched on only
for calls that involve float32.
"""

import ctypes
import functools
from contextlib import contextmanager

import numpy as np

_ENVIRONMENT_WORDS, _MXCSR = 8, 7  # the layout of `fenv_t` on x86-64
_FLUSH_RESULTS, _FLUSH_OPERANDS = 1 << 15, 1 << 6


@functools.cache
def _load_libm():
    return ctypes.CDLL("libm.so.6")


def _is_float32(value):
    """Return whether this is a float32 array or scalar, or that dtype."""
    dtype = value if isinstance(value, type | np.dtype) else getattr(value, "dtype", None)
    return dtype is not None and dtype == np.float32


@contextmanager
def flush_subnormals(*arguments):
    """Flush subnormals on this thread, if any of a call's arguments is float32."""
    if not any(map(_is_float32, arguments)):
        yield
        return
    before = (ctypes.c_uint32 * _ENVIRONMENT_WORDS)()
    _load_libm().fegetenv(before)
    during = type(before)(*before)
    during[_MXCSR] |= _FLUSH_RESULTS | _FLUSH_OPERANDS
    _load_libm().fesetenv(during)
    try:
        yield
    finally:
        _load_libm().fesetenv(before)
