"""Scores query rows against their candidate clusters, without a sorted copy of the data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Array, Backend, Distance, QueryList, SortedRows
from gpu_clustval._backends.segments import split_evenly, split_into_tiles
from gpu_clustval._execution.blocks import Block
from gpu_clustval._indices.silhouette.formula import compute_row_values
from gpu_clustval._inputs.metrics import SQUARED_EUCLIDEAN
from gpu_clustval._statistics.centroids import CentroidDistances
from gpu_clustval._statistics.nearest_clusters import (
    TIE_TOLERANCES,
    NearestClusters,
    record_nearest,
)
from gpu_clustval._statistics.sampling import Sample, get_max_sample_size, read_rows
from gpu_clustval._statistics.statistics import Statistics
from gpu_clustval._statistics.transforms import Transform

BYTES_PER_PAIR = 160  # per (query, cluster) pair of a shortlist
MAX_SHORTLIST_BYTES = 1 << 29
ROUNDING_MARGIN = 1e-4  # covers the rounding error of the moments


class Shortlist(NamedTuple):
    """Pairs of a query and a cluster: the assigned one, and any that may be the nearest."""

    rows: Array
    clusters: Array
    factors: Array  # multiply each pair's sum of distances


@dataclass(frozen=True)
class Prefilter:
    """Shortlists clusters by the distance |u| to their centroids. With mu = |u|^2 + E|r|^2,

        max(|u|, min_ratio * sqrt(mu))  <=  mean distance  <=  min(sqrt(mu), |u| + E|r|)

    Without `min_ratios` the bounds are proven. They are Euclidean: under other metrics `radii` is
    None, and every cluster is a candidate.

    `centroids` and `variances` may have k more entries, for the clusters' coresets. A pair's factor
    is then sqrt(cluster's mu / coreset's mu).
    """

    backend: Backend
    n_clusters: int
    centroids: CentroidDistances | None = None
    variances: Array | None = None
    radii: Array | None = None
    min_ratios: Array | None = None

    @classmethod
    def from_moments(cls, stats: Statistics) -> "Prefilter":
        backend, clustering = stats.context.backend, stats.clustering
        if clustering.metric.distance.kind != "euclidean":
            return cls(backend, clustering.n_clusters)
        geometry = stats.get_metric_geometry()
        centroids = geometry.means.prepare_distances(backend, SQUARED_EUCLIDEAN.distance)
        radii = backend.asarray(stats.get_euclidean_scatter().sums / clustering.totals)
        return cls(backend, clustering.n_clusters, centroids, geometry.moments.variances, radii)

    def iterate_shortlists(
        self, queries: Array, assigned: Array, max_pairs: int
    ) -> Iterator[tuple[slice, Shortlist]]:
        """Yield consecutive slices of `queries`, each with a shortlist of about `max_pairs`."""
        xp = self.backend.xp
        if self.centroids is None:
            tiles = split_into_tiles(self.backend, len(assigned), 8 * self.n_clusters)
        else:
            tiles = self.centroids.split_rows(queries)
        start, n_pairs, pending = 0, 0, []
        for tile in tiles:
            shortlist = self._build_shortlist(queries[tile], assigned[tile])
            pending.append(shortlist._replace(rows=shortlist.rows + (tile.start - start)))
            n_pairs += len(shortlist.rows)
            if n_pairs >= max_pairs or tile is tiles[-1]:
                columns = map(xp.concatenate, zip(*pending, strict=True))
                yield slice(start, tile.stop), Shortlist(*columns)
                start, n_pairs, pending = tile.stop, 0, []

    def _build_shortlist(self, queries: Array, assigned: Array) -> Shortlist:
        xp, k = self.backend.xp, self.n_clusters
        if self.centroids is None:
            pairs = xp.arange(len(assigned) * k)
            return Shortlist(pairs // k, pairs % k, xp.ones(len(pairs)))
        squares = self.centroids.compute_distances(queries)
        mu = squares + self.variances
        if self.radii is None:
            pairs = xp.arange(len(assigned) * k)
        else:
            pairs = xp.flatnonzero(self._find_candidates(squares[:, :k], mu[:, :k], assigned))
        rows = pairs // k
        clusters = pairs - rows * k
        if mu.shape[1] == k:
            return Shortlist(rows, clusters, xp.ones(len(pairs)))
        cluster_mu, coreset_mu = mu[rows, clusters], mu[rows, clusters + k]
        factors = xp.sqrt(cluster_mu / xp.where(coreset_mu > 0, coreset_mu, 1))
        return Shortlist(rows, clusters, factors)

    def _find_candidates(self, squares: Array, mu: Array, assigned: Array) -> Array:
        xp, rows = self.backend.xp, self.backend.xp.arange(len(assigned))
        upper = xp.minimum(mu, (xp.sqrt(squares) + self.radii) ** 2)
        upper[rows, assigned] = np.inf
        lower = squares
        if self.min_ratios is not None:
            lower = xp.maximum(squares, mu * self.min_ratios**2)
        is_candidate = lower <= upper.min(axis=1, keepdims=True) * (1 + ROUNDING_MARGIN)
        is_candidate[rows, assigned] = True
        return is_candidate


type DistanceSummer = Callable[[Array, QueryList], Array]


class Scorer:
    """Computes rows' silhouettes by `sum_distances`. Dask sends this object to the workers."""

    def __init__(
        self, stats: Statistics, prefilter: Prefilter, sum_distances: DistanceSummer, max_bytes: int
    ) -> None:
        self.prefilter, self.sum_distances = prefilter, sum_distances
        self.max_pairs = max_bytes // BYTES_PER_PAIR
        self.transform = stats.get_metric_geometry().transform
        self.pairwise = stats.clustering.metric.distance.pairwise
        self.totals = stats.context.backend.asarray(stats.clustering.totals)

    def score_block(self, block: Block) -> tuple[Array, Array]:
        xp = block.backend.xp
        values, neighbors = xp.zeros(len(block.codes)), block.codes.astype(np.int32)
        scored = xp.flatnonzero(block.codes < block.n_clusters)
        if len(scored):
            values[scored], neighbors[scored] = self.score_subset(block, scored)
        return values, neighbors

    def score_subset(self, block: Block, rows: Array) -> tuple[Array, Array]:
        """Return the values and neighbors of the block's `rows`: one or more ascending indices."""
        if len(rows) == len(block.codes):
            return self._score_rows(block.raw_rows, block.codes, block.weights)
        weights = None if block.weights is None else block.weights[rows]
        return self._score_rows(block.take_rows(rows), block.codes[rows], weights)

    def score_sample(self, sample: Sample) -> tuple[Array, Array]:
        codes, weights = map(self.prefilter.backend.asarray, (sample.codes, sample.weights))
        return self._score_rows(sample.raw_rows, codes, weights)

    def _score_rows(self, raw_rows: Array, codes: Array, weights: Array) -> tuple[Array, Array]:
        """Return the values and neighbors of one or more rows that are not noise."""
        backend, xp = self.prefilter.backend, self.prefilter.backend.xp
        queries, assigned = self.transform.apply(backend, raw_rows), codes.astype(np.int64)
        results, tie_tolerance = [], TIE_TOLERANCES[self.transform.dtype]
        for span, shortlist in self.prefilter.iterate_shortlists(queries, assigned, self.max_pairs):
            order, offsets = backend.group_codes(shortlist.clusters, self.prefilter.n_clusters)
            rows, clusters, factors = (column[order] for column in shortlist)
            means = self.sum_distances(queries[span], QueryList(rows, offsets))
            means *= factors / self.totals[clusters]
            is_assigned = clusters == assigned[span][rows]
            intra, inter = xp.flatnonzero(is_assigned), xp.flatnonzero(~is_assigned)
            result = NearestClusters.create_empty(xp, span.stop - span.start, tie_tolerance)
            result.intra[rows[intra]] = means[intra]
            record_nearest(result, rows[inter], clusters[inter], means[inter], backend)
            results.append(result)
        result, totals = NearestClusters.concatenate(results), self.totals[assigned]
        if (pairwise := self.pairwise) is not None:
            # Some SciPy metrics, such as russellrao, are nonzero between a row and itself.
            self_distances = np.array([pairwise(row[None], row[None])[0, 0] for row in queries])
            self_distances *= 1 if weights is None else np.minimum(weights, 1)
            result = replace(result, intra=np.maximum(result.intra - self_distances / totals, 0))
        return compute_row_values(result, totals, weights)


def create_exact_scorer(stats: Statistics, min_ratios: Array | None = None) -> Scorer:
    """Return a scorer against all rows, which takes one pass per shortlist."""
    means, distance = stats.get_metric_geometry().means, stats.clustering.metric.distance
    centroids = (means.anchors + means.shifts).astype(means.transform.dtype)
    sum_block = partial(_sum_distances_to_block, means.transform, distance, centroids)

    def sum_distances(queries: Array, pairs: QueryList) -> Array:
        return stats.executor.reduce_blocks("exact rows", partial(sum_block, queries, pairs), add)

    prefilter = replace(Prefilter.from_moments(stats), min_ratios=min_ratios)
    max_bytes = stats.context.memory.grant_bytes(1 / 4, MAX_SHORTLIST_BYTES)
    return Scorer(stats, prefilter, sum_distances, max_bytes)


def _sum_distances_to_block(
    transform: Transform,
    distance: Distance,
    centroids: Array,
    queries: Array,
    pairs: QueryList,
    block: Block,
) -> Array:
    order, offsets = block.group_by_code()
    scored = order[: offsets[-2]]
    weights = None if block.weights is None else block.weights[scored]
    targets = SortedRows(block.transform_rows(transform)[scored], offsets[:-1], centroids, weights)
    return block.backend.reduce_to_clusters(queries, targets, pairs, distance)


def compute_exact_rows(stats: Statistics, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and neighbor codes of the distinct, non-noise rows at `indices`.

    Each batch of rows that fits in memory takes two passes.
    """
    values, neighbors = np.empty(len(indices)), np.empty(len(indices), np.int32)
    order, scorer = np.argsort(indices), create_exact_scorer(stats)
    for span in split_evenly(0, len(indices), get_max_sample_size(stats, 1 / 4)):
        subset = order[span]
        result = scorer.score_sample(read_rows(stats, indices[subset]))
        values[subset], neighbors[subset] = map(to_host, result)
    return values, neighbors
