"""Reductions down the columns of a tall matrix."""

import numpy as np
import pytest

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.columns import argmin_columns, reduce_columns

VALUES = np.random.default_rng(0).integers(50, size=(700, 3))


@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("reduction", ["sum", "min", "max"])
def test_reduce_columns(backend, reduction, dtype):
    values = VALUES.astype(dtype)
    result = to_host(reduce_columns(backend, backend.asarray(values), reduction))
    assert result.dtype == np.float64
    np.testing.assert_array_equal(result, getattr(values, reduction)(axis=0))


def test_argmin_columns_returns_first_minimum(backend):
    values = VALUES * [1, 1, 0] + [0, 0, np.inf]
    result = argmin_columns(backend, backend.asarray(values))
    np.testing.assert_array_equal(to_host(result), values.argmin(axis=0))
