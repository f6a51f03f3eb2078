"""Few rows of very many features stay within the memory limit and the tiles' allowance."""

import numpy as np
import pytest

import gpu_clustval as cv
from tests.execution.test_streaming import measure_peak_bytes
from tests.support import make_blobs


@pytest.mark.parametrize(
    ("dtype", "metric"),
    [(np.float32, "euclidean"), (np.float64, "euclidean"), (np.float32, "cosine")],
)
def test_peak_memory_with_twenty_thousand_features(dtype, metric):
    X, labels = make_blobs(1500, 20_000, 5, dtype=dtype)
    assert (
        measure_peak_bytes(lambda: cv.evaluate(X, labels, metric=metric, memory_limit="50MB"))
        < 80e6
    )
