"""The generalized Davies-Bouldin index, and the units of its fields."""

import numpy as np
import pytest

import gpu_clustval as cv
from tests import reference
from tests.support import make_irregular_clusters


@pytest.mark.parametrize(
    ("q", "p", "average"),
    [(2, 2, "uniform"), (1, 1, "size"), (0.5, 3, "size"), (400, 2, "uniform")],
)
def test_generalized_davies_bouldin_matches_definition(q, p, average, backend_name):
    X, labels = make_irregular_clusters()
    actual = cv.davies_bouldin(
        X * 1e3, labels, q=q, p=p, average=average, similarity=True, backend=backend_name
    )
    expected = reference.compute_davies_bouldin(
        X / 10, labels, "minkowski", p, q, average == "size"
    )
    assert actual.score == pytest.approx(expected, rel=1e-10)
    np.testing.assert_allclose(actual.similarity, actual.similarity.T)
    assert np.array_equal(actual.similarity.max(axis=1), actual.worst_ratio)
    assert np.array_equal(actual.clusters[actual.similarity.argmax(axis=1)], actual.worst_neighbor)


@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_fields_are_in_input_units(scale):
    X = (np.array([[0, 1], [0, 3], [8, 0], [16, 0]]) * scale).astype(np.float32)
    actual = cv.davies_bouldin(X, [0, 0, 1, 1])
    np.testing.assert_allclose(actual.scatter / scale, [1, 4], rtol=1e-6)
    np.testing.assert_allclose(actual.centroids / scale, [[0, 2], [12, 0]], rtol=1e-6)
    np.testing.assert_allclose(
        cv.inertia(X, [0, 0, 1, 1]).cluster_scores / scale**2, [2, 32], rtol=1e-6
    )
