"""`has_structure`, on rows whose groups are known."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize, scale

import gpu_clustval as cv
from tests.workflows.evaluate.cases import add_near_duplicates, fit_kmeans, make_gaussians


def assess_structure(X, labels):
    return cv.evaluate(X, labels, indices="inertia").has_structure


def load_standardized(load):
    X, classes = load(return_X_y=True)
    return scale(X), classes


TEXTBOOK_CASES = {
    "blobs": datasets.make_blobs(300, random_state=0),
    "iris": datasets.load_iris(return_X_y=True),
    "wine": load_standardized(datasets.load_wine),
    "cancer": load_standardized(datasets.load_breast_cancer),
}


@pytest.mark.parametrize("name", TEXTBOOK_CASES)
def test_overlapping_clusters_have_structure(name):
    X, classes = TEXTBOOK_CASES[name]
    report = cv.evaluate(X, classes)
    assert report.has_structure is True and not report.merge_candidates
    assert assess_structure(X, fit_kmeans(X, classes.max() + 1)) is True
    assert cv.select_k(X, range(2, 6), random_state=0).has_structure is True


@pytest.mark.parametrize("d", [1, 2, 10, 200])
@pytest.mark.parametrize("kind", ["uniform", "gaussian", "stretched"])
def test_one_cloud_has_no_structure(kind, d):
    rng = np.random.default_rng(d)
    X = rng.random((600, d)) if kind == "uniform" else rng.normal(size=(600, d))
    X *= np.geomspace(1, 0.05, d) if kind == "stretched" else 1
    report = cv.evaluate(X, fit_kmeans(X, 4))
    assert report.has_structure is False and report.to_dict()["has_structure"] is False
    assert str(report).split("\n")[1].strip().startswith("No structure")
    assert not report.merge_candidates and "label error" not in str(report)


@pytest.mark.parametrize("kind", ["circle", "sphere", "counts", "skewed"])
def test_cloud_that_is_not_log_concave_has_no_structure(kind):
    rng = np.random.default_rng(1)
    if kind == "counts":
        X = rng.poisson(3, (2000, 2)).astype(float)
    elif kind == "skewed":
        X = rng.lognormal(size=(1000, 60))
    else:
        X = normalize(rng.normal(size=(2000, 2 if kind == "circle" else 3)))
    assert assess_structure(X, fit_kmeans(X, 8)) is False


def test_real_data_has_structure_unless_its_labels_are_shuffled():
    debian = np.load("examples/debian_packages.npz")
    for X, labels in (datasets.load_digits(return_X_y=True), (debian["X"], debian["section"])):
        assert assess_structure(X, labels) is True
        shuffled = cv.evaluate(X, np.random.default_rng(0).permutation(labels), indices="inertia")
        assert shuffled.has_structure is False and "shuffled" in shuffled.verdict


@pytest.mark.parametrize(("d", "deviation"), [(16, 2.5), (64, 6)])
def test_hundreds_of_small_clusters_have_structure(d, deviation):
    X, labels = datasets.make_blobs(3000, d, centers=200, cluster_std=deviation, random_state=0)
    assert assess_structure(X, labels) is True


def test_hundreds_of_kmeans_cells_have_no_structure():
    X = np.random.default_rng(0).random((1500, 3))
    report = cv.evaluate(X, fit_kmeans(X, 150), indices="inertia")
    assert report.has_structure is False and "may still be groups" in report.verdict


def test_few_rows_in_many_features_are_not_overfitted():
    X = normalize(np.random.default_rng(0).normal(size=(100, 384)))
    assert assess_structure(X, fit_kmeans(X, 3)) is False


@pytest.mark.parametrize("seed", range(4))
def test_shallow_minimum_is_found_with_any_seed(seed):
    X = TEXTBOOK_CASES["cancer"][0]
    labels = KMeans(2, n_init=1, max_iter=30, random_state=0).fit_predict(X)
    assert cv.evaluate(X, labels, indices="inertia", random_state=seed).has_structure


@pytest.mark.parametrize("kind", ["many features", "correlated features"])
def test_shallow_minimum_is_found_along_either_discriminant(kind):
    if kind == "many features":  # Fisher's overfits
        X, labels = make_gaussians([[0], [4]], 200, d=120)
    else:  # the line between the centroids misses the narrow direction
        X, labels = make_gaussians([[0, 0], [0.5, 3.5]], 500, d=2)
        X *= [20, 1]
    assert assess_structure(X, labels) is True


def test_few_isolated_rows_have_structure():
    assert assess_structure([0, 1, 2, 30, 31, 32], [0, 0, 0, 1, 1, 1]) is True


@pytest.mark.parametrize(
    "data",
    [
        datasets.make_circles(600, noise=0.05, factor=0.5, random_state=0),
        datasets.make_moons(300, noise=0.09, random_state=0),
    ],
    ids=["rings", "moons"],
)
def test_curved_clusters_have_structure(data):
    assert assess_structure(*data) is True


def test_weak_evidence_is_reported_as_weak():
    X, labels = datasets.make_moons(100, noise=0.1, random_state=0)
    report = cv.evaluate(X, labels)
    selection = cv.select_k(X, [2], clusterer=lambda rows, k: labels, random_state=0)
    assert report.has_structure is None and selection.has_structure is None
    assert "evidence of structure is weak" in report.verdict
    assert "evidence of structure is weak" in str(selection)


def test_related_classes_that_overlap_are_inconclusive():
    X, labels = make_gaussians([[0], [0.7], [1.4]], 300)
    report = cv.evaluate(X, labels)
    assert report.has_structure is None and "overlap or intersect" in report.verdict


def make_rows_with_ignored_groups(kind):
    """Return rows that form groups, and k-means labels that cut across those."""
    rng = np.random.default_rng(0)
    if kind == "rings":
        X = datasets.make_circles(1000, noise=0.05, factor=0.4, random_state=0)[0]
        return X, fit_kmeans(X, 3)
    noise = rng.normal(0, 10, (2000, 4 if kind == "binary feature" else 1))
    signal = rng.integers(2, size=(2000, 1))
    if kind == "tight groups":
        signal = rng.normal(0, 3, (40, 64))[np.arange(2000) % 40] + rng.normal(size=(2000, 64))
    return np.hstack([noise, signal]), fit_kmeans(noise, 5)


@pytest.mark.parametrize("kind", ["binary feature", "two lines", "tight groups", "rings"])
def test_groups_that_the_labels_cut_across_are_not_structure(kind):
    X, labels = make_rows_with_ignored_groups(kind)
    assert assess_structure(X, labels) is False
    assert "No structure was found" in cv.compare(X, [labels], indices="inertia").notes[0]


def test_ignored_binary_feature_does_not_hide_the_clusters():
    rng = np.random.default_rng(0)
    labels = np.arange(1000) % 2
    X = np.column_stack([5 * labels + rng.normal(size=1000), 3 * rng.integers(2, size=1000)])
    assert assess_structure(X, labels) is True


@pytest.mark.parametrize("n_features", [1, 2, 50])
def test_duplicate_rows_are_not_evidence_of_structure(n_features):
    rng = np.random.default_rng(0)
    X, copy_counts = rng.normal(size=(300, n_features)), rng.zipf(2, 300).clip(max=40)
    assert assess_structure(X.repeat(copy_counts, 0), fit_kmeans(X, 4).repeat(copy_counts)) is False


@pytest.mark.parametrize(("n_features", "count"), [(3, 5), (50, 2), (50, 12)])
def test_near_duplicates_are_not_evidence_of_structure(n_features, count):
    X = np.random.default_rng(0).normal(size=(300, n_features))
    assert assess_structure(*add_near_duplicates(X, fit_kmeans(X, 3), count)) is False


def test_coincident_counts_are_evidence_of_structure():
    X, labels = make_gaussians([[0, 0], [4, 0]], 1000)
    assert assess_structure(X.round(), labels) is True
