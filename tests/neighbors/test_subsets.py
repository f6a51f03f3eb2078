"""The search of some rows among others, as the workflows call it."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpu_clustval import _engine as engine
from gpu_clustval._execution.arguments import check_inputs
from gpu_clustval._inputs.options import Options
from tests.neighbors.checks import sort_neighbors

X = np.random.default_rng(0).integers(12, size=(2500, 3)).astype(np.float32)
SAMPLE = np.arange(1, 2500, 7)


def find_neighbors(rows, labels, queries, targets, **options):
    inputs = check_inputs(rows, Options(**options), {"labels": labels})
    return engine.run_workflow(
        lambda data: engine.find_neighbors(data.with_labels(labels), 6, queries, targets), inputs, 0
    )


@pytest.mark.parametrize(
    ("queries", "targets"),
    [(SAMPLE[:9], None), (SAMPLE, None), (SAMPLE, SAMPLE), (SAMPLE[:9], np.arange(900, 1400, 2))],
    ids=["few queries", "many queries", "one sample", "other targets"],
)
@pytest.mark.parametrize("source", ["array", "small memory", "dask", "precomputed"])
def test_queries_among_targets(queries, targets, source):
    rows, options = X, {"memory_limit": "1MB"} if source == "small memory" else {}
    if source == "dask":
        rows = pytest.importorskip("dask.array").from_array(X, ((903, 597, 1000), 3))
    elif source == "precomputed":
        rows, options = cdist(X, X), {"metric": "precomputed"}
    indices, distances = find_neighbors(rows, np.arange(len(X)) % 2, queries, targets, **options)
    all_distances = cdist(X[queries], X)
    if targets is not None:
        all_distances[:, np.setdiff1d(np.arange(len(X)), targets)] = np.inf
    expected = sort_neighbors(all_distances, 6, queries)
    np.testing.assert_array_equal(indices, expected[0])
    np.testing.assert_allclose(distances, expected[1], 1e-10)


@pytest.mark.parametrize(("dtype", "value"), [(np.float32, 3e38), (np.float64, 1e300)])
def test_huge_noise_rows_do_not_change_other_rows_neighbors(dtype, value, backend_name):
    rows, labels = X[:200].astype(dtype), np.arange(200) % 2
    expected = sort_neighbors(cdist(rows[2:], rows[2:]), 6, np.arange(198))
    rows[:2], labels[:2] = [[value], [-value]], -1
    indices, distances = find_neighbors(rows, labels, None, None, backend=backend_name)
    np.testing.assert_array_equal(indices[2:], expected[0] + 2)
    np.testing.assert_allclose(distances[2:], expected[1], 1e-10)


def test_prefilter_in_principal_components_for_distinct_queries_and_targets():
    rows = np.random.default_rng(0).normal(size=(16_400, 32)) * np.where(np.arange(32) < 7, 1, 1e-4)
    rows = rows[np.arange(len(rows)) // 8] + 1e-7 * rows  # groups of near-duplicates
    queries, targets = np.arange(0, len(rows), 2), np.arange(1, len(rows), 2)
    indices, _ = find_neighbors(rows, queries.repeat(2) % 4, queries, targets)
    expected, _ = sort_neighbors(cdist(rows[queries[::20]], rows[targets]), 6)
    np.testing.assert_array_equal(indices[::20], targets[expected])
