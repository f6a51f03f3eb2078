"""The centroid, density and agreement indices against scikit-learn, hdbscan and genieclust."""

import importlib.util
from functools import partial

import numpy as np
from sklearn import metrics

import gpu_clustval as cv
from bench.data import make_blobs
from bench.harness import Targets
from gpu_clustval import sklearn as drop_in

N_LABELS = 5_000_000


def measure_centroid_indices(targets: Targets) -> None:
    for name, n, d, k, dtype, minimum in (
        ("davies_bouldin_score", 100_000, 64, 20_000, "float32", 3),
        ("davies_bouldin_score", 1_000_000, 128, 100, "float32", 4),
        ("davies_bouldin_score", 6000, 2048, 12, "float32", 2),
        ("davies_bouldin_score", 20_000, 7, 12, "float64", 2),
        ("calinski_harabasz_score", 1_000_000, 128, 100, "float32", 7),
    ):
        X, labels = make_blobs(n, d, k)
        X = X.astype(dtype, copy=False)
        ours, peer = (partial(getattr(module, name), X, labels) for module in (cv, metrics))
        targets.record_speedup(f"`{name}`, {n:,} x {d:,} {dtype}, k = {k:,}", ours, peer, minimum)


def measure_dbcv(targets: Targets) -> None:
    """The values are not compared: hdbscan does not square its distances."""
    from hdbscan.validity import validity_index

    X, labels = make_blobs(30_000, 10, 20)
    peers = {"hdbscan": (validity_index, 4)}
    if importlib.util.find_spec("kDBCV"):  # it pins NumPy 1, so install it with --no-deps
        vars(np).setdefault("float_", np.float64)
        peers["kDBCV"] = importlib.import_module("kDBCV").DBCV_score, 2
    for name, (score, minimum) in peers.items():
        ours, peer = partial(cv.dbcv_score, X, labels), partial(score, X.astype(float), labels)
        targets.record_speedup(f"DBCV, 30,000 x 10, k = 20; {name}", ours, peer, minimum, rtol=None)


def measure_dunn(targets: Targets) -> None:
    from genieclust.cluster_validity import generalised_dunn_index

    for spread, name in ((10, "separated"), (0.5, "overlapping")):
        X, labels = make_blobs(30_000, 128, 50, spread)
        targets.record_speedup(
            f"Dunn, 30,000 x 128, k = 50, {name}; genieclust",
            partial(cv.dunn_score, X, labels),
            partial(generalised_dunn_index, X.astype(float), labels, 1, 1),
            minimum=10,
        )


def measure_agreement(targets: Targets) -> None:
    true, other = np.random.default_rng(0).integers(100, size=(2, N_LABELS))
    predicted = np.where(other % 3, true, other)
    for name in (
        "adjusted_rand_score",
        "normalized_mutual_info_score",
        "rand_score",
        "mutual_info_score",
        "fowlkes_mallows_score",
        "pair_confusion_matrix",
        "contingency_matrix",
    ):
        calls = [partial(getattr(m, name), true, predicted) for m in (drop_in, metrics.cluster)]
        targets.record_speedup(f"`{name}`, 5M labels, k = 100", *calls, minimum=10, rtol=1e-10)


BENCHMARKS = {
    "centroid": measure_centroid_indices,
    "dbcv": measure_dbcv,
    "dunn": measure_dunn,
    "agreement": measure_agreement,
}
