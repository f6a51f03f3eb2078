"""Merging equal rows into weights leaves every row's silhouette and neighbor unchanged."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn import metrics

import gpu_clustval as cv
from gpu_clustval._indices.silhouette import duplicates, exact
from tests import reference
from tests.solvers import EUCLIDEAN_SOLVERS, compute_silhouette_by
from tests.support import assert_silhouette, get_tolerances, make_blobs, make_irregular_clusters


@pytest.fixture
def distinct_counts(monkeypatch):
    """Record how many rows each call leaves to the solver, or None if it merges none."""
    counts = []

    def record_count(*arguments):
        result = duplicates.deduplicate_rows(*arguments)
        counts.append(result and int(result.sizes.sum()))
        return result

    monkeypatch.setattr(exact, "deduplicate_rows", record_count)
    return counts


@pytest.fixture
def free_merging(monkeypatch):
    """Override the cost model, so that small inputs are deduplicated."""
    monkeypatch.setattr(duplicates, "_estimate_break_even_fraction", lambda *_: 0)


def make_duplicated_rows(n_features=5, dtype=np.float64):
    """Return groups of 1 to 40 equal rows, with noise, and equal rows in different clusters."""
    X, labels = make_irregular_clusters(160, n_features, dtype)
    X[30:34], labels[30:34] = X[30], [0, 3, 4, -1]
    X[2] = X[1]  # a cluster of one distinct row
    rng = np.random.default_rng(1)
    indices = rng.permutation(np.r_[0:160, rng.integers(3, 160, 80), [30] * 39, 31, 33])
    return X[indices], labels[indices]


def count_distinct_rows(X, labels):
    return len(np.unique(np.column_stack([X, labels])[labels >= 0], axis=0))


def compute_weighted_reference(X, labels, weights):
    """Return the scored rows' values and neighbors, by the rule in docs/accuracy.md."""
    X, labels, is_scored = reference.drop_noise(X, labels)
    clusters, codes = np.unique(labels, return_inverse=True)
    weights, rows = weights[is_scored].astype(reference.EXTENDED_DTYPE), np.arange(len(X))
    membership = (codes[:, None] == np.arange(len(clusters))) * weights[:, None]
    sums, totals = reference.compute_distances(X, X) @ membership, membership.sum(axis=0)
    divisors = totals[codes] - np.minimum(weights, 1)
    intra = sums[rows, codes] / np.where(divisors > 0, divisors, 1)
    means = sums / totals
    means[rows, codes] = np.inf
    nearest = means.min(axis=1)
    values = np.where(divisors > 0, (nearest - intra) / np.maximum(intra, nearest), 0)
    return values, clusters[means.argmin(axis=1)]


@pytest.mark.usefixtures("free_merging")
@pytest.mark.parametrize("solver", EUCLIDEAN_SOLVERS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("n_features", "dtype"), [(3, np.float64), (40, np.float32)])
def test_values_and_neighbors_match_definition(
    solver, weighted, n_features, dtype, backend_name, distinct_counts
):
    X, labels = make_duplicated_rows(n_features, dtype)
    weights = np.ones(len(X))
    if weighted:
        weights = np.random.default_rng(2).choice([0, 1e-6, 0.25, 0.5, 1, 2.5, 40], len(X))
        weights[labels > 10] = 0.75
    options = {"sample_weight": weights if weighted else None, "backend": backend_name}
    result = compute_silhouette_by(solver, X, labels, **options)
    assert distinct_counts == [count_distinct_rows(X, labels)]
    values, neighbors = compute_weighted_reference(X, labels, weights)
    row_tolerance, mean_tolerance, _ = get_tolerances(X)
    assert np.abs(result.samples[labels >= 0] - values).max() <= row_tolerance
    assert abs(result.score - np.average(values, weights=weights[labels >= 0])) <= mean_tolerance
    np.testing.assert_array_equal(result.neighbor[labels >= 0], neighbors)
    assert np.all(result.samples[labels < 0] == 0)
    assert np.all(result.neighbor[labels < 0] == -1)


@pytest.mark.usefixtures("free_merging")
@pytest.mark.parametrize("metric", ["manhattan", "chebyshev"])
def test_other_metrics_match_definition(metric, distinct_counts):
    X, labels = make_duplicated_rows()
    assert_silhouette(compute_silhouette_by("brute_force", X, labels, metric), X, labels, metric)
    assert distinct_counts == [count_distinct_rows(X, labels)]


@pytest.mark.usefixtures("free_merging")
def test_metric_that_is_nonzero_for_equal_rows_is_not_deduplicated():
    X, labels = make_duplicated_rows(12)
    X, labels = X[labels >= 0] > 0, labels[labels >= 0]
    distances = cdist(X, X, "russellrao")
    np.fill_diagonal(distances, 0)
    expected = cv.silhouette_samples(distances, labels, metric="precomputed")
    actual = cv.silhouette_samples(X, labels, metric="russellrao")
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.usefixtures("free_merging")
def test_hash_collisions_never_merge_different_rows(monkeypatch, distinct_counts):
    monkeypatch.setattr(
        "gpu_clustval._statistics.duplicates._hash_rows",
        lambda _, words, codes: np.zeros(len(words), np.int64),
    )
    X, labels = make_duplicated_rows()
    order = np.lexsort([X[:, 0], labels])
    X, labels = X[order], labels[order]
    X[labels == 11] = X[labels == 12][0]  # adjacent equal rows in different clusters
    assert_silhouette(cv.silhouette(X, labels), X, labels)
    assert distinct_counts[0] >= count_distinct_rows(X, labels)


@pytest.mark.usefixtures("free_merging")
def test_rows_that_differ_outside_prefilter_are_not_merged(distinct_counts):
    X, labels = make_blobs(300, 40, 3)
    X[:, 1:] = 0
    assert_silhouette(cv.silhouette(X, labels), X, labels)
    assert distinct_counts == [None]


@pytest.mark.usefixtures("free_merging")
@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize("solver", ["brute_force", "pruned"])
def test_several_partitions_match_definition(solver, from_file, tmp_path, distinct_counts):
    X, labels = make_blobs(300, 600, 6, spread=0.3, dtype=np.float32)
    X[:60], labels[:60] = X[60:120], labels[60:120]
    X[labels == 4, 0] = np.arange(np.sum(labels == 4)) / 100  # a partition without duplicates
    np.save(tmp_path / "X.npy", X)
    source = tmp_path / "X.npy" if from_file else X
    result = compute_silhouette_by(solver, source, labels, memory_limit="1MB")
    expected = metrics.silhouette_samples(X.astype(np.float64), labels)
    assert np.abs(result.samples - expected).max() <= get_tolerances(X)[0]
    assert distinct_counts == [count_distinct_rows(X, labels)]


@pytest.mark.parametrize("copy_count", [1000, 4000, 30_000])
def test_one_heavily_repeated_row_meets_float32_contract(copy_count, distinct_counts):
    X, labels = make_blobs(6000, 48, 2, spread=0.3, dtype=np.float32)
    counts = np.r_[copy_count, np.ones(5999, int)]
    result = cv.silhouette(X.repeat(counts, axis=0), labels.repeat(counts))
    assert distinct_counts == [6000]
    expected = cv.silhouette(X.astype(np.float64), labels, sample_weight=counts)
    assert np.abs(result.samples - expected.samples.repeat(counts)).max() <= get_tolerances(X)[0]
    assert abs(result.score - expected.score) <= get_tolerances(X)[1]


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("solver", ["brute_force", "pruned"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_few_close_rows_repeated_many_times(merged, solver, dtype, monkeypatch, distinct_counts):
    """Unmerged, as on Dask, most pairs are near pairs and their rounding errors are correlated."""
    monkeypatch.setattr(duplicates, "_estimate_break_even_fraction", lambda *_: int(not merged))
    X, labels = make_blobs(12, 384, 3, spread=2, dtype=dtype)
    X[6:] = X[:6] + dtype(1e-3)
    result = compute_silhouette_by(solver, X.repeat(300, axis=0), labels.repeat(300))
    assert distinct_counts == [12 if merged else None]
    expected = compute_weighted_reference(X, labels, np.full(12, 300))[0]
    assert np.abs(result.samples - expected.repeat(300)).max() <= get_tolerances(X)[0]
    assert abs(result.score - expected.mean()) <= get_tolerances(X)[1]


@pytest.mark.usefixtures("free_merging")
@pytest.mark.parametrize("solver", [None, *EUCLIDEAN_SOLVERS])
def test_one_distinct_row_in_each_cluster(solver, backend_name, distinct_counts):
    X, labels = np.array([[0.0, 1], [0, 1], [5, 2]]).repeat(4, axis=0), np.arange(3).repeat(4)
    assert_silhouette(compute_silhouette_by(solver, X, labels, backend=backend_name), X, labels)
    assert distinct_counts == [3]


def test_cost_model_merges_only_if_faster(distinct_counts):
    X, labels = make_blobs(8000, 32, 3, dtype=np.float32)
    cv.silhouette_score(X, labels)
    X[6000:], labels[6000:] = X[:2000], labels[:2000]
    first, second = (cv.silhouette_samples(X, labels) for _ in range(2))
    cv.silhouette_score(X[:100].repeat(2, axis=0), labels[:100].repeat(2))
    assert distinct_counts == [None, 6000, 6000, None]
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("memory_limit", ["6MB", "14MB"])
def test_merging_does_not_raise_peak_memory(memory_limit, monkeypatch, distinct_counts):
    X, labels = make_blobs(12_000, 128, 8, dtype=np.float32)
    X[9000:], labels[9000:] = X[:3000], labels[:3000]

    def measure_peak_bytes():
        tracemalloc.start()
        try:
            cv.silhouette_score(X, labels, memory_limit=memory_limit)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    merged_peak_bytes = measure_peak_bytes()
    monkeypatch.setattr(duplicates, "MAX_PREFILTER_OVERHEAD", 0)
    assert merged_peak_bytes <= measure_peak_bytes()
    assert distinct_counts == [9000, None]


@pytest.mark.usefixtures("free_merging")
@pytest.mark.parametrize("copy_count", [1, 2])
def test_rows_stay_on_device(device, monkeypatch, copy_count):
    import cupy

    def measure_traffic(*arguments):
        arguments[1].load_if_single()
        device.reset_counters()
        result = duplicates.deduplicate_rows(*arguments)
        transferred_bytes = device.uploaded_bytes + device.downloaded_bytes
        traffic.append((transferred_bytes, device.synchronizations, device.array_calls))
        return result

    traffic = []
    monkeypatch.setattr(exact, "deduplicate_rows", measure_traffic)
    for row_count in (256, 512):
        X, labels = make_blobs(row_count // copy_count, 20, 3, dtype=np.float32)
        X, labels = (cupy.asarray(array.repeat(copy_count, axis=0)) for array in (X, labels))
        cv.silhouette_score(X, labels, sample_weight=cupy.ones(row_count))
    assert traffic[0] == traffic[1]
    assert traffic[0][1] <= (1 if copy_count == 1 else 5)
