"""Synthetic clusterings with known faults, for the benchmarks of `evaluate`'s advice."""

import numpy as np
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.datasets import make_circles

SHAPES = ("round", "elongated", "heavy-tailed", "unequal", "box", "skewed")
FEATURE_COUNTS = (2, 3, 8, 32, 128, 384)
CLOUDS = ("uniform", "Gaussian", "stretched Gaussian", "sphere", "counts", "shuffled labels")
GROUPINGS = ("binary feature", "two groups", "unequal groups", "many tight groups", "rings")

type Labeled = tuple[np.ndarray, np.ndarray]


def fit_kmeans(X: np.ndarray, k: int) -> np.ndarray:
    return KMeans(k, n_init=1, max_iter=30, random_state=0).fit_predict(X)


def _make_cluster(rng: np.random.Generator, shape: str, d: int) -> np.ndarray:
    """Return centered rows whose largest standard deviation is about 1 or less."""
    n = int(np.exp(rng.uniform(4, 7.3))) if shape == "unequal" else rng.integers(150, 400)
    rows = rng.standard_normal((n, d), np.float32)
    if shape == "box":
        rows = rng.uniform(-1.7, 1.7, (n, d))
    elif shape == "skewed":
        rows = rng.exponential(size=(n, d)) - 1
    elif shape == "unequal":
        rows *= rng.uniform(0.3, 1)
    elif shape == "heavy-tailed":
        rows /= np.sqrt(rng.chisquare(3, (n, 1)) / 3) * 1.3
    if shape in ("elongated", "heavy-tailed", "skewed"):
        rows *= rng.permutation(np.geomspace(1, rng.uniform(0.1, 0.4), d))
        normal = rng.normal(size=d)  # of a Householder reflection
        rows -= 2 * np.outer(rows @ normal, normal) / (normal @ normal)
    return rows


def make_mixture(rng: np.random.Generator, shape: str, d: int, k: int) -> Labeled:
    """Return clusters whose nearest centers are 8 to 14 standard deviations apart."""
    centers = rng.normal(size=(1, d))
    while len(centers) < k:
        step = rng.normal(size=d)
        center = rng.choice(centers) + step * rng.uniform(8, 14) / np.linalg.norm(step)
        if np.linalg.norm(centers - center, axis=1).min() >= 8:
            centers = np.vstack([centers, center])
    clusters = [center + _make_cluster(rng, shape, d) for center in centers]
    labels = np.arange(k).repeat([len(rows) for rows in clusters])
    return np.concatenate(clusters).astype(np.float32), labels


def plant_cut_and_join(
    rng: np.random.Generator, X: np.ndarray, truth: np.ndarray, n_pieces: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the labels, the labels of a class's pieces (k-means or slabs), and a join's label."""
    classes, sizes = np.unique(truth, return_counts=True)
    cut = rng.choice(classes[sizes >= min(30 * n_pieces, sizes.max())])
    kept, joined = rng.choice(classes[classes != cut], 2, replace=False)
    rows, labels = X[truth == cut], np.where(truth == joined, kept, truth)
    if rng.random() < 0.5:
        pieces = fit_kmeans(rows, n_pieces)
    else:
        pieces = rows[:, rows.var(axis=0).argmax()].argsort().argsort() * n_pieces // len(rows)
    labels[truth == cut] = truth.max() + 1 + pieces
    return labels, truth.max() + 1 + np.arange(n_pieces), kept


def make_adjacent_pair(rng: np.random.Generator, d: int, is_elongated: bool) -> Labeled:
    """Return four clusters, of which two are near each other and far from the rest."""
    labels = np.arange(4 * rng.choice([100, 400])) % 4
    X = rng.normal(size=(len(labels), d))
    if is_elongated:  # separated only along the narrowest feature
        X *= np.geomspace(1, 0.1, d)
        X[labels == 1, 0] += 1
        X[labels == 1, -1] += 0.8
    else:
        X[labels == 1, 0] += rng.uniform(4, 6)
    X[labels == 2, 0] += 30
    X[labels == 3, 1] += 30
    return X, labels


def make_cloud(rng: np.random.Generator, kind: str) -> Labeled:
    """Return one of `CLOUDS`, labeled by k-means or Ward's method."""
    n, d = rng.choice([100, 500, 2000]), rng.choice((1, *FEATURE_COUNTS))
    k = int(rng.integers(2, 16))
    if kind == "shuffled labels":
        X, labels = make_mixture(rng, rng.choice(SHAPES), max(d, 2), k)
        return X, rng.permutation(labels)
    X = rng.random((n, d)) if kind == "uniform" else rng.normal(size=(n, d))
    if kind == "stretched Gaussian":
        X = X * np.geomspace(1, 0.02, d) @ np.linalg.qr(rng.normal(size=(d, d)))[0]
    elif kind == "sphere":
        X = rng.normal(size=(n, d + 1))
        X /= np.linalg.norm(X, axis=1, keepdims=True)
    elif kind == "counts":
        X = rng.poisson(rng.uniform(4, 12), (n, d + 1)).astype(float)
    by_ward = n <= 500 and rng.random() < 0.4
    return X, AgglomerativeClustering(k).fit_predict(X) if by_ward else fit_kmeans(X, k)


def make_grouped_rows(rng: np.random.Generator, kind: str) -> list[Labeled]:
    """Return rows with labels that follow their groups, and rows with labels that cut across."""
    n_rows = int(rng.choice([300, 1000, 2000]))
    if kind == "rings":
        X, groups = make_circles(n_rows, noise=0.05, factor=0.4, random_state=rng.integers(1000))
        return [(X, groups), (X, fit_kmeans(X, int(rng.integers(2, 5))))]
    draws = rng.random(n_rows) ** (6 if kind == "unequal groups" else 1)
    groups = (draws * (40 if kind == "many tight groups" else 2)).astype(int)
    noise = rng.normal(size=(n_rows, int(rng.choice([1, 4, 20]))))
    if kind == "binary feature":
        signal = groups[:, None]
    elif kind == "many tight groups":
        noise, signal = noise[:, :1], rng.normal(0, 3, (40, 64))[groups]
        signal += rng.normal(size=signal.shape)
    else:
        signal = (8 * groups + rng.normal(size=n_rows))[:, None]
    slices = fit_kmeans(noise, int(rng.integers(2, 9)))
    return [(np.hstack([noise, signal]), groups), (np.hstack([10 * noise, signal]), slices)]
