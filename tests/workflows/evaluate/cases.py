"""Clusterings with known faults."""

import numpy as np
from sklearn.cluster import KMeans

from tests.support import make_blobs


def fit_kmeans(X, k):
    return KMeans(k, n_init=3, random_state=0).fit_predict(X)


def plant_cut_and_join(d=6, n=1200, n_pieces=3):
    """Cluster 0 is cut into 10, 11, ..., and cluster 2 is joined to 1."""
    X, truth = make_blobs(n, d, 6, spread=40 if d < 4 else 8 if d < 50 else 1, seed=3)
    labels = np.where(truth == 2, 1, truth)
    labels[truth == 0] = 10 + fit_kmeans(X[truth == 0], n_pieces)
    return X, labels


def make_gaussians(centers, sizes, d=2, seed=0):
    """Return unit Gaussians in `d` features, whose `centers` give the leading coordinates."""
    labels = np.arange(len(centers)).repeat(sizes)
    X = np.random.default_rng(seed).normal(size=(len(labels), d))
    X[:, : len(centers[0])] += np.array(centers)[labels]
    return X, labels


def list_pairs(table):
    return [(row["cluster"], row["other"]) for row in table]


def add_near_duplicates(X, labels, count):
    noise = np.random.default_rng(0).normal(0, 1e-3, (len(X) * count, X.shape[1]))
    return X.repeat(count, axis=0) + noise, labels.repeat(count)
