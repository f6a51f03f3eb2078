"""Deduplication for the exact silhouette: equal rows of a cluster become one weighted row.

Equal rows have equal mean distances to every cluster, so the solvers need only one representative
of each group, with the group's total weight. The clusters' moments do not change. The formula is
then applied to every original row with its own weight, since a(i) depends on min(w(i), 1).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpu_clustval._backends.arrays import get_namespace
from gpu_clustval._backends.base import Array
from gpu_clustval._execution.blocks import Block
from gpu_clustval._execution.executor import LocalExecutor
from gpu_clustval._execution.partitions import LocalPartitions, Partitions
from gpu_clustval._indices.silhouette.formula import compute_block_values
from gpu_clustval._statistics.duplicates import group_equal_rows
from gpu_clustval._statistics.nearest_clusters import NearestClusters
from gpu_clustval._statistics.statistics import Statistics

# The prefilter runs only if its cost is at most this fraction of the solver's.
MAX_PREFILTER_OVERHEAD = 0.02
MIN_DUPLICATE_FRACTION = 0.01

# Costs, in array calls, in elementwise operations for each row, and in passes over the features.
PREFILTER_CALLS, PREFILTER_ROW_OPERATIONS = 20, 60
MERGE_CALLS, MERGE_ROW_OPERATIONS, MERGE_PASSES = 100, 300, 6

# Bytes for each row: at the peak of the search or the expansion, and while the solver runs.
PEAK_ROW_BYTES, RETAINED_ROW_BYTES = 96, 32
MAX_MEMORY_FRACTION = 0.3


@dataclass(frozen=True)
class Deduplication:
    """The rows of a call with duplicates merged, and the mapping back to all rows."""

    executor: LocalExecutor  # representatives have their groups' weights; other rows are noise
    sizes: np.ndarray  # the number of representatives in each cluster
    representative_indices: Array  # for each row, into the representatives sorted by cluster

    def compute_silhouettes(
        self, stats: Statistics, results: Sequence[NearestClusters]
    ) -> tuple[Array, Array]:
        """Return every row's value and neighbor, given each partition's solver result."""
        backend, executor = stats.context.backend, stats.executor
        joined, indices = NearestClusters.concatenate(results), self.representative_indices
        columns = joined.intra[indices], joined.nearest[indices], joined.neighbor[indices]
        expanded = NearestClusters(*columns, joined.tie_tolerance)
        weights = None if executor.weights is None else backend.asarray(executor.weights)
        block = Block(backend, 0, None, backend.asarray(executor.codes), weights, len(self.sizes))
        totals = stats.get_metric_geometry().moments.weights
        values, neighbors = compute_block_values(expanded, totals, block)
        return values, neighbors.astype(np.int32, copy=False)


def deduplicate_rows(stats: Statistics, partitions: Partitions) -> Deduplication | None:
    """Merge the equal rows within each partition's clusters, or return None if it saves no time."""
    executor, context, backend = stats.executor, stats.context, stats.context.backend
    n_rows, n_clusters = stats.clustering.n_rows, stats.clustering.n_clusters
    min_fraction = _estimate_break_even_fraction(stats, partitions)
    if (
        min_fraction >= 1
        or not (isinstance(executor, LocalExecutor) and isinstance(partitions, LocalPartitions))
        or stats.clustering.keep_sparse
        # A callable or a SciPy metric such as russellrao may be nonzero for equal rows.
        or stats.clustering.metric.distance.pairwise is not None
        or not context.memory.can_fit(MAX_MEMORY_FRACTION, PEAK_ROW_BYTES * n_rows)
    ):
        return None
    groupings = [
        group_equal_rows(
            backend, partition.points.rows, partition.compute_local_codes(), min_fraction
        )
        for partition in map(partitions.load, range(len(partitions.slices)))
    ]
    if all(grouping is None for grouping in groupings):
        return None

    xp, columns, distinct_count = backend.xp, [], 0
    for index, span in enumerate(partitions.slices):
        order, starts = groupings[index] or (xp.arange(span.stop - span.start),) * 2
        groupings[index] = None
        weights = partitions.gather_weights(span)
        columns.append(_merge_groups(order, starts, weights, distinct_count))
        distinct_count += len(starts)
    if distinct_count >= (1 - min_fraction) * partitions.offsets[-1]:
        return None
    is_representative, weights, indices = partitions.restore_row_order(
        columns, (np.False_, np.float64(0), np.int32(0))
    )
    codes = xp.where(is_representative, backend.asarray(executor.codes), n_clusters)
    context = replace(context, memory=context.memory.with_reserved(RETAINED_ROW_BYTES * n_rows))
    executor = replace(executor, context=context, codes=codes.astype(np.int32), weights=weights)
    return Deduplication(executor, executor.count_by_cluster(n_clusters), indices)


def _estimate_break_even_fraction(stats: Statistics, partitions: Partitions) -> float:
    """Return the fraction of duplicates above which merging saves time, or 1 to skip the search."""
    backend, clustering = stats.context.backend, stats.clustering
    hardware, n_features = backend.hardware, clustering.n_features
    n_rows, n_partitions = int(partitions.offsets[-1]), len(partitions.slices)

    def estimate_cost(calls: int, row_operations: int) -> float:
        element_cost = n_rows * row_operations * hardware.element_cost
        return n_partitions * calls * hardware.call_cost + element_cost

    kind = clustering.metric.distance.kind
    pair_count = n_rows**2 / 2
    if kind == "euclidean":  # pruning leaves each row the centroids and about two clusters
        pruned_count = n_rows * clustering.n_clusters / 2 + 2 * (clustering.sizes**2.0).sum()
        pair_count = min(pair_count, float(pruned_count))
    solver_cost = pair_count * backend.estimate_pair_cost(n_features, kind, partitions.dtype)
    # A single partition stays loaded for the solver. Several are each loaded once more.
    loading_operations = 0 if n_partitions == 1 else n_features
    prefilter_cost = estimate_cost(PREFILTER_CALLS, PREFILTER_ROW_OPERATIONS + loading_operations)
    if prefilter_cost > MAX_PREFILTER_OVERHEAD * solver_cost:
        return 1
    merge_cost = estimate_cost(MERGE_CALLS, MERGE_ROW_OPERATIONS + MERGE_PASSES * n_features)
    # Removing a fraction f of the rows saves about 2 f of the pairs.
    return max(MIN_DUPLICATE_FRACTION, merge_cost / (2 * solver_cost))


def _merge_groups(
    order: Array, starts: Array, weights: Array | None, first_index: int
) -> tuple[Array, Array, Array]:
    """Return whether each row is a representative, its merged weight, and its representative.

    The representatives are numbered from `first_index`, in the partition's row order.
    """
    xp, n_rows = get_namespace(order), len(order)
    groups = xp.searchsorted(starts, xp.arange(n_rows), side="right") - 1
    representatives = order[starts]
    is_representative = xp.zeros(n_rows, bool)
    is_representative[representatives] = True
    sizes = xp.diff(xp.concatenate([starts, xp.full(1, n_rows, starts.dtype)]))
    merged_weights = xp.zeros(n_rows)
    if weights is None:
        merged_weights[representatives] = sizes.astype(np.float64)
    else:
        # A segmented suffix sum by doubling. Atomics would not be deterministic, and differences
        # of one cumulative sum would lose the small weights.
        sums = weights[order]
        for level in range((int(sizes.max()) - 1).bit_length()):
            step = 1 << level
            sums[:-step] += xp.where(groups[step:] == groups[:-step], sums[step:], 0)
        merged_weights[representatives] = sums[starts]
    indices = xp.empty(n_rows, np.int32)
    ranks = is_representative.cumsum(dtype=np.int32) + (first_index - 1)
    indices[order] = ranks[representatives][groups]
    return is_representative, merged_weights, indices
