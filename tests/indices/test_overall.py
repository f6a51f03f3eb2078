"""The overall score: its terms, sampling, many clusters, ties and duplicates."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from gpu_clustval import overall_score
from gpu_clustval._indices import overall
from tests.indices.overall_reference import compute_reference_overall
from tests.support import make_blobs, make_irregular_clusters


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(overall, "SAMPLE_SIZE", 400)
    monkeypatch.setattr(overall, "MAX_PATCHES", 12)


def test_sample_estimates_the_full_score(monkeypatch):
    X, labels = make_blobs(2000, 4, 5, spread=2)
    labels[X[:, 0] > np.quantile(X[:, 0], 0.9)] = -1
    expected = overall_score(X, labels)
    monkeypatch.setattr(overall, "SAMPLE_SIZE", 700)
    estimates = [overall_score(X, labels, random_state=seed) for seed in range(3)]
    assert len(set(estimates)) == 3 and estimates == pytest.approx([expected] * 3, abs=0.04)


@pytest.mark.parametrize("d", [3, 32])
def test_undersampled_clusters_are_measured_in_patches(d, small_samples):
    X, labels = make_blobs(20_000, d, 400, spread=300 / d)
    halved = 2 * labels + np.random.default_rng(0).integers(2, size=len(X))
    scores = [
        overall_score(X, candidate)
        for candidate in (labels, labels // 2, halved, labels % 3, labels[::-1])
    ]
    assert scores[0] > 0.6 and scores[0] > 1.2 * max(scores[1:]) and scores[-1] < 0.05


@pytest.mark.parametrize("k", [3, 40])
def test_sample_is_independent_of_backend_and_container(k, small_samples, backend_name, tmp_path):
    X, labels = make_blobs(900, 3, k, spread=4)
    X, labels[::13] = X.round(), -1  # integers, for ties and duplicates
    options = {"sample_weight": np.arange(900) % 4, "backend": backend_name}
    expected = pytest.approx(overall_score(X, labels, **options | {"backend": "numpy"}), abs=1e-9)
    np.save(tmp_path / "x.npy", X)
    assert overall_score(X, labels, **options) == expected
    assert overall_score(cdist(X, X), labels, metric="precomputed", **options) == expected
    if backend_name == "numpy":
        assert overall_score(tmp_path / "x.npy", labels, memory_limit="1MB", **options) == expected


def test_dask_input_draws_the_same_sample(small_samples):
    da = pytest.importorskip("dask.array")
    X, labels = make_blobs(900, 3, 40, spread=4)
    result = overall_score(da.from_array(X, (250, 3)), da.from_array(labels, 400))
    assert result == pytest.approx(overall_score(X, labels), abs=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "hamming", "canberra"])
def test_tied_neighbors_match_reference(metric):
    X = np.random.default_rng(0).integers(1, 5, (150, 4))
    labels = X[:, 0] // 2
    expected = compute_reference_overall(X, labels, metric)
    assert overall_score(X, labels, metric=metric) == pytest.approx(expected)


def test_one_cluster_per_rounded_value_scores_low():
    X, labels = make_blobs(1500, 2, 3, spread=12)
    values = np.unique(X.round(), axis=0, return_inverse=True)[1].ravel()
    assert overall_score(X.round(), labels) > overall_score(X.round(), values) + 0.4


def test_clusters_of_duplicate_rows():
    labels = np.arange(200) % 4
    X = np.array([0, 1, 5, 7])[labels]
    assert overall_score(X, labels) == pytest.approx((0.75 + 1 + 1) / 3)
    assert overall_score(X, labels // 2) < overall_score(X, labels)
    assert overall_score(np.zeros(200), labels) == pytest.approx(0)


def test_single_outlier_cluster_scores_low():
    X, labels = make_irregular_clusters()
    X[0] = 1e6
    assert overall_score(X, np.arange(len(X)) == 0) < 0.1 < overall_score(X, labels)


def test_distant_noise_with_fractional_weights(backend_name):
    X, labels = make_blobs(120, 3, 3, spread=6)
    labels[::10], X[::10] = -1, X[::10] * 1e30
    weights = 1 + np.arange(120) % 3
    expected = compute_reference_overall(X.repeat(weights, axis=0), labels.repeat(weights))
    result = overall_score(X, labels, sample_weight=weights / 7, backend=backend_name)
    assert result == pytest.approx(expected)


def test_map_equation_prefers_topics_to_their_unions():
    """Topics in a group share a few neighbors, so modularity would merge them."""
    rng, topics = np.random.default_rng(0), np.arange(1200) % 60
    groups = topics // 5
    X = rng.normal(0, 0.5, (12, 32))[groups] + rng.normal(0, 0.8, (60, 32))[topics]
    X += rng.normal(size=X.shape)
    assert overall_score(X, topics) > overall_score(X, groups)


def test_modularity_separates_adjacent_clusters_in_two_dimensions():
    labels = np.arange(600) % 3
    X = np.random.default_rng(0).normal(size=(600, 2)) + np.outer([0, 6, 20], [1, 0])[labels]
    assert overall_score(X, labels) > overall_score(X, labels // 2)
