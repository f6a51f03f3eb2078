"""Contingency tables with many cells, which a GPU must count without `bincount`."""

import sys

import numpy as np
import pytest
from sklearn import metrics

import gpu_clustval as cv
from gpu_clustval._backends.arrays import count_keys


@pytest.mark.parametrize(("n_rows", "k"), [(70_000, 254), (70_000, 255), (3000, 2000)])
def test_large_table_is_counted_without_bincount(backend_name, monkeypatch, n_rows, k):
    rng = np.random.default_rng(0)
    true = rng.integers(k, size=n_rows)
    predicted = np.where(rng.random(n_rows) < 0.5, true, rng.integers(k, size=n_rows))
    if backend_name == "cupy":
        monkeypatch.delattr("cupy.bincount", raising=False)
    actual = cv.adjusted_rand_score(true, predicted, backend=backend_name)
    assert actual == pytest.approx(metrics.adjusted_rand_score(true, predicted), abs=1e-14)


@pytest.mark.parametrize("length", [1, 255, 256, 65_535, 65_536])
def test_count_keys_at_integer_dtype_boundaries(backend_name, length):
    keys = np.array([length - 1, 0, length // 2, length - 1])
    actual = count_keys(sys.modules[backend_name].asarray(keys), length)
    np.testing.assert_array_equal(actual, np.bincount(keys), strict=True)
