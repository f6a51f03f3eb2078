"""The exact silhouette against scikit-learn, manhattan-silhouette and scib-metrics."""

from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from sklearn import metrics

import gpu_clustval as cv
from bench.data import load_embeddings, make_blobs
from bench.harness import Targets, measure_best_times
from gpu_clustval._indices.silhouette import exact


def record_silhouette(
    targets: Targets, name: str, X: Any, labels: Any, minimum: float, metric: str = "euclidean"
) -> None:
    ours, peer = (partial(m.silhouette_score, X, labels, metric=metric) for m in (cv, metrics))
    targets.record_speedup(f"silhouette, {name}", ours, peer, minimum)


def measure_embeddings(targets: Targets) -> None:
    data, record = load_embeddings(), partial(record_silhouette, targets)
    X, labels = data["X"], data["k100"]
    record("embeddings, k = 100", X, labels, 40)
    record("embeddings, k = 1,000", X, data["k1000"], 40)
    record("embeddings, k = 10", X, data["k10"], 15)
    record("embeddings, sections", X, data["section"], 15)
    record("embeddings, 20 random labels", X, data["random20"], 5)
    imbalanced = np.where(labels < np.quantile(labels, 0.8), 0, labels)
    record("embeddings, one cluster of 80%", X, imbalanced, 5)
    record("embeddings, k = 100, float64", X.astype(float), labels, 15)
    record("embeddings, k = 100, cosine", X, labels, 80, "cosine")
    record("30,000 embeddings, k = 100", X[:30_000], labels[:30_000], 30)


def measure_deduplication(targets: Targets) -> None:
    data, rng = load_embeddings(), np.random.default_rng(0)
    distinct = rng.permutation(np.unique(data["X"], axis=0, return_index=True)[1])[:40_000]
    duplicated = rng.permutation(
        np.append(distinct[:30_000], rng.choice(distinct[:30_000], 10_000))
    )

    def score_without_deduplication(X: np.ndarray, labels: np.ndarray) -> float:
        with mock.patch.object(exact, "deduplicate_rows", return_value=None):
            return cv.silhouette_score(X, labels)

    for name, indices, minimum in (("25%", duplicated, 1.4), ("no", distinct, 0.95)):
        X, labels = data["X"][indices], data["k10"][indices]
        targets.record_speedup(
            f"silhouette, 40,000 embeddings, {name} duplicates, k = 10; ours without deduplication",
            partial(cv.silhouette_score, X, labels),
            partial(score_without_deduplication, X, labels),
            minimum,
            rtol=1e-6,
        )


def measure_blobs(targets: Targets) -> None:
    for n, d, k, spread, minimum in (
        (60_000, 2, 100, 10, 120),
        (60_000, 128, 100, 10, 120),
        (100_000, 64, 20_000, 10, 3),
        (6000, 2048, 12, 0.18, 3),
    ):
        name = f"{n:,} x {d:,} blobs, k = {k:,}"
        record_silhouette(targets, name, *make_blobs(n, d, k, spread), minimum)


def measure_manhattan(targets: Targets) -> None:
    """The peer's time is that of the faster of its two modes. It needs Python 3.14."""
    from manhattan_silhouette import silhouette_score_manhattan as peer

    for by_cluster in (True, False):  # Numba compiles on the first call
        peer(*make_blobs(50, 2, 2), compute_by_cluster=by_cluster)
    data = load_embeddings()
    for k in (10, 100):
        shapes = (500_000, 2), (100_000, 16), (20_000, 128)
        cases = {f"{n:,} x {d} blobs": make_blobs(n, d, k, spread=2) for n, d in shapes}
        cases["10,000 embeddings"] = data["X"][:10_000], data[f"k{k}"][:10_000]
        for name, (X, labels) in cases.items():
            (our_time, result), *peer_runs = measure_best_times(
                partial(cv.silhouette_score, X, labels, metric="manhattan"),
                partial(peer, X, labels, compute_by_cluster=True),
                partial(peer, X, labels, compute_by_cluster=False),
                budget=2,
            )
            peer_time, expected = min(peer_runs)
            assert abs(result - expected) <= 1e-6, (name, result, expected)
            title = f"Manhattan silhouette, {name}, k = {k}; manhattan-silhouette"
            targets.record_times(title, our_time, peer_time, 1.5)


def measure_manhattan_scaling(targets: Targets) -> None:
    X, labels = load_embeddings()["X"], load_embeddings()["k10"]
    score = partial(cv.silhouette_score, metric="manhattan")
    large, small = (
        partial(score, X[:n], labels[:n], memory_limit=400 * n) for n in (60_000, 15_000)
    )
    name = "Manhattan, memory_limit a quarter of X: time for 4x the rows (16x if quadratic)"
    targets.record_overhead(name, large, small, maximum=6)
    targets.record_overhead(
        f"Manhattan, {X.nbytes / 1e6:.0f} MB in 16 MB, over one thread with no limit",
        partial(score, X, labels, memory_limit="16MB"),
        partial(score, X, labels, n_jobs=1),
        maximum=5,
    )


def measure_single_cell(targets: Targets) -> None:
    """20 adjacent cell types in 50 features, with a small offset for each of 5 batches."""
    from scib_metrics import silhouette_batch, silhouette_label

    (X, labels), rng = make_blobs(100_000, 50, 20, spread=1), np.random.default_rng(1)
    batch = rng.integers(5, size=len(X))
    X += rng.normal(0, 0.2, (5, 50)).astype(np.float32)[batch]
    targets.record_speedup(
        "label silhouette, 100,000 x 50, 20 cell types; scib-metrics",
        lambda: (cv.silhouette_score(X, labels) + 1) / 2,
        partial(silhouette_label, X, labels),
        minimum=10,
    )
    silhouette_batch(X, labels, batch)  # JAX compiles on the first call
    targets.record_speedup(
        "batch silhouette, the same in 5 batches; scib-metrics, already compiled",
        partial(cv.batch_silhouette_score, X, labels, batch),
        partial(silhouette_batch, X, labels, batch),
        minimum=10,
    )


BENCHMARKS = {
    "embeddings": measure_embeddings,
    "duplicates": measure_deduplication,
    "blobs": measure_blobs,
    "manhattan peer": measure_manhattan,
    "manhattan scaling": measure_manhattan_scaling,
    "single cell": measure_single_cell,
}
