"""The keywords that give other libraries' forms of DBCV and Dunn."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist

import gpu_clustval as cv
from tests import reference
from tests.support import make_blobs, make_irregular_clusters


@pytest.mark.parametrize("d", [1, 2, 5, 301])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_unsquared_dbcv(d, metric, backend_name):
    X, labels = make_irregular_clusters(90, d)
    actual = cv.dbcv_score(X, labels, metric=metric, squared=False, backend=backend_name)
    assert actual == pytest.approx(reference.compute_dbcv(X, labels, metric), abs=1e-9)


@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine"])
def test_squared_keyword_does_not_affect_squared_metrics(metric):
    X, labels = make_irregular_clusters(90)
    actual, expected = (cv.dbcv(X, labels, metric=metric, squared=flag) for flag in (False, True))
    np.testing.assert_array_equal(actual.separation, expected.separation)
    assert actual.score == expected.score


@pytest.mark.parametrize("scale", [1, 1e-200])
def test_unsquared_dbcv_fields_are_in_input_units(scale):
    X = np.array([0, 1, 2, 10, 11, 12]) * scale
    actual = cv.dbcv(X, [0, 0, 0, 1, 1, 1], squared=False)
    # An end row's core distance is the harmonic mean of 1 and 2, and only the middles are internal.
    np.testing.assert_allclose(actual.sparseness / scale, [4 / 3, 4 / 3])
    np.testing.assert_allclose(actual.separation / scale, [10, 10])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("d", [2, 3, 8])
def test_matches_hdbscan(metric, d):
    validity = pytest.importorskip("hdbscan.validity")
    X, labels = make_blobs(200, d, 4)
    labels[::17] = -1
    actual = cv.dbcv(X, labels, metric=metric, squared=False, row_order="hdbscan")
    score, cluster_scores = validity.validity_index(
        X, labels, metric.replace("manhattan", "cityblock"), per_cluster_scores=True
    )
    assert actual.score == pytest.approx(score, abs=1e-7)
    np.testing.assert_allclose(actual.cluster_scores, cluster_scores, atol=1e-7)


def test_hdbscan_tie_breaking_on_each_backend(backend_name):
    """The value is that of hdbscan 0.8.44's `validity_index`."""
    X, labels = make_blobs(200, 2, 4)
    labels[::17] = -1
    actual = cv.dbcv_score(X, labels, squared=False, row_order="hdbscan", backend=backend_name)
    assert actual == pytest.approx(-0.23120302597321157, abs=1e-7)


@pytest.mark.parametrize("p", [1, 2, 3])
def test_dunn_by_centroids(p, backend_name):
    X, labels = make_irregular_clusters()
    clusters = [X[labels == label] for label in np.unique(labels[labels >= 0])]
    separation = pdist([rows.mean(axis=0) for rows in clusters], "minkowski", p=p).min()
    radius = max(np.linalg.norm(rows - rows.mean(axis=0), p, axis=1).max() for rows in clusters)
    actual = cv.dunn_score(X, labels, method="centroids", p=p, backend=backend_name)
    assert actual == pytest.approx(separation / radius, rel=1e-10)


def test_dunn_by_centroids_edge_cases():
    assert cv.dunn_score([-1, 1, -2, 2], [0, 0, 1, 1], method="centroids") == 0
    assert cv.dunn_score([0, 0, 5, 5], [0, 0, 1, 1], method="centroids") == np.inf
    with pytest.raises(ValueError, match="did you mean 'centroids'"):
        cv.dunn_score([0, 0, 5, 5], [0, 0, 1, 1], method="centroid")


@pytest.mark.parametrize("p", [1, 2])
def test_against_torchmetrics(p):
    clustering = pytest.importorskip("torchmetrics.functional.clustering")
    torch = pytest.importorskip("torch")
    X, labels = make_blobs()
    expected = clustering.dunn_index(torch.tensor(X), torch.tensor(labels), p)
    assert cv.dunn_score(X, labels, method="centroids", p=p) == pytest.approx(float(expected))
