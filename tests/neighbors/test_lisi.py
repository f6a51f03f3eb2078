"""`lisi`, against its definition and against scib-metrics."""

import sys
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy

import gpu_clustval as cv
from tests.neighbors.checks import sort_neighbors
from tests.optional import ad
from tests.support import make_blobs

X, LABELS = make_blobs(300, 5, spread=1, dtype=np.float32)


def compute_reference(X, labels, n_neighbors, perplexity, metric="euclidean"):
    def compute_excess(log_beta, distances):
        return entropy(softmax(-np.exp(log_beta) * distances)) - np.log(perplexity)

    samples = []
    neighbors = sort_neighbors(cdist(X, X, metric), n_neighbors, np.arange(len(X)))
    for indices, distances in zip(*neighbors, strict=True):
        beta = np.exp(brentq(compute_excess, -20, 20, (distances,), xtol=1e-14))
        samples.append(1 / (np.bincount(labels[indices], softmax(-beta * distances)) ** 2).sum())
    return np.array(samples)


@pytest.fixture
def scib_metrics(monkeypatch):
    # Importing these compiles Numba code for over a minute, and LISI does not use them.
    for name in {"pynndescent", "umap", "umap.umap_"} - set(sys.modules):
        monkeypatch.setitem(sys.modules, name, Mock())
    return pytest.importorskip("scib_metrics")


@pytest.mark.parametrize(
    ("n_neighbors", "perplexity", "metric"),
    [(20, None, "euclidean"), (9, 1.5, "cosine"), (9, 8.9, "cityblock")],
)
def test_samples_match_the_definition(n_neighbors, perplexity, metric, backend_name):
    rows, labels = X[:60], LABELS[:60]
    options = {"perplexity": perplexity, "metric": metric, "backend": backend_name}
    result = cv.lisi(rows, labels, n_neighbors, **options)
    expected = compute_reference(rows, labels, n_neighbors, perplexity or n_neighbors // 3, metric)
    np.testing.assert_allclose(result.samples, expected, 1e-10)
    assert result.score == pytest.approx(np.median(expected), rel=1e-10)


def test_samples_match_scib_metrics_given_the_same_neighbors(scib_metrics):
    neighbors = cv.nearest_neighbors(X, 90)
    graph = scib_metrics.nearest_neighbors.NeighborsResults(neighbors.indices, neighbors.distances)
    # scib-metrics works in float32, and matches the entropy to 1e-5.
    expected = scib_metrics.lisi_knn(graph, LABELS)
    np.testing.assert_allclose(cv.lisi(X, LABELS).samples, expected, 1e-4)


def test_scaled_scores_match_scib_metrics_with_self_edges(scib_metrics):
    indices, distances = sort_neighbors(cdist(X, X), 90)
    graph = scib_metrics.nearest_neighbors.NeighborsResults(indices, distances)
    result = cv.lisi(X, LABELS, 89, perplexity=30)
    k = len(result.clusters)
    expected = scib_metrics.ilisi_knn(graph, LABELS), scib_metrics.clisi_knn(graph, LABELS)
    assert ((result.score - 1) / (k - 1), (k - result.score) / (k - 1)) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("scale", [2.0**-300, 2.0**300])
def test_samples_do_not_depend_on_the_scale(scale):
    scaled = cv.lisi(X.astype(float) * scale, LABELS)
    np.testing.assert_allclose(scaled.samples, cv.lisi(X, LABELS).samples, 1e-10)


def test_nearly_equidistant_neighbors_do_not_underflow():
    rows, labels = np.hstack([X[:60], 30 * np.eye(60)]), LABELS[:60]
    expected = compute_reference(rows, labels, 30, 10)
    np.testing.assert_allclose(cv.lisi(rows, labels, 30).samples, expected, 1e-10)


def test_neighbors_tied_for_nearest_share_the_weight(backend_name):
    rows, labels = [0.0] * 5 + [1, 2, 3, 4, 5, 6], [0, 0, 0, 0, 1] + [2] * 6
    samples = cv.lisi(rows, labels, 9, backend=backend_name).samples
    assert samples[:5] == pytest.approx([1 / (0.75**2 + 0.25**2)] * 4 + [1])


def test_noise_rows_are_neither_scored_nor_neighbors(backend_name):
    labels = np.where(np.arange(100) % 5, LABELS[:100], -1)
    result = cv.lisi(X[:100], labels, 12, backend=backend_name)
    expected = cv.lisi(X[:100][labels >= 0], labels[labels >= 0], 12)
    np.testing.assert_allclose(result.samples[labels >= 0], expected.samples, 1e-10)
    assert np.isnan(result.samples[labels < 0]).all()
    assert (result.score, result.n_noise) == (pytest.approx(expected.score), 20)
    assert not np.isnan(cv.lisi(X[:100], labels, 12, noise=None).samples).any()


def test_one_label_scores_one():
    assert cv.lisi(X, ["a"] * len(X)).samples.tolist() == [1] * len(X)


@pytest.mark.parametrize("source", ["anndata", "dask", "small memory"])
def test_containers(source):
    if source == "anndata":
        obs = pd.DataFrame({"donor": pd.Categorical(LABELS)}, index=map(str, range(len(X))))
        result = cv.lisi(ad.AnnData(obs=obs, obsm={"X_scVI": X}), "donor", use_rep="X_scVI")
    elif source == "dask":
        da = pytest.importorskip("dask.array")
        result = cv.lisi(da.from_array(X, (70, 5)), da.from_array(LABELS, 70))
    else:
        result = cv.lisi(X, LABELS, memory_limit="1MB")
    np.testing.assert_allclose(np.asarray(result.samples), cv.lisi(X, LABELS).samples, 1e-10)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (LABELS, {"n_neighbors": 300}, "less than the number of rows to search, 300"),
        (np.where(LABELS, -1, 0), {}, "less than the number of rows to search, 75"),
        (LABELS, {"n_neighbors": 2}, "n_neighbors=2"),
        (LABELS, {"perplexity": 90}, "perplexity=90"),
        (LABELS, {"sample_weight": np.ones(300)}, "sample_weight"),
        (LABELS[:-1], {}, "299"),
    ],
)
def test_invalid_input_is_rejected(labels, options, message):
    with pytest.raises(ValueError, match=message):
        cv.lisi(X, labels, **options)
