"""The functions of `bench.speed matrix`, each with its peer.

Where no library has the function, the peer is what a user would write with scikit-learn.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from genieclust.cluster_validity import generalised_dunn_index
from hdbscan.validity import validity_index
from scipy.optimize import linear_sum_assignment
from scipy.sparse import issparse
from sklearn import metrics
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import cluster
from sklearn.neighbors import NearestNeighbors

import gpu_clustval as cv

KS = range(2, 6)
N_FITTED, N_RESAMPLES, N_BATCHES = 12, 5, 3
FIT_ROWS = 2000


@dataclass(frozen=True)
class Function:
    """Both sides take `X` and the labels. If `needs_fit`, they return the call that is timed."""

    ours: Callable
    peer: Callable
    is_quadratic: bool = False  # the peer is, so it is not run at the large size
    accepts: str = "sparse dask weights"
    medium: int = 6000
    needs_fit: bool = False
    uses_labels: bool = True  # the call that is timed reads the labels
    peer_accepts_sparse: bool = False


def compute_default_scores(X: Any, labels: Any) -> None:
    for name in ("silhouette", "davies_bouldin", "calinski_harabasz"):
        getattr(metrics, f"{name}_score")(X, labels)


def make_kmeans(k: int = 8, n_init: int = 1) -> KMeans:
    return KMeans(k, n_init=n_init, random_state=0)


def sweep_k(X: Any, _: Any) -> None:
    for k in KS:
        compute_default_scores(X, make_kmeans(k).fit_predict(X))


def score_by_centroids(X: Any, labels: Any, simplified: bool) -> float:
    codes = pd.factorize(labels)[0]
    centroids = pd.DataFrame(X).groupby(codes).mean().to_numpy()
    if not simplified:
        return float(((X - centroids[codes]) ** 2).sum())
    distances, assigned = metrics.pairwise_distances(X, centroids), (np.arange(len(X)), codes)
    a, distances[assigned] = distances[assigned], np.inf
    return float(np.mean(1 - a / distances.min(axis=1)))


def compute_bootstrap_jaccard(X: Any, _: Any) -> np.ndarray:
    """Return each cluster's mean Jaccard similarity to its best match in the resamples."""
    rng, n_rows, similarities = np.random.default_rng(0), X.shape[0], []
    model = make_kmeans(N_FITTED, n_init=3)  # our default n_init
    labels = model.fit_predict(X)
    for _ in range(N_RESAMPLES):
        indices = np.unique(rng.integers(n_rows, size=n_rows))
        intersections = np.zeros((N_FITTED, N_FITTED))
        np.add.at(intersections, (labels[indices], model.fit_predict(X[indices])), 1)
        unions = (
            intersections.sum(axis=0) + intersections.sum(axis=1, keepdims=True) - intersections
        )
        similarities.append((intersections / np.maximum(unions, 1)).max(axis=1))
    return np.mean(similarities, axis=0)


def make_batches(n_rows: int) -> np.ndarray:
    return np.arange(n_rows) % N_BATCHES


def compute_batch_silhouette(X: Any, labels: Any) -> float:
    """As scib computes it. `bench.speed exact` times the JAX version in scib-metrics."""
    batch, means = make_batches(len(labels)), []
    for rows in pd.Series(labels).groupby(labels).indices.values():
        if 1 < len(np.unique(batch[rows])) < len(rows):
            means.append(1 - abs(metrics.silhouette_samples(X[rows], batch[rows])).mean())
    return float(np.mean(means))


def fit_batch_silhouette(_: Any, labels: Any) -> Callable[..., float]:
    return partial(cv.batch_silhouette_score, batch=make_batches(len(labels)))


def compute_matched_accuracy(true: Any, predicted: Any) -> float:
    table = cluster.contingency_matrix(true, predicted)
    return table[linear_sum_assignment(table, maximize=True)].sum() / len(true)


def search_neighbors(X: Any, _: Any, n_neighbors: int = 15) -> Any:
    return NearestNeighbors(n_neighbors=n_neighbors).fit(X).kneighbors()


def compute_purity(true: Any, predicted: Any) -> float:
    return cluster.contingency_matrix(true, predicted, sparse=True).max(axis=0).sum() / len(true)


def drop_labels(call: Callable, *arguments: Any, **keywords: Any) -> Any:
    return lambda X, _, **options: call(X, *arguments, **keywords, **options)


def fit_selection(X: Any, _: Any) -> Callable:
    return drop_labels(cv.select_k(X[:FIT_ROWS], [N_FITTED], n_init=1, random_state=0).predict)


def fit_nearest_centroid(X: Any, labels: Any) -> Callable:
    """`KMeans.predict` is scikit-learn's fastest nearest-centroid search."""
    dense = X.toarray() if hasattr(X, "toarray") else X
    centroids = pd.DataFrame(dense[labels != -1]).groupby(labels[labels != -1]).mean().to_numpy()
    model = KMeans(len(centroids), init=centroids, n_init=1, max_iter=1).fit(centroids)
    return drop_labels(model.predict)


def fit_monitor_predictor(X: Any, labels: Any) -> Callable:
    """A monitor predicts only labels that follow the nearest centroid, so relabel the rows."""
    return drop_labels(cv.DriftMonitor(X, fit_nearest_centroid(X, labels)(X, None)).predict)


def fit_mahalanobis(X: Any, labels: Any) -> Callable:
    """Return a function of the distances to the nearest centroid, in whitened coordinates."""
    pca = PCA(min(X.shape[0] - 1, X.shape[1] - issparse(X), 256), whiten=True).fit(X[:FIT_ROWS])
    centroids = pd.DataFrame(pca.transform(X)).groupby(labels).mean().to_numpy()
    return lambda X, _: metrics.pairwise_distances_argmin_min(pca.transform(X), centroids)[1]


def encode_arguments(peer: Callable, *arguments: Any) -> Callable:
    return lambda X, labels: peer(
        np.ascontiguousarray(X, float), pd.factorize(labels)[0], *arguments
    )


def pair_agreement_scores(ours: Callable, peer: Callable) -> Function:
    return Function(
        lambda _, y: ours(y, np.roll(y, 1)),
        lambda _, y: peer(y, np.roll(y, 1)),
        accepts="labels",
        medium=50_000,
    )


def pair_with_silhouette(ours: Callable, medium: int = 6000, **metric: str) -> Function:
    peer = partial(metrics.silhouette_score, **metric)
    return Function(partial(ours, **metric), peer, True, medium=medium, peer_accepts_sparse=True)


def pair_with_kmeans(ours: Callable, peer: Callable, **fields: Any) -> Function:
    return Function(ours, peer, accepts="sparse weights", medium=3000, uses_labels=False, **fields)


def pair_predictors(ours: Callable, peer: Callable) -> Function:
    fields = {"needs_fit": True, "uses_labels": False, "peer_accepts_sparse": True}
    return Function(ours, peer, accepts="sparse dask", medium=50_000, **fields)


AGREEMENTS = ("adjusted_rand", "normalized_mutual_info", "adjusted_mutual_info", "v_measure")
FUNCTIONS = {
    "silhouette": pair_with_silhouette(cv.silhouette_score),
    "cosine silhouette": pair_with_silhouette(cv.silhouette_score, metric="cosine"),
    "manhattan silhouette": pair_with_silhouette(cv.silhouette_score, 3000, metric="manhattan"),
    "estimate_silhouette": pair_with_silhouette(cv.estimate_silhouette),
    "tolerance": pair_with_silhouette(
        partial(cv.silhouette_samples, tolerance=1e-3, random_state=0)
    ),
    # No library has this score. Users rank clusterings by the silhouette.
    "overall_score": pair_with_silhouette(cv.overall_score),
    "batch_silhouette": Function(
        fit_batch_silhouette,
        lambda *_: compute_batch_silhouette,
        is_quadratic=True,
        accepts="sparse dask",
        medium=12_000,
        needs_fit=True,
        peer_accepts_sparse=True,
    ),
    "davies_bouldin": Function(
        cv.davies_bouldin_score, metrics.davies_bouldin_score, medium=50_000
    ),
    "calinski_harabasz": Function(
        cv.calinski_harabasz_score, metrics.calinski_harabasz_score, medium=50_000
    ),
    "inertia": Function(cv.inertia, partial(score_by_centroids, simplified=False), medium=50_000),
    "simplified_silhouette": Function(
        cv.simplified_silhouette_score, partial(score_by_centroids, simplified=True), medium=50_000
    ),
    "dunn": Function(
        cv.dunn_score, encode_arguments(generalised_dunn_index, 1, 1), True, "sparse dask", 3000
    ),
    "dbcv": Function(cv.dbcv_score, encode_arguments(validity_index), True, "sparse", 3000),
    **{
        name: pair_agreement_scores(getattr(cv, f"{name}_score"), getattr(metrics, f"{name}_score"))
        for name in AGREEMENTS
    },
    "matched_accuracy": pair_agreement_scores(cv.matched_accuracy_score, compute_matched_accuracy),
    "purity": pair_agreement_scores(cv.purity_score, compute_purity),
    "nearest_neighbors": Function(
        drop_labels(cv.nearest_neighbors), search_neighbors, True, "sparse", uses_labels=False
    ),
    # The peer is only the search, which is most of LISI's cost.
    "lisi": Function(cv.lisi, partial(search_neighbors, n_neighbors=90), True, "sparse"),
    "evaluate": Function(cv.evaluate, compute_default_scores, True),
    "compare": Function(
        lambda X, y, **options: cv.compare(X, {"a": y, "b": y}, **options),
        lambda X, y: [compute_default_scores(X, y) for _ in "ab"],
        True,
        medium=3000,
    ),
    "select_k": pair_with_kmeans(
        drop_labels(cv.select_k, KS, n_init=1, random_state=0), sweep_k, is_quadratic=True
    ),
    "tune": pair_with_kmeans(
        drop_labels(cv.tune, make_kmeans(), {"n_clusters": KS}, random_state=0),
        sweep_k,
        is_quadratic=True,
    ),
    "stability": pair_with_kmeans(
        drop_labels(cv.stability, N_FITTED, n_resamples=N_RESAMPLES, random_state=0),
        compute_bootstrap_jaccard,
        peer_accepts_sparse=True,
    ),
    "selection predict": pair_predictors(
        fit_selection, lambda X, _: drop_labels(make_kmeans(N_FITTED).fit(X[:FIT_ROWS]).predict)
    ),
    "drift predict": pair_predictors(fit_monitor_predictor, fit_nearest_centroid),
    "novelty_scores": pair_predictors(
        lambda X, y: drop_labels(cv.DriftMonitor(X, y).novelty_scores), fit_mahalanobis
    ),
    "drift check": Function(
        lambda X, y: cv.DriftMonitor(X, y).check,
        lambda *_: metrics.davies_bouldin_score,
        accepts="sparse dask",
        medium=50_000,
        needs_fit=True,
    ),
}
