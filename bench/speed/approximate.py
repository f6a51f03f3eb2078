"""The linear-time silhouette, `tolerance=` and `estimate_silhouette`, against the exact one."""

from functools import partial

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs as make_sklearn_blobs

import gpu_clustval as cv
from bench.data import compute_rms, load_embeddings, make_blobs, make_labeled_embeddings
from bench.harness import Targets, measure_best_times

TOLERANCE = 1e-3


def measure_tolerance(targets: Targets) -> None:
    for name, (X, labels), minimum in (
        ("200,000 x 384, k = 10", make_labeled_embeddings(200_000), 10),
        ("1M x 2, k = 8", make_blobs(1_000_000, 2, 8), 20),
    ):
        result, exact = targets.record_speedup(
            f"silhouette at `tolerance=1e-3`, {name}; our exact run",
            partial(cv.silhouette, X, labels, tolerance=TOLERANCE, random_state=0),
            partial(cv.silhouette, X, labels),
            minimum,
            rtol=None,
        )
        error = compute_rms(result.samples - exact.samples)
        detail = f"reported as {result.rms_error:.2g}"
        targets.record(f"RMS error, {name}", error, "", maximum=TOLERANCE, detail=detail)


def measure_scalable_peer(targets: Targets) -> None:
    """silhouette-scalable has its example's settings. Our tolerance is a tenth of its error."""
    from silhouette_scalable import compute_local

    X = make_sklearn_blobs(n_samples=50_000, n_features=16, centers=8, random_state=0)[0]
    cases = {
        "50,000 x 16": (X, KMeans(8, n_init=5, random_state=0).fit_predict(X)),
        "embeddings": (load_embeddings()["X"], load_embeddings()["k10"]),
    }
    for name, (X, labels) in cases.items():
        exact = cv.silhouette_samples(X, labels)
        peer = partial(compute_local, X, labels, t=64, seed=0)
        peer_error = compute_rms(np.array(peer()["local_silhouette"]) - exact)
        ours = partial(cv.silhouette_samples, X, labels, tolerance=peer_error / 10, random_state=0)
        (our_time, samples), (peer_time, _) = measure_best_times(ours, peer)
        ratio = peer_error / max(compute_rms(samples - exact), np.finfo(float).eps)
        title = f"silhouette of each row, {name}; silhouette-scalable, with {ratio:.0f}x our error"
        targets.record_times(title, our_time, peer_time, 2)
        targets.record(f"silhouette-scalable's RMS error over ours, {name}", ratio, "x", minimum=10)


def measure_estimate(targets: Targets) -> None:
    X, labels = make_labeled_embeddings(400_000)
    targets.record_overhead(
        "`estimate_silhouette` over the simplified silhouette, 400,000 x 384",
        partial(cv.estimate_silhouette, X, labels, random_state=0),
        partial(cv.simplified_silhouette_score, X, labels),
        maximum=3,
    )


BENCHMARKS = {
    "tolerance": measure_tolerance,
    "peer": measure_scalable_peer,
    "estimate": measure_estimate,
}
