"""The silhouette's formula, (b - a) / max(a, b)."""

from gpu_clustval._backends.arrays import get_namespace
from gpu_clustval._backends.base import Array
from gpu_clustval._execution.blocks import Block
from gpu_clustval._statistics.nearest_clusters import NearestClusters


def compute_silhouette_coefficient(a: Array, b: Array, is_defined: Array) -> Array:
    """Return (b - a) / max(a, b), and 0 where that is 0 / 0 or not `is_defined`."""
    xp = get_namespace(a)
    denominators = xp.maximum(a, b)
    return xp.where(is_defined, b - a, 0) / xp.where(denominators > 0, denominators, 1)


def compute_row_values(
    result: NearestClusters, totals: Array, weights: Array | None
) -> tuple[Array, Array]:
    """Return the rows' values and neighbors. `totals` is the weight of each row's cluster."""
    xp = get_namespace(totals)
    # `intra` includes the row itself, at distance 0, and a excludes it.
    others = totals - (1 if weights is None else xp.minimum(weights, 1))
    a = result.intra * (totals / xp.where(others > 0, others, 1))
    return compute_silhouette_coefficient(a, result.nearest, others > 0), result.neighbor


def compute_block_values(
    result: NearestClusters, totals: Array, block: Block
) -> tuple[Array, Array]:
    """Like `compute_row_values`, for a block that may contain noise. `totals` is per cluster."""
    xp, k = block.backend.xp, block.n_clusters
    totals = totals[xp.minimum(block.codes, k - 1)]
    values, neighbors = compute_row_values(result, totals, block.weights)
    scored = block.codes < k
    return xp.where(scored, values, 0), xp.where(scored, neighbors, k)
