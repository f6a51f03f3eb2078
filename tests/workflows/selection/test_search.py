"""The selection score, the default search over k, and the second level."""

import re

import numpy as np
import pytest
from sklearn import metrics
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, load_iris

import gpu_clustval as cv
from gpu_clustval._workflows.selection.criteria import choose_k
from tests.indices.overall_reference import compute_reference_overall
from tests.support import make_blobs


def sample_gaussians(centers, sizes, seed=0):
    labels = np.arange(len(centers)).repeat(sizes)
    noise = np.random.default_rng(seed).normal(size=(len(labels), np.shape(centers)[1]))
    return np.asarray(centers)[labels] + noise, labels


def test_page_shows_the_deciding_score_recomputed_from_the_input():
    X = load_digits().data[:250] + np.random.default_rng(0).normal(0, 0.01, (250, 64))
    fits = {k: KMeans(k, random_state=0).fit_predict(X) for k in (3, 6, 11, 20)}
    selection = cv.select_k(X, fits, clusterer=lambda _, k: fits[k])
    ratios = {k: metrics.calinski_harabasz_score(X, labels) for k, labels in fits.items()}
    silhouettes = [metrics.silhouette_score(X, labels) for labels in fits.values()]
    weight = 1.5 * np.quantile(silhouettes, 0.75) ** 2
    assert ratios[20] < ratios[11]  # so the trend's slope is 0
    expected = {
        k: compute_reference_overall(X, labels) * (ratios[k] / k ** (1 / 3)) ** weight
        for k, labels in fits.items()
    }
    np.testing.assert_allclose(selection.table["selection_score"], list(expected.values()))
    best, second = sorted(expected, key=expected.get, reverse=True)[:2]
    heading = (
        f"Best k: {best}, by selection_score ({expected[best]:.3f}; next is k = {second}, "
        f"with {expected[second]:.3f})"
    )
    assert str(selection).startswith(heading) and heading in selection.to_html()
    assert "<h3>Selection score</h3>" in selection.to_html()


def test_page_shows_the_elbow_and_the_mean_rank_that_decided():
    X, ks = load_iris().data, np.arange(2, 7)
    fits = {k: KMeans(k, random_state=0).fit_predict(X) for k in ks}
    options = {"clusterer": lambda _, k: fits[k]}
    inertias = np.array([cv.inertia(X, labels).score for labels in fits.values()])
    depths = np.linspace(1, 0, 5) - (inertias - inertias[-1]) / (inertias[0] - inertias[-1])
    elbow = cv.select_k(X, ks, method="elbow", **options)
    assert f"Best k: {ks[depths.argmax()]}, by elbow ({depths.max():.3f};" in str(elbow)
    functions = metrics.silhouette_score, metrics.calinski_harabasz_score
    scores = np.array([[function(X, fits[k]) for k in ks] for function in functions])
    ranks = (1 + (-scores).argsort().argsort()).mean(axis=0)
    vote = cv.select_k(X, ks, indices=["silhouette", "calinski_harabasz"], **options)
    np.testing.assert_allclose(vote.table["mean_rank"], ranks)
    assert re.search(rf"Best k: {vote.best_k}, by mean_rank \({ranks.min():.3f};", str(vote))


def test_default_search_finds_k_between_coarse_steps():
    X, labels = sample_gaussians(np.random.default_rng(1).normal(0, 5, (27, 12)), 30)
    selection = cv.select_k(X, random_state=0)
    assert selection.best_k == 27 and cv.adjusted_rand_score(labels, selection.labels) == 1
    assert {*range(2, 11), 20, 26, 28, 40, 80} <= set(selection.table["k"])
    assert len(selection.table) < 22 and selection.other_level_k is None


def test_default_search_stops_once_the_score_has_declined():
    selection = cv.select_k(make_blobs(1000, 8, 3, spread=10)[0], random_state=0)
    assert selection.best_k == 3 and selection.table["k"].tolist() == [*range(2, 11), 20]


def test_default_ks_suit_few_rows_and_other_methods():
    assert cv.select_k([0, 1, 2, 10, 11, 12], random_state=0).best_k == 2
    by_elbow = cv.select_k(make_blobs(400)[0], method="elbow", random_state=0)
    assert by_elbow.table["k"].tolist() == list(range(2, 11))


def test_hierarchy_reports_the_coarse_level():
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 3, (4, 24)).repeat(6, axis=0) + rng.normal(0, 1.5, (24, 24))
    selection = cv.select_k(sample_gaussians(centers, 25)[0], random_state=0)
    assert selection.best_k == pytest.approx(24, abs=1) and selection.other_level_k == 4
    assert "A coarser level is also supported: k = 4." in selection.notes
    assert selection.to_dict()["other_level_k"] == 4


def test_rare_distant_cluster_is_found():
    X, labels = sample_gaussians([[0, 0], [40, 0]], [1200, 8])
    assert cv.adjusted_rand_score(labels, cv.select_k(X, range(2, 7), random_state=0).labels) == 1


def test_one_outlier_does_not_hide_the_clusters():
    digits = load_digits(n_class=4)
    X = np.vstack([digits.data[:300], np.full(64, 150)])
    labels = cv.select_k(X, range(2, 8), random_state=0).labels
    assert cv.adjusted_rand_score(digits.target[:300], labels[:-1]) > 0.7


@pytest.mark.parametrize("n_features", [1, 2])
def test_two_overlapping_gaussians_are_not_cut(n_features):
    X, _ = sample_gaussians([[0] * n_features, [4, 0][:n_features]], 1000)
    assert cv.select_k(X, [*range(2, 9), 40, 80], n_init=1, random_state=0).best_k == 2


def test_near_pair_among_distant_clusters_is_not_merged():
    X, _ = sample_gaussians([[0, 0], [5, 0], [40, 0], [0, 50], [60, 60]], 150)
    assert cv.select_k(X, range(2, 11), random_state=0).best_k == 5


def test_clusters_with_fewer_rows_than_neighbors_are_found():
    X, _ = sample_gaussians(8 * np.eye(12), 4)
    assert cv.select_k(X, range(2, 16), random_state=0, n_init=10).best_k == 12


def test_calinski_harabasz_decides_where_the_overall_score_merges():
    X, _ = sample_gaussians([[0, 0], [6, 0], [30, 0], [0, 30], [30, 30], [60, 0]], 60)
    selection = cv.select_k(X, range(4, 8), random_state=0)
    assert (selection.to_pandas()["overall"].idxmax(), selection.best_k) == (5, 6)


def test_evenly_spaced_clusters_have_one_level():
    X, _ = sample_gaussians([[8 * step, 0] for step in range(6)], 40)
    selection = cv.select_k(X, range(2, 15), n_init=1, random_state=0)
    assert (selection.best_k, selection.other_level_k) == (6, None)


@pytest.mark.parametrize(("coarse_score", "expected"), [(0.6, 2), (0.4, None)])
def test_other_level_needs_half_the_overall_score(coarse_score, expected):
    scores = {"overall": [coarse_score, 0.5, 1], "silhouette": [0.9, 0.5, 0.7]}
    table = cv.Table({"k": [2, 4, 8], "selection_score": [1, 2, 9], **scores})
    assert choose_k("auto", [cv.INDICES["silhouette"]], table).other_level_k == expected


def test_fit_for_one_k_is_independent_of_the_other_ks():
    X = np.random.default_rng(0).normal(size=(300, 4))
    alone, together = (cv.select_k(X, ks, random_state=3).table for ks in ([6], [3, 6]))
    assert alone["inertia"][0] == pytest.approx(together["inertia"][1], rel=0.005)
