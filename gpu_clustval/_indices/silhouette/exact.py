"""Exact silhouettes under a metric that has no closed form.

The rows are sorted by cluster, a solver computes each row's a, b and neighbor, and `formula.py`
turns those into values. If the rows fill several partitions, `driver.py` runs the solvers.
`duplicates.py` first merges equal rows into weights, if that saves time.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from gpu_clustval._backends.arrays import to_dense
from gpu_clustval._backends.base import Array
from gpu_clustval._execution.blocks import PerRow
from gpu_clustval._execution.partitions import PartitionHandle
from gpu_clustval._indices.silhouette.driver import solve_partitions
from gpu_clustval._indices.silhouette.duplicates import deduplicate_rows
from gpu_clustval._indices.silhouette.formula import compute_row_values
from gpu_clustval._indices.silhouette.planner import (
    LONG_RUN_NOTICE,
    PRUNED_SOLVERS,
    Costs,
    Planner,
    Solver,
    choose_solver,
)
from gpu_clustval._indices.silhouette.solvers.bounds import build_bounds
from gpu_clustval._indices.silhouette.solvers.brute_force import solve_by_brute_force
from gpu_clustval._indices.silhouette.solvers.manhattan import Workspace, solve_by_prefix_sums
from gpu_clustval._indices.silhouette.solvers.pruned import solve_by_pruning
from gpu_clustval._inputs.options import create_rng
from gpu_clustval._statistics.nearest_clusters import NearestClusters
from gpu_clustval._statistics.sampling import draw_indices, read_rows
from gpu_clustval._statistics.statistics import Statistics

MAX_PROBED_ROWS, MIN_PROBED_ROWS = 200, 16


def compute_exact_silhouettes(stats: Statistics, forced: Solver | None = None) -> Sequence[PerRow]:
    """Return every row's value and neighbor code, on the backend.

    Tests override the planner with `forced`, so that small inputs reach every solver.
    """
    backend, clustering = stats.context.backend, stats.clustering
    is_sparse = clustering.keep_sparse
    distance, dtype = clustering.metric.distance, stats.get_metric_geometry().transform.dtype
    needs_float64 = not forced and dtype == np.float32 and _needs_float64(stats)
    allows_16_bits = distance.kind == "euclidean" and clustering.n_features > 1
    layout = replace(stats.build_layout(needs_float64), allows_16_bits=allows_16_bits)
    with ExitStack() as stack:
        partitions = stack.enter_context(closing(stats.executor.create_partitions(layout)))
        progress = stack.enter_context(stats.context.progress.track_stage("silhouette"))
        costs = Costs(backend, clustering.n_features, distance.kind, partitions.dtype)
        solver = forced or choose_solver(costs, layout.sizes, is_sparse, partitions)
        is_quadratic = solver not in ("prefix_sums", "columns")
        if deduplication := deduplicate_rows(stats, partitions) if is_quadratic else None:
            partitions.close()
            layout = replace(layout, sizes=deduplication.sizes)
            partitions = deduplication.executor.create_partitions(layout)
            stack.callback(partitions.close)
            solver = forced or choose_solver(costs, layout.sizes, is_sparse, partitions)
        progress = stats.context.progress.add_forecast(progress, *LONG_RUN_NOTICE)
        if (partition := partitions.load_if_single()) is None:
            planner = Planner(costs, layout.sizes, partitions.task_bytes, forced)
            results = solve_partitions(stats, partitions, planner, solver, progress)
        else:
            plan = None
            if solver in PRUNED_SOLVERS:
                planner = Planner(costs, layout.sizes, partitions.task_bytes, forced)
                plan = planner.plan_pruning(partition, build_bounds(stats))
            if plan:
                result = solve_by_pruning(backend, partition, plan, progress)
            elif solver == "prefix_sums":
                space = Workspace.from_partition(backend, partition, partitions.task_bytes)
                result = solve_by_prefix_sums(space, partition, partition, progress)[0]
            else:
                result = solve_by_brute_force(backend, distance, partition, partition, progress)[0]
            results = [(partition, result)]
        if deduplication:
            return deduplication.compute_silhouettes(stats, [result for _, result in results])
        values = [partitions.submit_task(_compute_partition_values, *pair) for pair in results]
        fill_values = np.float64(0), np.int32(clustering.n_clusters)
        return partitions.restore_row_order(values, fill_values)


def _compute_partition_values(
    handle: PartitionHandle, result: NearestClusters
) -> tuple[Array, Array]:
    partition = handle.load()
    totals = partition.totals[partition.compute_local_codes()]
    return compute_row_values(result, totals, partition.points.weights)


def _needs_float64(stats: Statistics) -> bool:
    """Return whether there are too few distinct rows for float32 rounding errors to average out."""
    clustering, context = stats.clustering, stats.context
    if not context.backend.float32_needs_averaging:
        return False
    if clustering.sizes.sum() <= MAX_PROBED_ROWS:
        return True
    row_bytes = 4 * clustering.n_features
    max_rows = context.memory.grant_bytes(1 / 8, MAX_PROBED_ROWS * row_bytes) // row_bytes
    indices = draw_indices(stats, max(MIN_PROBED_ROWS, max_rows), create_rng("probe"))
    rows = read_rows(stats, indices).raw_rows
    return 2 * len({hash(row.tobytes()) for row in to_dense(rows)}) < rows.shape[0]
