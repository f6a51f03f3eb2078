"""The overall score by its definition in docs/indices.md, from a full distance matrix."""

import math

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from scipy.special import xlogy


def compute_reference_overall(X, labels, metric="euclidean"):
    coverage, *terms = compute_reference_terms(X, labels, metric)
    return max(0, coverage * sum(terms))


def compute_reference_terms(X, labels, metric="euclidean"):
    """Return the coverage and the three terms. Duplicate rows must be few, with equal labels."""
    X, firsts, weights = np.unique(X, axis=0, return_index=True, return_counts=True)
    X, labels = X.astype(np.float64), np.asarray(labels)[firsts]
    distances = cdist(X, X, "cityblock" if metric == "manhattan" else metric)
    if metric in ("sqeuclidean", "cosine", "correlation"):
        distances = np.sqrt(np.abs(distances))
    np.fill_diagonal(distances, np.inf)
    count, ordered = min(10, math.isqrt(len(X) - 1)), np.sort(distances)

    def find_nearest(rank):
        return distances <= ordered[:, [rank - 1]] * (1 + 1e-9)

    neighbors = find_nearest(count)
    links = (neighbors & neighbors.T) | find_nearest(math.ceil(count / 5))
    cores = ordered[:, math.ceil(2 * count / 5) - 1]
    paths = np.maximum(distances, np.maximum.outer(cores, cores))
    np.fill_diagonal(paths, 0)
    for via in range(len(X)):
        paths = np.minimum(paths, np.maximum.outer(paths[:, via], paths[via]))
    dimension = 0
    if count == 10:
        dimension = (1 / np.arange(4, 10)).sum() / max(np.log(ordered[:, 9] / cores).mean(), 1e-9)
    blend = np.clip(dimension - 3, 0, 1)

    masks, rows = [labels == cluster for cluster in np.unique(labels[labels >= 0])], []
    for mask in masks:
        w = weights[mask]
        purity = np.average(neighbors[mask][:, mask].sum(1) / neighbors[mask].sum(1), weights=w)
        components = connected_components(links[mask][:, mask], directed=False)[1]
        cohesion = ((np.bincount(components, w) / w.sum()) ** 2).sum()
        separation = 0
        if mask.sum() > 1:
            a = paths[mask][:, mask] @ w / (w.sum() - w)
            means = [np.average(paths[mask][:, m], 1, weights[m]) for m in masks if m is not mask]
            b = np.min(means, axis=0)
            separation = np.average((b - a) / np.maximum(a, b), weights=w)
        rows.append((w.sum() / weights.sum(), purity, cohesion, separation))
    p, u, c, g = np.transpose(rows)
    q = p * (1 - u)  # the map equation's exit rates
    gain = (2 * xlogy(q, q) - xlogy(p + q, p + q) - xlogy(q, q.sum())) / p
    balance = np.minimum(1, (p @ u - p * u) / 0.05)
    community = c * ((1 - blend) * (u - p) + blend * 3 * gain / (16 * np.log(2)))
    terms = np.array([community, balance * (u - p) / (1 - p), balance * g]) / (3 + 2 * blend)
    return p.sum(), *(terms @ p / p.sum())
