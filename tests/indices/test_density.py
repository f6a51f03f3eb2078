"""Dunn and DBCV: pruning, ties and memory limits."""

import numpy as np
import pytest
from sklearn.datasets import make_circles

import gpu_clustval as cv
from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._indices.density import extremes
from tests import reference
from tests.support import make_blobs, make_irregular_clusters


def test_dunn_prunes_distant_clusters(monkeypatch):
    pairs, reduce_to_clusters = [], NumpyBackend.reduce_to_clusters

    def count_pairs(self, queries, targets, work, *rest):
        pairs.append(np.diff(work.offsets) @ targets.sizes)
        return reduce_to_clusters(self, queries, targets, work, *rest)

    monkeypatch.setattr(NumpyBackend, "reduce_to_clusters", count_pairs)
    X, labels = make_blobs(1500, 3, 15, spread=30)
    assert cv.dunn_score(X, labels) == pytest.approx(reference.compute_dunn(X, labels), rel=1e-10)
    assert sum(pairs) < 0.05 * 1500**2


def test_dbcv_prefers_rings_and_silhouette_prefers_halves():
    X, rings = make_circles(400, noise=0.03, factor=0.4, random_state=0)
    halves = (X[:, 0] > 0).astype(int)
    assert cv.dbcv_score(X, rings) > 0.5 > 0 > cv.dbcv_score(X, halves)
    assert cv.silhouette_score(X, rings) < cv.silhouette_score(X, halves)


def test_dbcv_with_given_row_order(backend_name):
    X, labels = make_irregular_clusters(200, 2)
    expected = reference.compute_dbcv(X, labels, sort_rows=False)
    assert expected != pytest.approx(reference.compute_dbcv(X, labels))
    assert cv.dbcv_score(X, labels, row_order="given", backend=backend_name) == pytest.approx(
        expected, abs=1e-10
    )


def test_dbcv_with_wide_float32_rows_and_tiny_clusters(backend_name):
    for X, labels in (make_blobs(60, 768, 3, dtype=np.float32), make_blobs(90, 2, 40, spread=20)):
        assert cv.dbcv_score(X, labels, backend=backend_name) == pytest.approx(
            reference.compute_dbcv(X, labels), abs=1e-9
        )


def test_dbcv_with_tied_distances(backend_name):
    X, labels = make_blobs(150, 2, 3, spread=6)
    X = np.rint(2 * X)
    order = np.random.default_rng(0).permutation(150)
    assert cv.dbcv_score(X[order], labels[order], backend=backend_name) == pytest.approx(
        reference.compute_dbcv(X, labels), abs=1e-10
    )


def test_dbcv_when_distance_matrix_exceeds_memory(backend_name):
    X, labels = make_blobs(440, 3, 2)  # a cluster's matrix takes 387 kB, of which 250 kB fit
    score = cv.dbcv_score(X, labels, backend=backend_name, memory_limit="1MB")
    assert score == pytest.approx(reference.compute_dbcv(X, labels), abs=1e-10)


@pytest.mark.parametrize(("k", "spread"), [(4, 5), (4, 0), (60, 20), (60, 0)])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_pruned_extremes_match_definition(k, spread, metric, monkeypatch, backend_name):
    monkeypatch.setattr(extremes, "_MAX_SINGLE_TILE_PAIRS", 0)
    X, labels = make_blobs(180, 3, k, spread)
    options = {"metric": metric, "backend": backend_name}
    assert cv.dunn_score(X, labels, **options) == pytest.approx(
        reference.compute_dunn(X, labels, metric), rel=1e-10
    )
    if metric != "manhattan":
        expected = reference.compute_dbcv(X, labels, metric.replace("euclidean", "sqeuclidean"))
        assert cv.dbcv_score(X, labels, **options) == pytest.approx(expected, abs=1e-10)
