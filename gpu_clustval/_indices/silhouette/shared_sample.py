"""The mean silhouettes of many labelings of the same rows, from one sample's distances.

Sampled query rows represent all rows, and sampled target rows each cluster. The moments give a
query's exact mean squared distance to a cluster, so its mean distance to the cluster's targets is
scaled by sqrt(exact / sampled mean square): a ratio estimator that removes most of the error. The
targets form two halves, whose difference estimates the rest.

On 400,000 embeddings this scores a labeling several times as fast as `compute_estimate`.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gpu_clustval._backends.arrays import get_namespace, move_to_same_device, to_host
from gpu_clustval._backends.base import Array
from gpu_clustval._backends.segments import split_evenly
from gpu_clustval._indices.silhouette.estimate import compute_estimate
from gpu_clustval._indices.silhouette.formula import compute_silhouette_coefficient
from gpu_clustval._statistics.sampling import gather_values, read_rows
from gpu_clustval._statistics.statistics import Statistics
from gpu_clustval._statistics.transforms import compute_squared_norms

HALF_WIDTH, CONFIDENCE = 1e-3, 0.95
N_TARGETS, MIN_TARGETS_PER_CLUSTER = 2048, 8  # in each half
# With fewer features, the mean squared distance predicts the mean distance poorly.
MIN_FEATURES = 32
# The normal quantile, and the expected count of rows that a sample can still miss, times the
# silhouette's range of 2.
Z_SCORE, UNSEEN_ROWS = 1.96, 2 * math.log(2 / (1 - CONFIDENCE))
# Of the distances to the centroid: 1 for a sphere, 1 + 2 / d for a Gaussian, more with outliers.
MAX_KURTOSIS = 1.2
# Relative to the centroid's squared norm. Below it, dot products cancel intra-cluster distances.
MIN_VARIANCE = 1e-3


class SharedSilhouetteEstimator:
    """`memory_limit` decides whether the distances are cached or recomputed, not which they are."""

    def __init__(self, stats: Statistics) -> None:
        clustering, n_queries = stats.clustering, math.ceil(3 * UNSEEN_ROWS / HALF_WIDTH)
        self._stats, size = stats, n_queries + 2 * N_TARGETS
        self._is_applicable = (
            clustering.metric.distance.kind == "euclidean"
            and clustering.weights is None
            and not clustering.rows.sparse
            and clustering.n_features >= MIN_FEATURES
            and 1.5 * size <= clustering.n_rows
            and stats.raw_geometry.transform.is_identity_for(clustering.dtype)
        )
        if self._is_applicable:
            drawn = stats.create_rng("shared sample").choice(clustering.n_rows, size, replace=False)
            self._query_indices = np.sort(drawn[:n_queries])
            self._target_indices = np.sort(drawn[n_queries:].reshape(2, N_TARGETS))
            self._cached_tiles: list[tuple[Array, list[Array]]] = []

    def estimate(self, stats: Statistics) -> tuple[float, float, float]:
        """Return the mean silhouette of a labeling, and the bounds of its confidence interval."""
        if self._is_applicable and (sampled := self._estimate_from_sample(stats)):
            score, half_width = sampled
            if half_width <= HALF_WIDTH:
                return score, score - half_width, score + half_width
        result = compute_estimate(stats, HALF_WIDTH, CONFIDENCE)
        return result.score, result.low, result.high

    @cached_property
    def _origin(self) -> Array:
        anchors, shifts = self._stats.raw_geometry.compute_unscaled_means()
        return anchors + shifts

    def _read_centered(self, indices: np.ndarray) -> Array:
        rows = self._stats.context.backend.asarray(read_rows(self._stats, indices, True).raw_rows)
        return (rows - self._origin).astype(self._stats.clustering.dtype)

    @cached_property
    def _targets(self) -> list[Array]:
        n_bytes = 24 * N_TARGETS * self._stats.clustering.n_features
        self._stats.context.memory.require_bytes(n_bytes, "the silhouette's sample")
        return [self._read_centered(half) for half in self._target_indices]

    def _iter_tiles(self) -> Iterator[tuple[Array, list[Array]]]:
        """Yield tiles of queries, each with its (targets, queries) distances for both halves."""
        if self._cached_tiles:
            yield from self._cached_tiles
            return
        clustering, context = self._stats.clustering, self._stats.context
        row_bytes = (2 * N_TARGETS + 4 * clustering.n_features) * clustering.dtype.itemsize
        n_queries = len(self._query_indices)
        tile_rows = context.memory.grant_bytes(0.25, n_queries * row_bytes) // row_bytes
        for span in split_evenly(0, n_queries, tile_rows):
            queries, distance = (
                self._read_centered(self._query_indices[span]),
                clustering.metric.distance,
            )
            distances = [
                context.backend.compute_distances(half, queries, distance) for half in self._targets
            ]
            if tile_rows >= n_queries:
                self._cached_tiles = [(queries, distances)]
            yield queries, distances

    def _estimate_from_sample(self, stats: Statistics) -> tuple[float, float] | None:
        """Return the mean and its half-width, or None if the clusters violate an assumption."""
        clustering, backend = stats.clustering, stats.context.backend
        k, dtype, geometry = clustering.n_clusters, clustering.dtype, stats.raw_geometry
        target_codes = [gather_values(clustering.codes, half) for half in self._target_indices]
        counts = np.stack([np.bincount(codes, minlength=k + 1)[:k] for codes in target_codes])
        if clustering.n_noise or counts.min() < MIN_TARGETS_PER_CLUSTER:
            return None
        if not geometry.transform.is_identity_for(dtype):
            return None
        anchors, shifts = geometry.compute_unscaled_means()
        centroids = (anchors - self._origin) + shifts
        squared_norms, variances = (
            compute_squared_norms(centroids),
            to_host(geometry.moments.variances),
        )
        if (variances <= MIN_VARIANCE * to_host(squared_norms)).any():
            return None
        if (stats.get_scatter().fourth_sums > MAX_KURTOSIS * clustering.sizes * variances**2).any():
            return None
        memberships = [
            backend.asarray(((np.arange(k)[:, None] == codes) / count[:, None]).astype(dtype))
            for codes, count in zip(target_codes, counts, strict=True)
        ]
        mean_norms = geometry.moments.variances + squared_norms
        query_codes, tiles = gather_values(clustering.codes, self._query_indices), []
        for queries, distances in self._iter_tiles():
            query_norms = compute_squared_norms(queries)
            exact = _compute_mean_squares(centroids, mean_norms, queries, query_norms)
            halves = []
            for weights, targets, half in zip(memberships, self._targets, distances, strict=True):
                sampled = _compute_mean_squares(
                    weights @ targets,
                    weights @ compute_squared_norms(targets),
                    queries,
                    query_norms,
                )
                halves.append((weights @ half) * backend.xp.sqrt(exact / sampled))
            codes, query_codes = np.split(query_codes, [len(queries)])
            tiles.append(
                [
                    _compute_values(means, codes, clustering.sizes)
                    for means in (*halves, sum(halves) / 2)
                ]
            )
        first, second, both = np.concatenate(tiles, axis=1)
        # The minimum of noisy means is biased low, twice as much in one half (the jackknife).
        bias = (first.mean() + second.mean()) / 2 - both.mean()
        errors = (bias, first.mean() - second.mean(), Z_SCORE * both.std() / math.sqrt(len(both)))
        return float(both.mean() - bias), math.hypot(*errors, UNSEEN_ROWS / len(both))


def _compute_mean_squares(
    means: Array, mean_norms: Array, queries: Array, query_norms: Array
) -> Array:
    """Return the (clusters, queries) mean squared distances, given squared norms."""
    products = means.astype(queries.dtype) @ queries.T
    squares = mean_norms[:, None].astype(np.float64) - 2 * products
    return (squares + query_norms).clip(1e-300)


def _compute_values(means: Array, codes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the queries' silhouettes, given their (clusters, queries) mean distances."""
    xp, assigned = get_namespace(means), move_to_same_device(codes, means)
    nearest = xp.where(xp.arange(len(sizes))[:, None] == assigned, np.inf, means).min(axis=0)
    # The exact mean square includes the query itself, and the intra-cluster mean must not.
    intra = to_host(means[assigned, xp.arange(len(codes))]) * np.sqrt(sizes / (sizes - 1))[codes]
    return compute_silhouette_coefficient(intra, to_host(nearest), True)
