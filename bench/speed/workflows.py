"""`evaluate`, `select_k`, k-means, `predict`, drift checks and plots, against FAISS or an index."""

import io
from functools import partial

import numpy as np
from sklearn import metrics
from sklearn.cluster import KMeans

import gpu_clustval as cv
from bench.data import enlarge_embeddings, load_embeddings, make_blobs
from bench.harness import Targets, import_faiss, measure_best_time, measure_best_times
from gpu_clustval import _engine as engine
from gpu_clustval._inputs.options import Options


def fit_kmeans_labels(X: np.ndarray, k: int, seed: int = 0) -> np.ndarray:
    return engine.run_workflow(
        lambda data: engine.fit_kmeans(data, k, np.random.default_rng(seed), n_init=1).codes,
        engine.check_inputs(X, Options()),
        engine.ALL_PAIRS,
    )


def fit_faiss_labels(X: np.ndarray, k: int, seed: int = 0) -> np.ndarray:
    model = import_faiss().Kmeans(X.shape[1], k, seed=seed)
    model.train(X)
    return model.index.search(X, 1)[1][:, 0]


def measure_evaluate(targets: Targets) -> None:
    data, functions = load_embeddings(), (cv.evaluate, cv.silhouette)
    for metric in ("euclidean", "cosine"):
        for name in ("k10", "k100", "k1000", "section"):
            calls = [partial(f, data["X"], data[name], metric=metric) for f in functions]
            title = f"`evaluate` over its silhouette, embeddings, {metric}, {name}"
            targets.record_overhead(title, *calls, maximum=1.5)


def measure_drift_check(targets: Targets) -> None:
    X, labels = load_embeddings()["X"], load_embeddings()["k100"]
    targets.record_overhead(
        "a drift check over Davies-Bouldin, embeddings",
        partial(cv.DriftMonitor(X, labels).check, X, labels),
        partial(cv.davies_bouldin_score, X, labels),
        maximum=2,
    )


def measure_kmeans(targets: Targets) -> None:
    X = enlarge_embeddings(400_000)[0]
    for k, minimum in ((10, 1.5), (256, 2)):
        fits = partial(fit_kmeans_labels, X, k), partial(fit_faiss_labels, X, k)
        ours, peer = (np.mean([cv.inertia(X, f(seed)).score for seed in range(3)]) for f in fits)
        name, excess = f"k-means, 400,000 x 384, k = {k}", 100 * (ours / peer - 1)
        title = f"{name}, inertia {excess:+.1f}%; FAISS"
        targets.record_speedup(title, *fits, minimum, rtol=None)
        targets.record(f"{name}: mean inertia above FAISS's", excess, "%", maximum=0)


def measure_select_k(targets: Targets) -> None:
    X, ks = enlarge_embeddings(400_000)[0], range(2, 21)

    def run_peer() -> None:
        for k in ks:
            labels = fit_faiss_labels(X, k)
            metrics.silhouette_score(X, labels, sample_size=10_000, random_state=0)
            metrics.davies_bouldin_score(X, labels)
            metrics.calinski_harabasz_score(X, labels)

    ours = partial(cv.select_k, X, ks, random_state=0)
    (our_time, _), (peer_time, _) = measure_best_times(ours, run_peer, budget=0)
    name = "`select_k`, 400,000 x 384, k = 2 to 20; FAISS, and scikit-learn's scores"
    targets.record_times(name, our_time, peer_time, 3)


def measure_predict(targets: Targets) -> None:
    X = load_embeddings()["X"]
    for k in (10, 100):
        targets.record_speedup(
            f"`predict`, embeddings, k = {k}",
            partial(cv.select_k(X[:2000], [k], n_init=1, random_state=0).predict, X),
            partial(KMeans(k, n_init=1, random_state=0).fit(X[:2000]).predict, X),
            minimum=1.5,
            rtol=None,
        )


def measure_plot(targets: Targets) -> None:
    from matplotlib.figure import Figure

    result = cv.silhouette(*make_blobs(1_000_000, 8, 100), metric="cosine")
    seconds, _ = measure_best_time(
        lambda: cv.plot_silhouette(result, ax=Figure().subplots()).figure.savefig(io.BytesIO())
    )
    targets.record("silhouette plot, 1M rows, k = 100", seconds, " s", maximum=2)


BENCHMARKS = {
    "evaluate": measure_evaluate,
    "drift": measure_drift_check,
    "k-means": measure_kmeans,
    "select_k": measure_select_k,
    "predict": measure_predict,
    "plot": measure_plot,
}
