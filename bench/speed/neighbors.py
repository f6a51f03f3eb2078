"""Exact nearest neighbors beside FAISS and scikit-learn, and LISI beside scib-metrics."""

import functools

import numpy as np
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_info

import gpu_clustval as cv
from bench.data import enlarge_embeddings, load_embeddings
from bench.harness import Targets, import_faiss, measure_best_times


@functools.cache
def make_components() -> tuple[np.ndarray, np.ndarray]:
    """Return 50 principal components of 100,000 jittered embeddings, and their ten clusters."""
    X, source_indices = enlarge_embeddings(100_000)
    return PCA(50, random_state=0).fit_transform(X), load_embeddings()["k10"][source_indices]


def measure_search(targets: Targets, X: np.ndarray, n_neighbors: int, minimum: float) -> None:
    """The peers return each row too, so they search for one more neighbor."""
    faiss, X = import_faiss(), np.ascontiguousarray(X)
    (seconds, result), (faiss_seconds, (squares, _)), (sklearn_seconds, _) = measure_best_times(
        lambda: cv.nearest_neighbors(X, n_neighbors, backend="numpy"),
        lambda: faiss.knn(X, X, n_neighbors + 1),
        lambda: NearestNeighbors(n_neighbors=n_neighbors + 1).fit(X).kneighbors(X),
    )
    np.testing.assert_allclose(result.distances**2, squares[:, 1:], atol=1e-5, equal_nan=False)
    name = f"{n_neighbors} neighbors, {len(X):,} x {X.shape[1]} embeddings"
    targets.record_times(f"{name}; FAISS", seconds, faiss_seconds, minimum)
    targets.record_times(f"{name}; scikit-learn", seconds, sklearn_seconds, minimum)


def measure_lisi(targets: Targets) -> None:
    """scib-metrics uses its default, approximate search. Its compilation is not timed."""
    from scib_metrics import lisi_knn
    from scib_metrics.nearest_neighbors import pynndescent

    X, labels = make_components()
    n_jobs = min(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")

    def compute_with_scib(n_rows: int) -> float:
        return np.median(lisi_knn(pynndescent(X[:n_rows], 90, n_jobs=n_jobs), labels[:n_rows]))

    compute_with_scib(1000)
    targets.record_speedup(
        "LISI with its search, 100,000 x 50 embeddings; scib-metrics",
        lambda: cv.lisi(X, labels, 89, perplexity=30, backend="numpy").score,
        lambda: compute_with_scib(len(X)),
        minimum=1,
        rtol=0.01,
    )


BENCHMARKS = {
    "384 features": lambda targets: measure_search(targets, load_embeddings()["X"][:60_000], 15, 2),
    "50 features": lambda targets: measure_search(targets, make_components()[0], 90, 1.5),
    "lisi": measure_lisi,
}
