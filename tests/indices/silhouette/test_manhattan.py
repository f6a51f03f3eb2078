"""The prefix-sum solver matches the definition under every chunking of the rows."""

import numpy as np
import pytest

import gpu_clustval as cv
from gpu_clustval._backends.cpu.backend import NumpyBackend
from tests import reference
from tests.solvers import compute_silhouette_by
from tests.support import assert_silhouette, get_tolerances, make_blobs


@pytest.mark.parametrize(
    ("d", "k", "dtype"),
    [(1, 2, np.float32), (2, 70, np.float64), (3, 260, np.float32), (34, 6, np.float64)],
)
@pytest.mark.parametrize("memory_limit", [None, "1MB"])
def test_chunked_clusters_and_rows_match_definition(d, k, dtype, memory_limit):
    X, labels = make_blobs(900, d, k, spread=2, dtype=dtype)
    X[labels % 3 == 0] += 1e6
    X[::7] = X[0]
    actual = compute_silhouette_by("prefix_sums", X, labels, "manhattan", memory_limit=memory_limit)
    assert_silhouette(actual, X, labels, "manhattan")


def test_integer_weights_equal_repeated_rows(backend_name):
    X, labels = make_blobs(200, 3, 5, spread=2, dtype=np.float32)
    weights = 1 + np.arange(200) % 3
    actual = compute_silhouette_by(
        "prefix_sums", X, labels, "manhattan", sample_weight=weights, backend=backend_name
    )
    repeated = reference.compute_silhouette(
        X.repeat(weights, 0), labels.repeat(weights), "manhattan"
    )[0]
    assert np.abs(actual.samples.repeat(weights) - repeated).max() <= get_tolerances(X)[0]


def test_low_memory_limit_keeps_cost_linear(monkeypatch):
    """Solving each pair of partitions separately would sort every row many times."""
    X, labels = make_blobs(12_000, 48, 4, spread=1, dtype=np.float32)
    expected = cv.silhouette_samples(X, labels, metric="manhattan")
    sorted_values, argsort = [], np.argsort

    def count_sorted_values(values, **options):
        sorted_values.append(values.size)
        return argsort(values, **options)

    monkeypatch.setattr(np, "argsort", count_sorted_values)
    monkeypatch.delattr(NumpyBackend, "compute_cross_sums")
    actual = cv.silhouette_samples(X, labels, metric="manhattan", memory_limit="2MB")
    assert np.abs(actual - expected).max() <= get_tolerances(X)[0]
    assert X.size <= sum(sorted_values) <= 2.1 * X.size
