"""Reference implementations of the backend's reductions, in extended precision if available."""

from itertools import pairwise

import numpy as np

from gpu_clustval._backends.base import REDUCTION_IDENTITIES

EXTENDED_DTYPE = np.longdouble
REDUCERS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def _compute_row_distances(x, rows, distance):
    differences = np.abs(rows - x)
    match distance.kind:
        case "sqeuclidean":
            return (differences**2).sum(axis=1)
        case "euclidean":
            return np.sqrt((differences**2).sum(axis=1))
        case "manhattan":
            return differences.sum(axis=1)
        case "chebyshev":
            return differences.max(axis=1)
        case "minkowski":
            scale = np.maximum(differences.max(axis=1), np.finfo(float).tiny)
            powers = (differences / scale[:, None]).astype(float) ** distance.p
            return scale * powers.sum(axis=1) ** (1 / distance.p)
        case "hamming":
            return (differences > 0).mean(axis=1)
        case "jaccard":
            in_either = ((rows != 0) | (x != 0)).sum(axis=1)
            return ((rows != 0) ^ (x != 0)).sum(axis=1) / np.maximum(in_either, 1)
        case "haversine":
            north, east = np.sin(differences.T / 2) ** 2
            return 2 * np.arcsin(np.sqrt(north + np.cos(x[0]) * np.cos(rows[:, 0]) * east))
        case "squared_dot":
            return (rows @ x) ** 2
    raise ValueError(distance.kind)


def compute_distances(a, b, distance):
    wide = np.float64 if a.dtype == np.float32 else EXTENDED_DTYPE
    rows = b.astype(wide)
    return np.array([_compute_row_distances(x, rows, distance) for x in a.astype(wide)]).reshape(
        len(a), len(b)
    )


def reduce_segments(values, offsets, reduction="sum"):
    reducer, initial = REDUCERS[reduction], REDUCTION_IDENTITIES[reduction]
    parts = [values[start:stop].astype(EXTENDED_DTYPE) for start, stop in pairwise(offsets)]
    return np.array([reducer.reduce(part, axis=0, initial=initial) for part in parts])


def reduce_to_all_clusters(queries, targets, distance, reduction="sum"):
    """Return (clusters, queries): each query's distances to each cluster, reduced."""
    tile = compute_distances(targets.rows, queries, distance)
    if targets.weights is not None:
        weights = targets.weights[:, None]
        tile = tile * weights if reduction == "sum" else np.maximum(tile, weights)
    return reduce_segments(tile, targets.offsets, reduction)


def reduce_to_clusters(queries, targets, work, distance, reduction="sum"):
    clusters = np.repeat(np.arange(len(targets.sizes)), np.diff(work.offsets))
    return reduce_to_all_clusters(queries, targets, distance, reduction)[clusters, work.rows]
