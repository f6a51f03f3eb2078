"""The edge cases under each of the three conventions."""

import sys

import numpy as np
import pytest
from sklearn import metrics

import gpu_clustval as cv
from tests import reference
from tests.support import make_blobs

MAIN_INDICES = [cv.silhouette_score, cv.davies_bouldin_score, cv.calinski_harabasz_score]
for_each_main_index = pytest.mark.parametrize("index", MAIN_INDICES)


@for_each_main_index
def test_noise_labels_are_excluded_by_convention(index, backend_name):
    X, labels = make_blobs(100, k=5)
    labels = labels - 2
    kept = index(X[labels >= 0], labels[labels >= 0])
    for options in ({}, {"convention": "dataframe"}, {"convention": "sklearn", "noise": [-1, -2]}):
        assert index(X, labels, backend=backend_name, **options) == pytest.approx(kept, rel=1e-12)
    expected = getattr(metrics, index.__name__)(X, labels)
    for options in ({"convention": "sklearn"}, {"noise": None}, {"noise": ()}):
        assert index(X, labels, backend=backend_name, **options) == pytest.approx(
            expected, rel=1e-9
        )
    assert index(X, labels, noise=2) == pytest.approx(index(X[labels < 2], labels[labels < 2] + 2))


def test_noise_rows_have_value_zero_and_noise_label():
    actual = cv.silhouette([0, 1, 5, 10, 11], ["a", "a", "noise", "b", "b"], noise="noise")
    assert actual.neighbor.tolist() == ["b", "b", "noise", "a", "a"]
    assert actual.samples[2] == 0
    assert actual.score == pytest.approx(actual.cluster_scores.mean())


@pytest.mark.parametrize(
    "index", [*MAIN_INDICES, cv.dunn_score, cv.dbcv_score, cv.simplified_silhouette_score]
)
def test_fewer_than_two_clusters(index, backend_name):
    X = make_blobs(20)[0]
    for convention in ("default", "sklearn"):
        with pytest.raises(
            ValueError, match=r"Number of labels is 1\. Valid values are 2 to n_samples - 1"
        ):
            index(X, np.zeros(20), convention=convention, backend=backend_name)
    for label in (0, -1):
        assert index(X, np.full(20, label), convention="dataframe", backend=backend_name) == 0


@for_each_main_index
def test_error_for_labels_minus_one_and_one_mentions_noise(index):
    with pytest.raises(ValueError, match=r"labeled -1 .*noise=None"):
        index(make_blobs(20)[0], [-1, 1] * 10)


@pytest.mark.parametrize(
    ("index", "computed"), list(zip(MAIN_INDICES, [0, 0, np.inf], strict=True))
)
def test_all_singletons(index, computed, backend_name):
    X = make_blobs(6)[0]
    for convention in ("default", "sklearn"):
        with pytest.raises(ValueError, match="Number of labels is 6"):
            index(X, range(6), convention=convention)
    assert index(X, range(6), convention="dataframe", backend=backend_name) == computed


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "canberra"])
def test_coincident_centroids(dtype, metric, backend_name):
    backend = "numpy" if metric == "canberra" else backend_name
    angles = np.linspace(0, 2 * np.pi, 50, endpoint=False)
    ring = np.column_stack([np.cos(angles), np.sin(angles)])
    X, labels = np.vstack([ring, 3 * ring, ring + 20]).astype(dtype), np.repeat([0, 1, 2], 50)
    default, sklearn, dataframe = (
        cv.davies_bouldin(X, labels, metric=metric, convention=convention, backend=backend)
        for convention in ("default", "sklearn", "dataframe")
    )
    assert default.score == np.inf
    assert default.worst_neighbor.tolist()[:2] == [1, 0]
    assert sklearn.worst_neighbor.tolist()[:2] == [2, 2]
    assert sklearn.worst_ratio[2] == default.worst_ratio[2] < np.inf
    assert dataframe.worst_ratio[0] == sys.float_info.max / 2
    assert dataframe.score == pytest.approx(sys.float_info.max / 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zero_within_cluster_variance(dtype, backend_name):
    X, labels = np.repeat([[0.1, 7.3], [0.7, 1.9]], 37, axis=0).astype(dtype), np.repeat([0, 1], 37)
    options = {"backend": backend_name}
    assert cv.calinski_harabasz_score(X, labels, **options) == np.inf
    assert cv.calinski_harabasz_score(X, labels, convention="dataframe", **options) == np.inf
    assert cv.calinski_harabasz_score(X, labels, convention="sklearn", **options) == 1
    assert cv.silhouette_score(X, labels, **options) == 1
    assert cv.davies_bouldin_score(X, labels, **options) == 0
    assert cv.dunn_score(X, labels, **options) == np.inf
    same = np.full_like(X, 0.1)
    assert (
        cv.silhouette_score(same, labels, **options) == cv.dunn_score(same, labels, **options) == 0
    )
    assert cv.davies_bouldin_score(same, labels, **options) == np.inf
    with pytest.raises(ValueError, match="All rows of X are equal"):
        cv.calinski_harabasz_score(same, labels, **options)


def test_one_dimensional_input():
    x, labels = [0, 1, 4, 9], [0, 0, 1, 1]
    reference_score, squared = (
        reference.compute_silhouette(x, labels, metric)[1]
        for metric in ("euclidean", "sqeuclidean")
    )
    assert cv.silhouette_score(x, labels) == pytest.approx(reference_score)
    assert cv.silhouette_score(x, labels, convention="sklearn") == pytest.approx(reference_score)
    assert cv.silhouette_score(x, labels, convention="dataframe") == pytest.approx(squared)
    assert cv.silhouette_score(x, labels, metric=lambda a, b: float(a - b) ** 2) == pytest.approx(
        squared
    )


def test_zero_vectors_under_cosine(backend_name):
    X, labels = make_blobs(60)
    X[[7, 8, 30]] = 0
    options = {"metric": "cosine", "backend": backend_name}
    with pytest.raises(ValueError, match=r"Row 7 of X is all zeros \(3 such rows\)"):
        cv.silhouette_score(X, labels, **options)
    actual = cv.silhouette_samples(X, labels, convention="sklearn", **options)
    np.testing.assert_allclose(
        actual, metrics.silhouette_samples(X, labels, metric="cosine"), atol=1e-12
    )
    labels[[7, 8, 30]] = -1
    kept = labels >= 0
    assert cv.silhouette_score(X, labels, **options) == pytest.approx(
        reference.compute_silhouette(X[kept], labels[kept], "cosine")[1]
    )


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_sampled_rows_are_scored_against_all_rows(metric, backend_name):
    X, labels = make_blobs(80, spread=1)
    labels[:9] = -1
    values = cv.silhouette_samples(X, labels, metric=metric)[9:]
    for seed in range(3):
        one = cv.silhouette_score(
            X, labels, metric=metric, sample_size=1, random_state=seed, backend=backend_name
        )
        assert np.abs(values - one).min() < 1e-12


def test_sample_size_is_unbiased_with_rare_clusters():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2, 3], [300, 300, 2, 2])
    X = (
        rng.normal(size=(604, 2)) * np.array([1, 1, 0.1, 0.1])[labels, None]
        + 15 * (labels % 2)[:, None]
    )
    exact = cv.silhouette_score(X, labels)
    scores = [
        cv.silhouette_score(X, labels, sample_size=60, random_state=seed) for seed in range(40)
    ]
    assert exact < 0
    assert abs(np.mean(scores) - exact) < 0.01 and np.ptp(scores) < 0.2
