"""The CPU's own conversions, against NumPy's."""

import numpy as np
import pytest

from gpu_clustval._backends.cpu.layout import convert_dtype, to_c_order

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
FINITE = EVERY_HALF[np.isfinite(EVERY_HALF)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("last", [1, np.inf, -np.inf, np.nan])
def test_every_float16_is_widened_exactly(dtype, last):
    halves = np.tile(FINITE, (5, 1))
    halves[-1, -1] = last
    result = convert_dtype(halves, np.dtype(dtype))
    assert result.dtype == dtype and result.tobytes() == halves.astype(dtype).tobytes()


def test_float16_subnormals_are_kept_under_flush_to_zero():
    torch = pytest.importorskip("torch")
    expected = FINITE.astype(np.float32)
    torch.set_flush_denormal(True)
    try:
        result = convert_dtype(FINITE, np.dtype(np.float32))
    finally:
        torch.set_flush_denormal(False)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("shape", [(9000, 3), (5000, 70), (3, 9000)])
@pytest.mark.parametrize("index", [np.s_[:], np.s_[1:], np.s_[::-1, ::2]])
def test_to_c_order_keeps_values(shape, index):
    table = np.asfortranarray(np.random.default_rng(0).random(shape))[index]
    result = to_c_order(table)
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(result, table)
