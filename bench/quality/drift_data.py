"""Populations for the drift benchmark, their clusterings, and the kinds of drift."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin

from bench.data import load_embeddings

Batch = tuple[np.ndarray, np.ndarray]


@cache
def load_population(name: str) -> np.ndarray:
    """Return the real "embeddings", or a synthetic standardized "table" of twelve segments.

    The table's features are skewed amounts, counts, flags and heavy-tailed scores.
    """
    if name == "embeddings":
        return load_embeddings()["X"]
    rng, n = np.random.default_rng(0), 120_000
    weights = 1 / np.arange(1, 13)
    traits = rng.normal(size=(12, 12))[rng.choice(12, n, p=weights / weights.sum())]
    X = np.column_stack(
        [
            rng.lognormal(0.7 * traits[:, :3], 0.4),
            rng.poisson(np.exp(1 + 0.7 * traits[:, 3:6])),
            rng.random((n, 2)) < 1 / (1 + np.exp(1 - 2 * traits[:, 6:8])),
            2 * traits[:, 8:] + rng.standard_t(4, (n, 4)),
        ]
    )
    return (X - X.mean(axis=0)) / X.std(axis=0)


def fit_kmeans(X: np.ndarray, k: int, seed: int) -> KMeans:
    init = "k-means++" if k <= 100 else "random"
    return KMeans(k, init=init, n_init=1, max_iter=30, random_state=seed).fit(X)


@cache
def label_population(name: str, k: int) -> np.ndarray:
    """Return labels of a whole population that were not fitted to any baseline's rows."""
    if name == "embeddings" and f"k{k}" in load_embeddings():
        return load_embeddings()[f"k{k}"]
    X = load_population(name)
    indices = np.random.default_rng(k).choice(len(X), max(5000, 10 * k), replace=False)
    return fit_kmeans(X[indices], k, 0).predict(X)


@dataclass
class Split:
    """A population, divided into a baseline and the rows that batches are drawn from."""

    X: np.ndarray
    labels: np.ndarray
    baseline_indices: np.ndarray
    other_indices: np.ndarray
    rng: np.random.Generator

    @classmethod
    def from_population(
        cls, name: str, k: int, n_rows: int, seed: int, is_fitted: bool = False
    ) -> "Split":
        """With `is_fitted`, k-means is fitted to the baseline's rows, and predicts the others."""
        X, rng = load_population(name), np.random.default_rng(seed)
        baseline, others = np.split(rng.permutation(len(X)), [n_rows])
        if not is_fitted:
            return cls(X, label_population(name, k), baseline, others, rng)
        labels = pairwise_distances_argmin(X, fit_kmeans(X[baseline], k, seed).cluster_centers_)
        return cls(X, labels, baseline, others, rng)

    @classmethod
    def from_mixture(
        cls, n_features: int, k: int, spread: float, radii: Any, n_rows: int, seed: int
    ) -> "Split":
        """Return isotropic Gaussians, whose `radii` are repeated to give one for each cluster."""
        rng = np.random.default_rng(seed)
        labels, centers = rng.integers(k, size=30_000), spread * rng.normal(size=(k, n_features))
        X = centers[labels] + np.resize(radii, k)[labels, None] * rng.normal(
            size=(30_000, n_features)
        )
        return cls(X, labels, *np.split(np.arange(len(X)), [n_rows]), rng)

    @property
    def baseline(self) -> Batch:
        return self.X[self.baseline_indices], self.labels[self.baseline_indices]

    def draw_batch(self, n_rows: int, weights: np.ndarray | None = None) -> Batch:
        probabilities = None if weights is None else weights / weights.sum()
        indices = self.rng.choice(self.other_indices, n_rows, replace=False, p=probabilities)
        return self.X[indices], self.labels[indices]

    def draw_shift(self, X: np.ndarray, size: float) -> np.ndarray:
        """Return a vector of `size` times the rms standard deviation of `X`, with random signs."""
        return (size * _compute_deviation(X) * self.rng.choice([-1, 1], X.shape[1])).astype(X.dtype)


def iterate_splits(
    name: str, k: int, n_rows: int, count: int, is_fitted: bool = False
) -> Iterator[Split]:
    return (Split.from_population(name, k, n_rows, seed, is_fitted) for seed in range(count))


def hold_out_section(section: str, k: int, seed: int) -> tuple[Split, np.ndarray]:
    """Return a fitted split of the embeddings without one Debian section, and that one's rows."""
    X, is_new = load_population("embeddings"), load_embeddings()["section"] == section
    rng = np.random.default_rng(seed)
    baseline, others = np.split(rng.permutation(np.flatnonzero(~is_new)), [max(5000, 10 * k)])
    labels = np.full(len(X), -1)
    labels[baseline] = fit_kmeans(X[baseline], k, seed).labels_
    return Split(X, labels, baseline, others, rng), X[is_new]


def _compute_deviation(X: np.ndarray) -> float:
    return float(np.sqrt(X.var(axis=0).mean()))


def _shift_features(size: float, split: Split, n_rows: int) -> Batch:
    X, labels = split.draw_batch(n_rows)
    return X + split.draw_shift(X, size), labels


def _add_noise(split: Split, n_rows: int) -> Batch:
    X, labels = split.draw_batch(n_rows)
    return X + _compute_deviation(X) * split.rng.standard_normal(X.shape, X.dtype), labels


def _zero_rows(split: Split, n_rows: int) -> Batch:
    X, labels = split.draw_batch(n_rows)
    X[::10] = 0
    return X, labels


def _zero_feature(split: Split, n_rows: int) -> Batch:
    X, labels = split.draw_batch(n_rows)
    X[:, split.rng.integers(X.shape[1])] = 0
    return X, labels


def _swap_features(split: Split, n_rows: int) -> Batch:
    X, labels = split.draw_batch(n_rows)
    columns = split.rng.choice(X.shape[1], max(2, X.shape[1] // 20), replace=False)
    X[:, columns] = X[:, np.roll(columns, 1)]
    return X, labels


def _reweight_topic(fraction: float, factor: float, split: Split, n_rows: int) -> Batch:
    """The topic is the `fraction` of rows that have the largest product with one random row."""
    products = (split.X @ split.X[split.rng.choice(split.other_indices)])[split.other_indices]
    is_in_topic = products > np.quantile(products, 1 - fraction)
    return split.draw_batch(n_rows, np.where(is_in_topic, factor, 1.0))


def _move_cluster(split: Split, n_rows: int) -> Batch:
    X, labels = split.draw_batch(n_rows)
    X[labels == labels[0]] += split.draw_shift(X, 0.5)
    return X, labels


def add_segment(split: Split, n_rows: int) -> Batch:
    """Return a batch in which every twentieth row belongs to a new, distant segment."""
    X, labels = split.draw_batch(n_rows)
    segment = X[::20] + split.draw_shift(X, 3)
    if np.allclose(np.linalg.norm(X[::20], axis=1), 1, atol=0.01):  # embeddings stay unit vectors
        segment /= np.linalg.norm(segment, axis=1, keepdims=True)
    X[::20] = segment
    return X, labels


def mislabel_rows(split: Split, n_rows: int) -> Batch:
    """Return a batch in which 30% of the labels are shuffled, or two clusters have one label."""
    X, labels = split.draw_batch(n_rows)
    if split.rng.random() < 0.5:
        return X, np.where(split.rng.random(n_rows) < 0.3, split.rng.permutation(labels), labels)
    second, largest = np.bincount(labels).argsort()[-2:]
    return X, np.where(labels == largest, second, labels)


DRIFTS: dict[str, Callable[[Split, int], Batch]] = {
    "all features shift by 0.1 sd": partial(_shift_features, 0.1),
    "all features shift by 0.3 sd": partial(_shift_features, 0.3),
    "noise of 1 sd": _add_noise,
    "a tenth of the rows are zero": _zero_rows,
    "one feature is zero": _zero_feature,
    "some features are swapped": _swap_features,
    "a topic of 20% vanishes": partial(_reweight_topic, 0.2, 0.0),
    "a topic of 5% grows fourfold": partial(_reweight_topic, 0.05, 4.0),
    "one cluster moves by 0.5 sd": _move_cluster,
    "a new segment of 5%": add_segment,
}
