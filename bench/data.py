"""The benchmarks' inputs."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

HARD_CASES = ("plain", "heavy tails", "duplicates", "rare clusters", "weights", "noise", "shells")
EMBEDDINGS_PATH = Path(__file__).parent / "data" / "debian.npz"
_JITTER = 0.005  # standard deviation for each feature, which moves a unit vector by 0.1
SHIPPED_EMBEDDINGS_PATH = Path(__file__).parents[1] / "examples" / "debian_packages.npz"
# These give the real set's spread of distances, and its fraction of near pairs (0.4%) at k = 100.
_NEIGHBORHOOD_SIZE, _MIXED_ROWS = 256, 12


def make_blobs(
    n: int, d: int, k: int, spread: float = 10, seed: int = 0, xp: Any = np
) -> tuple[Any, Any]:
    """Return float32 unit Gaussians around centers that are uniform in [-spread, spread]."""
    rng = np.random.default_rng(seed)
    centers = rng.uniform(-spread, spread, (k, d)).astype(np.float32)
    labels, X = rng.permutation(np.arange(n) % k), xp.empty((n, d), np.float32)
    for start in range(0, n, 1 << 16):
        block = centers[labels[start : start + (1 << 16)]]
        block += rng.standard_normal(block.shape, np.float32)
        X[start : start + len(block)] = xp.asarray(block)
    return X, xp.asarray(labels)


@functools.cache
def load_embeddings() -> dict[str, np.ndarray]:
    """Return the Debian embeddings as "X", and their labelings."""
    if not EMBEDDINGS_PATH.exists():
        raise SystemExit("The embeddings are missing: run python -m bench.quality embed")
    arrays = dict(np.load(EMBEDDINGS_PATH))
    return arrays | {"random20": np.random.default_rng(0).integers(20, size=len(arrays["X"]))}


def make_tf_idf(n: int, n_terms: int, k: int) -> tuple[Any, np.ndarray]:
    """Return documents of 60 Zipf-distributed terms, of which 20 are specific to the topic."""
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import TfidfTransformer

    rng = np.random.default_rng(0)
    labels = rng.integers(k, size=n)
    terms = (n_terms ** rng.random((n, 60))).astype(np.int64) - 1
    terms[:, :20] = (terms[:, :20] + (labels[:, None] + 1) * (n_terms // (k + 1))) % n_terms
    coordinates = np.arange(n, dtype=np.int32).repeat(60), terms.ravel().astype(np.int32)
    counts = csr_array((np.ones(n * 60), coordinates), (n, n_terms))
    return TfidfTransformer().fit_transform(counts), labels


def enlarge_embeddings(n: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return n real embeddings with Gaussian jitter, and the source row index of each."""
    X, rng = load_embeddings()["X"], np.random.default_rng(seed)
    source_indices = rng.permutation(np.arange(n) % len(X))
    rows = X[source_indices]
    for start in range(0, n, 1 << 16):
        block = rows[start : start + (1 << 16)]
        block += _JITTER * rng.standard_normal(block.shape, np.float32)
    return rows, source_indices


def make_labeled_embeddings(n: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return n jittered embeddings, and their labels in 10 clusters."""
    X, source_indices = enlarge_embeddings(n, seed)
    return X, load_embeddings()["k10"][source_indices]


def compute_rms(errors: np.ndarray, weights: np.ndarray | None = None) -> float:
    return float(np.average(errors**2, weights=weights) ** 0.5)


def make_hard_case(case: str, n: int, d: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray, Any]:
    """Return float32 rows in three large clusters, their labels, and any weights."""
    rng = np.random.default_rng(seed)
    labels, weights = rng.choice(3, n, p=[0.5, 0.3, 0.2]), None
    centers = 2 * rng.normal(size=(3, d)) / np.arange(1, d + 1) ** 0.5
    residuals = rng.standard_normal((n, d), np.float32) / np.arange(1, d + 1) ** 0.5
    if case == "heavy tails":
        residuals *= np.abs(rng.standard_t(1.2, (n, 1)))
    elif case == "duplicates":
        residuals[rng.random(n) < 0.9] = 0
        centers[1] = centers[0]
    elif case == "shells":  # concentric, so the centroids coincide
        residuals *= (1 + 2 * labels[:, None]) / np.linalg.norm(residuals, axis=1, keepdims=True)
        centers[:] = 0
    X = centers[labels] + residuals
    if case == "rare clusters":  # a singleton, a pair, and two clusters of two tight modes each
        labels[:63] = np.repeat([3, 4, 5, 6], [1, 2, 20, 40])
        X[3:63] = 0.01 * residuals[3:63] + X[100 + np.arange(60) % 2 + labels[3:63]]
    elif case == "weights":
        weights = rng.lognormal(0, 2, n) * (rng.random(n) < 0.9) * np.where(X[:, 0] > 1, 10, 1)
    elif case == "noise":
        labels[rng.random(n) < 0.2] = -1
        X[labels < 0] *= 1e6
    return X.astype(np.float32), labels, weights


def synthesize_embeddings(row_count: int, xp: Any = np, seed: int = 0) -> Any:
    """Return unit rows that are distributed like the 2,400 shipped embeddings, all distinct.

    This is a smoothed bootstrap. A row is the mean of one embedding's neighborhood plus a random
    unit combination of some members' residuals, so the local covariance is kept. The coefficients
    are cubes: one often dominates, which gives the near pairs that real text has.
    """
    rng = np.random.default_rng(seed)
    source = np.load(SHIPPED_EMBEDDINGS_PATH)["X"].astype(np.float32)
    neighborhoods = np.argsort(-(source @ source.T), axis=1)[:, :_NEIGHBORHOOD_SIZE]
    means = xp.asarray(source[neighborhoods].mean(axis=1))
    source, X = xp.asarray(source), xp.empty((row_count, source.shape[1]), np.float32)
    for start in range(0, row_count, 1 << 18):
        rows = X[start : start + (1 << 18)]
        anchors = rng.integers(len(source), size=len(rows))
        members = neighborhoods[
            anchors, rng.integers(_NEIGHBORHOOD_SIZE, size=(_MIXED_ROWS, len(rows)))
        ]
        coefficients = rng.standard_normal((_MIXED_ROWS, len(rows), 1), np.float32) ** 3
        coefficients /= np.linalg.norm(coefficients, axis=0)
        rows[...] = centers = means[xp.asarray(anchors)]
        for indices, coefficient in zip(members, coefficients, strict=True):
            rows += xp.asarray(coefficient) * (source[xp.asarray(indices)] - centers)
        rows /= xp.sqrt((rows * rows).sum(axis=1, keepdims=True))
    return X


def compute_kmeans_labels(X: Any, cluster_count: int, xp: Any = np) -> Any:
    """Return labels from ten Lloyd iterations on the first rows, independent of the package."""

    def assign_nearest(rows: Any) -> Any:
        offsets = (centroids * centroids).sum(axis=1) / 2
        starts = range(0, len(rows), 1 << 15)
        blocks = (offsets - rows[start : start + (1 << 15)] @ centroids.T for start in starts)
        return xp.concatenate([block.argmin(axis=1) for block in blocks])

    sample, centroids = X[: max(20 * cluster_count, 50_000)], X[:cluster_count]
    for _ in range(10):
        members = (xp.arange(cluster_count)[:, None] == assign_nearest(sample)).astype(np.float32)
        centroids = (members @ sample + centroids) / (members.sum(axis=1, keepdims=True) + 1)
    return assign_nearest(X)
