"""Which clusters are pieces of one cluster, and which pairs only overlap.

Topics overlap without being the same, so the absence of a density minimum is not enough for a
merge. The pieces must also be isolated as a group in the single-linkage tree of the centroids.
"""

from typing import NamedTuple

import numpy as np

from gpu_clustval._engine import Dataset, compute_moments, get_namespace, to_host
from gpu_clustval._workflows.advice.batches import (
    RowBatch,
    center_rows,
    compute_norms,
    compute_squared_distances,
    dither_rows,
)
from gpu_clustval._workflows.advice.projections import build_group_masks, project_on_discriminants
from gpu_clustval._workflows.advice.samples import ClusterSampler
from gpu_clustval._workflows.advice.unimodality import MAX_VALLEY_DENSITY, GroupedLines

MIN_MERGE_SIZE, MAX_CONFUSABLE_PAIRS = 4, 64
_MAX_SAMPLE_ROWS = 200  # of each cluster in a pair
_N_GRAPH_NEIGHBORS, _N_CONFUSABLE_NEIGHBORS = 16, 3
_MIN_CONFUSION = 0.05
_MIN_ISOLATION_RATIO = 2.0
_MAX_GROUP_FRACTION = 0.9  # a few distant outliers would isolate all other clusters
# Ashman's D is 2.3 for the halves of a Gaussian and 2.9 for those of a box. Pieces of unequal size
# can have more, but then no density minimum.
_MAX_PIECE_SEPARATION, _MIN_PIECE_DENSITY = 3.5, 0.75
# A pair is curved if a linear classifier's error rate exceeds both of these: a constant, and a
# multiple of the nearest-neighbor classifier's.
_MAX_LINEAR_ERROR, _MAX_ERROR_RATIO = 0.05, 2.5


class CentroidGraph(NamedTuple):
    """The nearest centroids of each cluster with `MIN_MERGE_SIZE` rows, in scaled coordinates."""

    pairs: np.ndarray  # (clusters, neighbors, 2) codes, nearest first
    distances: np.ndarray  # (clusters, neighbors)
    variances: np.ndarray  # by code
    median_squared_distance: float = 0.0  # between a cluster and its nearest neighbor
    median_ward_cost: float = 0.0  # likewise

    @classmethod
    def from_dataset(cls, data: Dataset) -> "CentroidGraph":
        moments, codes = compute_moments(data), np.flatnonzero(data.sizes >= MIN_MERGE_SIZE)
        if len(codes) < 2:
            return cls(np.zeros((0, 1, 2), int), np.zeros((0, 1)), moments.scaled_variances)
        means = data.device.asarray(moments.scaled_means[codes])
        neighbors = data.device.find_neighbors(means, min(_N_GRAPH_NEIGHBORS + 1, len(codes)))
        nearest, distances = map(to_host, neighbors)
        # Among coincident centroids, a cluster need not be its own first neighbor.
        others = (codes[nearest] == codes[:, None]).argsort(axis=1, kind="stable")[:, :-1]
        nearest, distances = (np.take_along_axis(each, others, 1) for each in (nearest, distances))
        pairs = np.sort(np.stack(np.broadcast_arrays(codes[:, None], codes[nearest]), axis=2))
        squares = distances[:, 0] ** 2
        costs = squares / (1 / data.totals[pairs[:, 0]]).sum(axis=1)
        return cls(pairs, distances, moments.scaled_variances, *np.median([squares, costs], axis=1))

    def list_edges(self, n_neighbors: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct pairs among each cluster's `n_neighbors`, and their distances."""
        pairs = self.pairs[:, :n_neighbors].reshape(-1, 2)
        pairs, first = np.unique(pairs, axis=0, return_index=True)
        return pairs, self.distances[:, :n_neighbors].ravel()[first]


class PairTests(NamedTuple):
    """The results for each tested pair of codes."""

    pairs: np.ndarray
    densities: np.ndarray
    confusions: np.ndarray
    is_curved: np.ndarray  # neighbors separate the pair, but no hyperplane does
    is_merged: np.ndarray
    is_confusable: np.ndarray

    @classmethod
    def create_empty(cls) -> "PairTests":
        return cls(np.zeros((0, 2), int), *np.zeros((2, 0)), *np.zeros((3, 0), bool))


def compare_pairs(sampler: ClusterSampler, graph: CentroidGraph) -> PairTests:
    """Test the edges of the isolated groups, and the most similar pairs of neighbors."""
    data = sampler.data
    groups = _find_isolated_groups(data, graph)
    pairs, distances = graph.list_edges(_N_CONFUSABLE_NEIGHBORS)
    with np.errstate(all="ignore"):
        dissimilarities = (distances**2 / graph.variances[pairs].sum(axis=1)).astype(np.float32)
    similar = pairs[dissimilarities.argsort(kind="stable")[:MAX_CONFUSABLE_PAIRS]]
    pairs = np.unique(np.vstack([similar, *groups]), axis=0)

    statistics = np.full((5, len(pairs)), np.nan)
    for tests, batch, counts, _ in sampler.iter_batches(pairs, _MAX_SAMPLE_ROWS):
        row_weights = data.totals[pairs[tests]] / counts
        results = _measure_pairs(batch, counts[:, 0], row_weights[:, 1] / row_weights[:, 0])
        statistics[:, tests] = np.where(counts.min(axis=1) > 1, results, np.nan)
    densities, separations, linear_errors, confusions, radial_densities = statistics
    is_curved = linear_errors > _MAX_ERROR_RATIO * confusions
    is_curved |= radial_densities < MAX_VALLEY_DENSITY  # a shell around a core
    is_curved &= linear_errors > _MAX_LINEAR_ERROR
    is_cut = (separations <= _MAX_PIECE_SEPARATION) | (densities >= _MIN_PIECE_DENSITY)
    is_cut &= ~is_curved

    keys, is_merged = pairs @ [data.n_clusters, 1], np.zeros(len(pairs), bool)
    for edges in groups:
        positions = keys.searchsorted(edges @ [data.n_clusters, 1])
        is_merged[positions] |= is_cut[positions].all()
    first, second = find_connected_components(pairs[is_merged], data.n_clusters)[pairs.T]
    is_confusable = (densities >= MAX_VALLEY_DENSITY) & (confusions >= _MIN_CONFUSION) & ~is_curved
    is_confusable = (is_confusable | is_cut) & (first != second)
    return PairTests(pairs, densities, confusions, is_curved, is_merged, is_confusable)


def _find_isolated_groups(data: Dataset, graph: CentroidGraph) -> list[np.ndarray]:
    """Return the edges of each subtree that ends in one of Zahn's inconsistent edges.

    That edge is `_MIN_ISOLATION_RATIO` times as long as any within the subtree.
    """
    pairs, distances = graph.list_edges(_N_GRAPH_NEIGHBORS)
    # The sampling variance of two centroids inflates their squared distance.
    squares = distances**2 - (graph.variances / np.maximum(data.sizes - 1, 1))[pairs].sum(axis=1)
    edge_lengths, max_weight = np.sqrt(squares.clip(0)), _MAX_GROUP_FRACTION * data.totals.sum()
    components, groups = np.arange(data.n_clusters), []
    subtrees: list[list[int]] = [[] for _ in components]  # each one's edges, with the longest last
    order = squares.argsort(kind="stable")
    for edge, (first, second) in zip(order.tolist(), pairs[order].tolist(), strict=True):  # Kruskal
        if components[first] == components[second]:
            continue
        small, large = sorted(components[[first, second]], key=lambda root: len(subtrees[root]))
        for side in filter(None, (subtrees[small], subtrees[large])):
            is_isolated = edge_lengths[edge] > _MIN_ISOLATION_RATIO * edge_lengths[side[-1]]
            if is_isolated and data.totals[np.unique(pairs[side])].sum() <= max_weight:
                groups.append(pairs[side])
        components[small] = components[pairs[subtrees[small]]] = large
        subtrees[large] += [*subtrees[small], edge]
    return groups


def _measure_pairs(batch: RowBatch, first_counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each pair's density, Ashman's D, linear error rate, confusion and radial density.

    A test holds `first_counts` rows of one cluster, and then rows with relative `weights` of the
    other. The first three come from the better of the centroid line and Fisher's discriminant.
    """
    batch = center_rows(dither_rows(batch))
    xp, groups = get_namespace(batch.rows), build_group_masks(batch, first_counts)
    lines = [
        GroupedLines.from_masks(project_on_discriminants(batch, groups, fisher), groups)
        for fisher in (False, True)
    ]
    squares = compute_squared_distances(batch.rows, batch.rows)
    is_other_row = batch.mask[:, None] & ~xp.eye(squares.shape[1], dtype=bool)
    nearest = to_host(xp.where(is_other_row, squares, np.inf).argmin(axis=2))
    is_confused = (nearest < first_counts[:, None]) != groups[:, 0]
    return np.array(
        [
            np.minimum(*(each.compute_densities(weights) for each in lines)),
            np.maximum(*(each.compute_separations() for each in lines)),
            np.minimum(*(each.compute_threshold_errors() for each in lines)),
            ((groups & is_confused[:, None]).sum(axis=2) / groups.sum(axis=2)).mean(axis=1),
            GroupedLines.from_masks(to_host(compute_norms(batch.rows)), groups).compute_densities(),
        ]
    )


def find_connected_components(pairs: np.ndarray, k: int) -> np.ndarray:
    """Return a component index for each of `k` codes, in the graph with the edges `pairs`."""
    if not len(pairs):  # which avoids the imports
        return np.arange(k)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    return connected_components(coo_array((np.ones(len(pairs)), tuple(pairs.T)), (k, k)))[1]
