"""Runs the solvers over several partitions, and merges their results.

Each step is a function of one or two partitions. `partitions.submit_task` calls it immediately or
adds it to a Dask graph, so a step's result may only be passed to another step.
"""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import get_arithmetic_dtype, get_namespace
from gpu_clustval._backends.base import Array, Backend, Distance
from gpu_clustval._backends.products import pack_rows
from gpu_clustval._execution.partition import group_slices_by_cluster
from gpu_clustval._execution.partitions import PartitionHandle, Partitions
from gpu_clustval._execution.progress import ProgressCallback, ignore_progress, scale_progress
from gpu_clustval._indices.silhouette.planner import (
    LONG_RUN_NOTICE,
    PRUNED_SOLVERS,
    Planner,
    Solver,
)
from gpu_clustval._indices.silhouette.solvers.bounds import Bounds, build_bounds
from gpu_clustval._indices.silhouette.solvers.brute_force import (
    iterate_slice_pairs,
    solve_by_brute_force,
)
from gpu_clustval._indices.silhouette.solvers.covariance_bounds import add_covariance_bounds
from gpu_clustval._indices.silhouette.solvers.manhattan import (
    Workspace,
    solve_by_columns,
    solve_by_prefix_sums,
)
from gpu_clustval._indices.silhouette.solvers.pruned import (
    PruningPlan,
    compute_mean_distances,
    find_nearest_clusters,
    solve_by_pruning,
)
from gpu_clustval._statistics.centroids import split_into_product_tiles
from gpu_clustval._statistics.nearest_clusters import TIE_TOLERANCES, Accumulator, NearestClusters
from gpu_clustval._statistics.statistics import Statistics


def solve_partitions(
    stats: Statistics,
    partitions: Partitions,
    planner: Planner,
    solver: Solver,
    progress_callback: ProgressCallback,
) -> list[tuple[Any, Any]]:
    """Return each partition's handle and its rows' `NearestClusters`, as results of steps."""
    backend, run = planner.backend, partitions.submit_task
    slices, groups = partitions.slices, group_slices_by_cluster(partitions.slices)
    handles = [partitions.get_handle(i) for i in range(len(slices))]
    if solver == "columns":
        all_rows, columns = partitions.read_columns()
        memory = partitions.get_column_reader_bytes()
        space = Workspace(backend, stats.clustering.n_features, partitions.dtype.itemsize, memory)
        result = solve_by_columns(space, all_rows, columns, progress_callback)
        return [
            (all_rows.slice_rows(span), result.slice_rows(span.start, span.stop)) for span in slices
        ]
    fractions = [(span.stop - span.start) / slices[-1].stop for span in slices]
    progress_callback = ignore_progress if partitions.is_lazy else progress_callback
    accumulator = _StepAccumulator(groups, partitions)
    is_pruned = solver in PRUNED_SOLVERS
    plan, bounds = _plan_pruning(stats, planner, partitions) if is_pruned else (None, [])
    if partitions.is_lazy and solver != "prefix_sums":  # a graph reports no progress to extrapolate
        seconds = planner.estimate_seconds(plan) / partitions.n_workers
        stats.context.progress.announce_duration(seconds, *LONG_RUN_NOTICE)
    distance, row_cost = stats.clustering.metric.distance, plan.row_cost if plan else 0
    steps = _Steps(backend, distance, solver, partitions.task_bytes, row_cost)

    # All pairs of partitions; with pruning, only the pairs that share a cluster.
    for paired in [[group] for group in groups if len(group) > 1] if plan else [groups]:
        for i, j in iterate_slice_pairs(paired, paired):
            fraction = fractions[i] * fractions[j] * (1 if i == j else 2)
            progress = scale_progress(progress_callback, fraction)
            results = run(steps.solve_pair, handles[i], None if i == j else handles[j], progress)
            accumulator.add(i, j, run(getitem, results, 0))
            if i != j:
                accumulator.add(j, i, run(getitem, results, 1))

    # With pruning, a row is sent only to the partitions in which it has a candidate.
    group_ends = np.array([slices[group[0]].last for group in groups])
    for i, handle in enumerate(handles) if plan else []:
        assert plan is not None
        route = run(steps.route_rows, handle, plan.bounds, group_ends)
        progress = scale_progress(progress_callback, fractions[i] / len(groups))
        if [i] in groups:
            accumulator.add(i, i, run(steps.solve_within, handle, bounds[i], route, progress))
        for group_index, group in enumerate(groups):
            if i not in group:
                queries = run(steps.select_queries, handle, route, group_index)
                for j in group:
                    targets = handles[j], bounds[j] if len(group) == 1 else None
                    accumulator.add(i, j, run(steps.solve_other, queries, *targets))
                progress(1)
    return [(handle, accumulator.results.pop(i)) for i, handle in enumerate(handles)]


class _StepAccumulator(Accumulator):
    def __init__(self, groups: list[list[int]], partitions: Partitions) -> None:
        super().__init__(groups)
        self._partitions = partitions

    def combine(self, function: Callable[[Any, Any], NearestClusters], a: Any, b: Any) -> Any:
        return self._partitions.submit_task(function, a, b)


def _plan_pruning(
    stats: Statistics, planner: Planner, partitions: Partitions
) -> tuple[PruningPlan | None, list[Any]]:
    """Return the plan for all clusters, without factors, and each partition's own bounds."""
    backend, slices, run = planner.backend, partitions.slices, partitions.submit_task
    bounds, indices, pilot_rows = build_bounds(stats), planner.pilot_indices, []
    for i, span in enumerate(slices):
        inside = indices[(indices >= span.start) & (indices < span.stop)]
        if len(inside):
            pilot_rows.append(run(_take_rows, partitions.get_handle(i), inside - span.start))
    # Each Dask task holds only its own partition's factors.
    memory = partitions.task_bytes * (len(slices) if partitions.is_lazy else 1)
    rows = backend.xp.concatenate(partitions.fetch_results(pilot_rows))
    pilot = planner.run_pilot(rows, bounds, memory)
    local_bounds: list[Any] = [bounds[span.first : span.last] for span in slices]
    if pilot.ranks is None:
        return planner.complete_plan(bounds, pilot.row_cost), local_bounds

    plans, groups = [], group_slices_by_cluster(slices)
    for i, *others in groups:
        if not others:  # a cluster that spans several partitions gets no covariance
            handle, ranks = partitions.get_handle(i), pilot.ranks[slices[i].first : slices[i].last]
            local_bounds[i] = run(_add_covariances, backend, handle, local_bounds[i], ranks)
        plans.append(run(planner.evaluate_factors, local_bounds[i], slices[i].first, pilot))
    plans = partitions.persist_results(plans)
    for group, plan in zip(groups, plans, strict=True):
        local_bounds[group[0]] = run(attrgetter("bounds"), plan)
    summaries = [run(attrgetter("row_cost", "bounds.lam", "bounds.gamma"), plan) for plan in plans]
    costs, lam, gamma = zip(*partitions.fetch_results(summaries), strict=True)
    bounds = replace(bounds, lam=backend.xp.concatenate(lam), gamma=backend.xp.concatenate(gamma))
    return planner.complete_plan(bounds, sum(costs)), local_bounds


def _take_rows(handle: PartitionHandle, indices: np.ndarray) -> Array:
    rows = handle.load().points.rows
    return rows[get_namespace(rows).asarray(indices)]


def _add_covariances(
    backend: Backend, handle: PartitionHandle, bounds: Bounds, ranks: Array
) -> Bounds:
    return add_covariance_bounds(backend, handle.load(), bounds, ranks)


class _Route(NamedTuple):
    limits: Array  # an upper bound on each row's b^2
    rows: list[Array]  # for each group of partitions, the rows that have a candidate in it


class _Queries(NamedTuple):
    rows: Array  # indices into the source partition
    values: Array
    limits: Array


class _Steps(NamedTuple):
    """The steps on one or two partitions. Dask sends this object to the workers."""

    backend: Backend
    distance: Distance
    solver: Solver
    memory: int
    row_cost: float

    def solve_pair(
        self,
        left: PartitionHandle,
        right: PartitionHandle | None,
        progress_callback: ProgressCallback,
    ) -> tuple[NearestClusters, NearestClusters]:
        """Solve two partitions against each other, or `left` against itself."""
        a = left.load()
        b = a if right is None else right.load()
        if self.solver == "prefix_sums":
            space = Workspace.from_partition(self.backend, a, self.memory)
            return solve_by_prefix_sums(space, a, b, progress_callback)
        return solve_by_brute_force(self.backend, self.distance, a, b, progress_callback)

    def route_rows(
        self, handle: PartitionHandle, bounds: Bounds, group_ends: np.ndarray
    ) -> _Route | None:
        """Prefilter a partition's rows against all clusters. Return None for a single group."""
        if len(group_ends) == 1:
            return None
        partition, backend, xp = handle.load(), self.backend, self.backend.xp
        rows, ends = partition.points.rows, xp.asarray(group_ends)
        assigned = partition.compute_local_codes() + partition.first_code

        def route_tile(tile: slice) -> tuple[Array, Array]:
            packed = pack_rows(xp, rows[tile], bounds.center)
            _, limits, candidates = bounds.prefilter(packed, assigned[tile], None)
            mask = xp.zeros((len(ends), len(packed)), bool)
            mask[xp.searchsorted(ends, candidates.clusters, side="right"), candidates.rows] = True
            return limits, mask

        tiles = split_into_product_tiles(backend, rows, int(group_ends[-1]))
        limits, masks = zip(*backend.map(route_tile, tiles), strict=True)
        indices = [xp.flatnonzero(mask).astype(np.int32) for mask in xp.concatenate(masks, axis=1)]
        return _Route(xp.concatenate(limits), indices)

    def solve_within(
        self,
        handle: PartitionHandle,
        bounds: Bounds,
        route: _Route | None,
        progress_callback: ProgressCallback,
    ) -> NearestClusters:
        plan = PruningPlan(bounds, self.row_cost, self.memory)
        limits = None if route is None else route.limits
        return solve_by_pruning(self.backend, handle.load(), plan, progress_callback, limits)

    def select_queries(self, handle: PartitionHandle, route: _Route, group: int) -> _Queries:
        rows = route.rows[group]
        return _Queries(rows, handle.load().points.rows.take(rows, axis=0), route.limits[rows])

    def solve_other(
        self, queries: _Queries, handle: PartitionHandle, bounds: Bounds | None
    ) -> NearestClusters:
        """Solve another partition's rows. Without `bounds`, `handle` is a slice of one cluster."""
        backend, xp = self.backend, self.backend.xp
        rows, values, limits = queries
        tie_tolerance = TIE_TOLERANCES[get_arithmetic_dtype(values.dtype)]
        result = NearestClusters.create_empty(xp, len(rows), tie_tolerance)
        if len(rows) and bounds is not None:
            plan = PruningPlan(bounds, self.row_cost, self.memory)
            result = find_nearest_clusters(backend, handle.load(), plan, values, None, limits)
        elif len(rows):
            targets, pairs = handle.load(), (xp.arange(len(rows)), xp.zeros(len(rows), np.int64))
            result.nearest[:] = compute_mean_distances(backend, values, targets, *pairs)
            result.neighbor[:] = targets.first_code
        return replace(result, row_indices=rows)
