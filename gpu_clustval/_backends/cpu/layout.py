"""Two conversions that NumPy's own loops are slow at.

On Davies-Bouldin of 384 features, widening float16 by bit shifts gains 1.7x. Transposing in strips
gains 2.4x where the row count is a power of two, and loses a quarter at 100,000 rows.
"""

import numpy as np

from gpu_clustval._backends.segments import split_evenly

# More columns than this at once evict each other from the cache, at some row counts.
_STRIP_COLUMNS = 32
_MAX_DIRECT_VALUES = 1 << 13
_CHUNK_VALUES = 1 << 17
_SIGN_AND_MAGNITUDE = np.uint32(0x8FFFE000).view(np.int32)
_EXPONENT_BIAS_FACTOR = np.float32(2.0**112)
_MAX_FLOAT16 = 65504
_MIN_SUBNORMAL = np.uint32(1).view(np.float32)


def to_c_order(array: np.ndarray) -> np.ndarray:
    """Return an array in C order."""
    if array.flags.c_contiguous:
        return array
    result = np.empty(array.shape, array.dtype)
    copy_rows(result, array)
    return result


def copy_rows(out: np.ndarray, array: np.ndarray) -> None:
    """Copy `array` to `out`. From Fortran to C order, it is transposed in strips."""
    is_column_major = array.ndim == 2 and abs(array.strides[0]) < abs(array.strides[1])
    if not (is_column_major and out.flags.c_contiguous) or array.size <= _MAX_DIRECT_VALUES:
        out[...] = array
        return
    for rows in split_evenly(0, len(array), _CHUNK_VALUES // _STRIP_COLUMNS):
        for columns in split_evenly(0, array.shape[1], _STRIP_COLUMNS):
            out[rows, columns] = array[rows, columns]


def convert_dtype(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a C-ordered array as float32 or float64. float16 is widened by bit shifts."""
    # Some libraries make the processor flush subnormals to zero, which would lose small values.
    if array.dtype != np.float16 or array.size <= _MAX_DIRECT_VALUES or not _MIN_SUBNORMAL * 2 > 0:
        return array.astype(dtype, copy=False)
    halves, wide = array.ravel(), np.empty(array.size, dtype)
    scratch = np.empty(min(array.size, _CHUNK_VALUES), np.int32)
    for chunk in split_evenly(0, array.size, _CHUNK_VALUES):
        bits = scratch[: chunk.stop - chunk.start]
        bits[:] = halves[chunk].view(np.int16)
        bits <<= 13
        bits &= _SIGN_AND_MAGNITUDE
        values = np.multiply(bits.view(np.float32), _EXPONENT_BIAS_FACTOR, out=wide[chunk])
        if max(values.max(), -values.min()) > _MAX_FLOAT16:  # NaN and inf came out finite
            values[:] = halves[chunk]
    return wide.reshape(array.shape)
