"""Exact silhouettes in a few passes: from the moments, or from a precomputed distance matrix."""

from collections.abc import Callable
from functools import partial

from gpu_clustval._backends.base import Array
from gpu_clustval._execution.blocks import Block
from gpu_clustval._indices.silhouette.formula import compute_block_values
from gpu_clustval._statistics.centroids import CentroidDistances
from gpu_clustval._statistics.clustering import Clustering
from gpu_clustval._statistics.geometry import compute_zero_vector_fractions
from gpu_clustval._statistics.nearest_clusters import TIE_TOLERANCES, NearestClusters
from gpu_clustval._statistics.precomputed import DistanceMatrix
from gpu_clustval._statistics.statistics import Statistics
from gpu_clustval._statistics.transforms import Transform, compute_squared_norms


def has_closed_form(clustering: Clustering) -> bool:
    """Return whether the exact values take only a few passes over the input."""
    return not clustering.metric.has_features or clustering.metric.distance.kind == "sqeuclidean"


def make_closed_form_scorer(stats: Statistics) -> Callable[[Block], tuple[Array, Array]]:
    """Return a picklable function that gives a block's values and neighbor codes."""
    backend, clustering = stats.context.backend, stats.clustering
    if not clustering.metric.has_features:
        return partial(_score_by_matrix, DistanceMatrix(stats), backend.asarray(clustering.totals))
    geometry = stats.get_metric_geometry(clustering.convention.zero_vectors_allowed)
    transform, moments = geometry.transform, geometry.moments
    variances, has_zero_vectors = moments.variances, False
    if transform.normalizes and transform.origin is None:
        # In these units a zero vector is at distance 2 from a unit vector, but its square gives 1.
        zero_fractions = compute_zero_vector_fractions(moments)
        variances, has_zero_vectors = variances + zero_fractions, bool(zero_fractions.any())
    centroids = geometry.means.prepare_distances(backend, clustering.metric.distance)
    return partial(
        _score_by_moments, transform, centroids, variances, moments.weights, has_zero_vectors
    )


def _score_by_matrix(matrix: DistanceMatrix, totals: Array, block: Block) -> tuple[Array, Array]:
    tiles = [
        NearestClusters.from_means(sums / totals, block.codes[tile], 0, TIE_TOLERANCES[sums.dtype])
        for tile, sums in matrix.reduce_by_cluster(block, "sum")
    ]
    return compute_block_values(NearestClusters.concatenate(tiles), totals, block)


def _score_by_moments(
    transform: Transform,
    centroids: CentroidDistances,
    variances: Array,
    totals: Array,
    has_zero_vectors: bool,
    block: Block,
) -> tuple[Array, Array]:
    """The mean squared distance to a cluster is that to its centroid, plus its variance."""
    rows = block.transform_rows(transform)
    result = centroids.find_nearest(rows, block.codes, variances)
    values, neighbors = compute_block_values(result, totals, block)
    if has_zero_vectors:  # a zero vector is equidistant from all rows, so a = b
        values = block.backend.xp.where(compute_squared_norms(rows) == 0, 0, values)
    return values, neighbors
