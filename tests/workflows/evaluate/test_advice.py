"""Merges, splits and confusable pairs, and the labels that apply them."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score

import gpu_clustval as cv
from tests.support import make_blobs
from tests.workflows.evaluate.cases import (
    add_near_duplicates,
    fit_kmeans,
    list_pairs,
    make_gaussians,
    plant_cut_and_join,
)


def assert_planted_faults_found(report, n_pieces=3):
    assert set(np.ravel(list_pairs(report.merge_candidates))) == set(range(10, 10 + n_pieces))
    assert report.split_candidates["cluster"].tolist() == [1]
    assert report.has_structure is True
    assert len(np.unique(np.asarray(report.refine_labels()))) == 6


@pytest.mark.parametrize(("d", "n_pieces"), [(2, 5), (16, 4), (384, 2)])
def test_cut_and_join_are_found_and_undone(d, n_pieces):
    report = cv.evaluate(*plant_cut_and_join(d, n_pieces=n_pieces))
    assert_planted_faults_found(report, n_pieces)
    assert report.split_candidates["share"][0] == pytest.approx(0.5)
    assert "Consider merging" in report.verdict and "splitting cluster 1" in report.verdict
    assert adjusted_rand_score(make_blobs(1200, d, 6, seed=3)[1], report.refine_labels()) == 1
    assert not report.confusable_pairs


@pytest.mark.parametrize(
    "kind", ["cosine", "manhattan", "tiny", "offset", "wide sparse", "file", "weights", "dask"]
)
def test_every_kind_of_input_gets_advice(kind, tmp_path):
    (X, labels), options = plant_cut_and_join(), {}
    if kind in ("cosine", "manhattan"):
        options["metric"] = kind
    elif kind in ("tiny", "offset"):
        X = X * 1e-200 if kind == "tiny" else X + 1e12
    elif kind == "wide sparse":
        X = scipy.sparse.hstack([scipy.sparse.random(len(X), 3000, 0.002, random_state=0), X])
    elif kind == "file":
        np.save(tmp_path / "x.npy", X)
        X, options = tmp_path / "x.npy", {"memory_limit": "1MB"}
    elif kind == "weights":  # zero-weight rows fill the joined cluster's density minimum
        ends = X[labels == 1]
        bridge = ends + np.linspace(0, 1, len(ends))[:, None] * (ends[::-1] - ends)
        options["sample_weight"] = np.repeat([0.01, 0], [len(X), len(bridge)])
        options["indices"] = "silhouette"
        X, labels = np.vstack([X, bridge]), np.append(labels, [1] * len(bridge))
    else:
        X = pytest.importorskip("dask.array").from_array(X, chunks=(500, -1))
    report = cv.evaluate(X, labels, **options)
    assert_planted_faults_found(report)
    refined = np.asarray(report.refine_labels())[:1200]
    assert adjusted_rand_score(make_blobs(1200, 6, 6, seed=3)[1], refined) == 1


def test_metric_without_coordinates_gets_no_merges_or_splits():
    X, labels = plant_cut_and_join(n=240)
    report = cv.evaluate(cdist(X, X), labels, metric="precomputed")
    assert report.has_structure is None and "not assessed" in report.verdict
    assert "No merge" not in report.verdict and "were not assessed" in str(report)
    np.testing.assert_array_equal(report.refine_labels(), labels)


def test_duplicate_rows_do_not_hide_a_cut():
    X, labels = plant_cut_and_join(d=50, n=600, n_pieces=2)
    assert_planted_faults_found(cv.evaluate(X.repeat(4, axis=0), labels.repeat(4)), 2)


@pytest.mark.parametrize("n_features", [3, 50])
def test_near_duplicates_cause_no_split(n_features, backend_name):
    X, labels = add_near_duplicates(*make_blobs(150, n_features, 10), count=12)
    assert not cv.evaluate(X, labels, n_suspects=0, backend=backend_name).split_candidates


def test_near_duplicates_hide_no_cut_or_join():
    X, labels = add_near_duplicates(*plant_cut_and_join(d=50, n=600, n_pieces=2), count=4)
    assert_planted_faults_found(cv.evaluate(X, labels), 2)


def test_near_duplicates_do_not_lower_the_confusion():
    X, labels = make_gaussians([[0, 0], [3, 0], [0, 30]], 40, d=8)
    X[:80, 0] *= 7  # so that the pair is not isolated
    [expected] = cv.evaluate(X, labels).confusable_pairs["confusion"]
    [confusion] = cv.evaluate(*add_near_duplicates(X, labels, 5)).confusable_pairs["confusion"]
    assert confusion == pytest.approx(expected, abs=0.02)


def test_small_tight_clusters_are_not_near_duplicates():
    X, labels = add_near_duplicates(np.eye(4, 50), np.array([0, 0, 1, 2]), count=12)
    assert cv.evaluate(X, labels).split_candidates["cluster"].tolist() == [0]


@pytest.mark.parametrize(("distance", "is_merged"), [(0, True), (12, False)])
def test_few_rows_are_merged_only_if_they_lie_within_their_neighbor(distance, is_merged):
    X, labels = make_blobs(600, 200, 3)
    rows = np.flatnonzero(labels == 0)[:6]
    X[rows, 0] += distance
    labels[rows] = 9
    assert list_pairs(cv.evaluate(X, labels).merge_candidates) == ([(0, 9)] if is_merged else [])


def test_centroid_sampling_variance_does_not_hide_a_cut():
    X, labels = make_gaussians([[0], [9], [-9]], 200, d=300)
    labels[:10] = 9  # their mean is 5.6 from that of the other 190
    assert list_pairs(cv.evaluate(X, labels).merge_candidates) == [(0, 9)]


def test_tail_of_a_skewed_cluster_is_merged():
    X, labels = make_gaussians([[0], [100], [200]], 600, d=1)
    X[:600, 0] = np.random.default_rng(0).exponential(size=600)
    labels[:600] = np.where(X[:600, 0] > 3, 9, 0)
    assert list_pairs(cv.evaluate(X, labels).merge_candidates) == [(0, 9)]


def test_overlapping_clusters_are_confusable_and_not_merged():
    X, labels = make_gaussians([[0], [2.2], [5], [9.5], [20], [30], [40], [50]], 80)
    report = cv.evaluate(X, labels)
    assert list_pairs(report.confusable_pairs) == [(0, 1), (1, 2)] and not report.merge_candidates
    assert "most of all 0 and 1" in report.verdict
    for row in report.confusable_pairs:
        rows = np.isin(labels, [row["cluster"], row["other"]])
        nearest = cdist(X[rows], X[rows]).argsort(axis=1)[:, 1]
        assert row["confusion"] == pytest.approx(np.mean(labels[rows][nearest] != labels[rows]))


def test_topics_are_confusable_and_not_merged():
    debian = np.load("examples/debian_packages.npz")
    report = cv.evaluate(debian["X"], debian["section"], metric="cosine")
    assert report.confusable_pairs and "pairs overlap" in report.verdict
    assert not report.merge_candidates


def test_distant_outliers_do_not_make_the_other_clusters_one():
    X, labels = make_gaussians([[0], [2], [4], [50]], [200, 200, 200, 20])
    assert not cv.evaluate(X, labels).merge_candidates


def make_isolated_pair(kind):
    """Return two distinct clusters, and a third that is far from both."""
    X, labels = make_gaussians([[0], [0], [80]], 300, d=2 if kind in ("moons", "rings") else 40)
    if kind == "moons":
        X[:600], labels[:600] = make_moons(600, noise=0.07, random_state=0)
    elif kind == "rings":
        X[:600], labels[:600] = make_circles(600, noise=0.04, factor=0.4, random_state=0)
    elif kind == "shell":
        X[:300] *= 4
    elif kind == "adjacent":
        X[:300, 0] += 4.5
    elif kind == "parallel":  # the line between the centroids misses the narrow direction
        X[:, 1:] *= 0.1
        X[:300, :2] += [2, 0.8]
    return X, labels


@pytest.mark.parametrize("kind", ["moons", "rings", "shell", "adjacent", "parallel"])
def test_distinct_clusters_are_not_changed(kind):
    report = cv.evaluate(*make_isolated_pair(kind))
    assert report.has_structure and "No merge or split is called for" in report.verdict
    assert ("DBCV" in report.verdict) == (kind in ("moons", "rings", "shell"))
    assert "catch-all" not in report.verdict


def test_few_rows_in_many_features_are_separated_by_the_centroid_line():
    X, labels = make_gaussians([[0], [5], [80]], 120, d=100, seed=1)
    assert not cv.evaluate(X, labels).merge_candidates


def test_shallow_minimum_of_a_projected_ring_is_not_split():
    X, labels = make_circles(2000, noise=0.03, factor=0.4, random_state=0)
    assert not cv.evaluate(X, labels, n_suspects=0).split_candidates


def test_counts_are_not_split_between_integers():
    X, labels = make_blobs(1500, 2, 3, spread=30)
    assert "No merge or split is called for" in cv.evaluate(X.round(), labels).verdict


def test_subgroups_of_a_class_are_not_split():
    X, digits = load_digits(return_X_y=True)  # the digits 1 and 9 each have a density minimum
    assert not cv.evaluate(X, digits).split_candidates
    joined = np.where(digits == 7, 4, digits)
    assert adjusted_rand_score(digits, cv.evaluate(X, joined).refine_labels()) > 0.98


@pytest.mark.parametrize("kind", ["large", "shallow"])
def test_subgroups_that_are_nearer_than_other_clusters_are_not_split(kind):
    if kind == "large":  # its size gives it a high Ward cost
        X, groups = make_gaussians([[0], [7], [20], [30], [40]], [150, 150, 15, 15, 15], d=3)
        X[:, 1:] *= 6
    else:  # the valley is significant, but not empty
        X, groups = make_gaussians([[0], [5.5], [40], [80]], 500)
        X[:, 1] *= 2.5
    assert not cv.evaluate(X, np.maximum(groups - 1, 0)).split_candidates


def make_joined_clusters(kind):
    """Return a join in cluster 0 that only one of the split criteria detects."""
    if kind == "small and near":
        X, truth = make_gaussians([[0], [9], [40], [80]], 25, d=64)
        return X, np.maximum(truth - 1, 0)
    if kind == "many groups":
        corners = [[0, 0], [0, 9], [9, 0], [9, 9]]
        X, truth = make_gaussians([*corners, [80, 80]], 100)
        return X, truth // 4
    X, truth = make_gaussians([[0], [10], [20], [27], [34], [41]], 30, d=12)
    X[:, 1] *= 5
    return X, np.maximum(truth - 1, 0)


@pytest.mark.parametrize("kind", ["small and near", "many groups", "elongated"])
def test_joined_clusters_are_split(kind):
    assert cv.evaluate(*make_joined_clusters(kind)).split_candidates["cluster"].tolist() == [0]


def test_every_cluster_is_tested_and_the_largest_split_is_named_first():
    centers = np.random.default_rng(0).normal(0, 20, (150, 300))
    sizes = np.repeat([*[12] * 73, 20, 30], 2)
    X, truth = make_gaussians(centers, sizes, d=300)
    report = cv.evaluate(X.astype(np.float32), truth // 2, metric="cosine")
    assert len(report.split_candidates) == 75
    assert "splitting clusters 74, 73, 0 and 72 more" in report.verdict
    assert adjusted_rand_score(truth, report.refine_labels()) == 1


@pytest.mark.parametrize(
    ("names", "dtype", "new_label"),
    [
        ([3, 127, 5, -1], np.int8, 128),
        ([0, 2, 1, -1], float, 3.0),
        (["a", "a_2", "b", "-1"], str, "a_2_2"),
        ([("a", 1), ("b", 1), ("c", 1), -1], object, "('a', 1)_2"),
    ],
)
def test_refined_labels_keep_their_names_and_noise(names, dtype, new_label):
    X, truth = make_gaussians([[0], [20], [60], [90], [40]], [80, 40, 60, 60, 5])
    table = np.fromiter(names, object).astype(dtype)
    labels = table[np.maximum(truth - 1, 0)]
    refined = cv.evaluate(X, labels, noise=[names[-1]]).refine_labels()
    assert refined.tolist() == [
        new_label if group == 1 else label
        for group, label in zip(truth, labels.tolist(), strict=True)
    ]


def test_merged_clusters_take_the_label_of_the_largest():
    X, labels = make_gaussians([[0], [40]], 200)
    pieces = np.where(X[:, 0] < -0.5, -7, labels)
    np.testing.assert_array_equal(cv.evaluate(X, pieces).refine_labels(), labels)


def test_refine_labels_needs_the_silhouette():
    with pytest.raises(ValueError, match="add 'silhouette'"):
        cv.evaluate(*make_blobs(40, 2, 2), indices="inertia").refine_labels()


def make_ragged_clusters():
    """Return clusters of 5 to 300 rows, with a cut, a join, noise and a feature on a grid."""
    X, labels = plant_cut_and_join(d=12, n=900)
    X[:, 0] = X[:, 0].round()
    labels[np.flatnonzero(labels == 3)[:5]], labels[np.flatnonzero(labels == 4)[:20]] = 20, -1
    return X.astype(np.float32), labels


def assert_same_advice(result, expected):
    assert result.verdict == expected.verdict
    np.testing.assert_array_equal(result.refine_labels(), expected.refine_labels())
    for name, table in vars(expected).items():
        if isinstance(table, cv.Table):
            actual = getattr(result, name).to_pandas()
            pd.testing.assert_frame_equal(actual, table.to_pandas(), atol=1e-4)


ADVICE_CASES = {
    "ragged": make_ragged_clusters,
    "moons": lambda: make_moons(300, noise=0.07, random_state=0),
    "one cloud": lambda: (X := np.random.default_rng(0).random((200, 12)), fit_kmeans(X, 3)),
    "hashed": lambda: make_blobs(60, 1100, 3, spread=1),
}


@pytest.mark.parametrize("name", ADVICE_CASES)
def test_both_backends_give_the_same_advice(backend_name, name):
    X, labels = ADVICE_CASES[name]()
    assert_same_advice(*(cv.evaluate(X, labels, backend=each) for each in (backend_name, "numpy")))


def test_advice_does_not_depend_on_the_batch_size():
    X, labels = make_ragged_clusters()
    single, batched = (cv.evaluate(X, labels, memory_limit=limit) for limit in ("1MB", None))
    assert (3, 20) in list_pairs(batched.merge_candidates)
    assert_same_advice(single, batched)


def test_memory_limit_does_not_shrink_the_samples():
    X, labels = make_blobs(9000, 256, 12, spread=0.5, dtype=np.float32)
    labels[(labels == 2) & (X[:, 0] > 0)] = 20
    for label in (3, 5, 6, 7, 8):  # a chain of overlapping clusters
        X[labels == label] += X[labels == 4].mean(axis=0) - X[labels == label].mean(axis=0)
        X[labels == label, label] += label - 2
    X[labels == 0] += 0.5
    labels[labels == 0] = 1
    limited, unlimited = (
        cv.evaluate(X, labels, metric="cosine", memory_limit=limit) for limit in ("8MB", None)
    )
    assert unlimited.split_candidates and unlimited.confusable_pairs
    assert_same_advice(limited, unlimited)
