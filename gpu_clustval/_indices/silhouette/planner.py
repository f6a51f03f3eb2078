"""Selection of the silhouette's solver, by a cost model and a pilot sample.

Costs are in the units of the backend's `Hardware`: float32 multiply-adds.
"""

import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._backends.base import Array, Backend
from gpu_clustval._backends.products import pack_rows
from gpu_clustval._execution.partition import Partition
from gpu_clustval._execution.partitions import Partitions
from gpu_clustval._indices.silhouette.solvers.bounds import Bounds, Candidates
from gpu_clustval._indices.silhouette.solvers.covariance_bounds import (
    add_covariance_bounds,
    assume_isotropy,
    estimate_covariance_cost,
    plan_ranks,
)
from gpu_clustval._indices.silhouette.solvers.manhattan import (
    Workspace,
    estimate_columns_cost,
    estimate_prefix_sums_cost,
)
from gpu_clustval._indices.silhouette.solvers.pruned import (
    PruningPlan,
    filter_by_factors,
    filter_by_moments,
    prefilter_rows,
)

# "columns" is prefix sums over all partitions, a few features at a time. "covariances" is for
# tests: the pruned solver with covariance bounds, regardless of their cost.
type Solver = Literal["brute_force", "prefix_sums", "columns", "pruned", "covariances"]
PRUNED_SOLVERS = ("pruned", "covariances")

# The subject and the advice of the message that announces a long computation.
LONG_RUN_NOTICE = (
    "The exact silhouette",
    "With tolerance=0.001 (in the command, --tolerance 0.001), silhouette, evaluate and compare "
    "score every row in linear time.",
)

MAX_PILOT_ROWS = 128
MAX_PILOT_CELLS = 1 << 21
# Elementwise passes over each (row, cluster) cell, each feature of a query, and each candidate.
PREFILTER_PASSES, QUERY_PASSES, CANDIDATE_PASSES = 6, 3, 400
PRUNING_CALLS = 400  # array calls, independent of the number of rows


@dataclass(frozen=True)
class Costs:
    """The cost model for one kind of distance on one backend."""

    backend: Backend
    n_features: int
    kind: str = "euclidean"
    dtype: Any = np.float64

    @property
    def pair_cost(self) -> float:
        return self.backend.estimate_pair_cost(self.n_features, self.kind, self.dtype)

    def _pad_sizes(self, sizes: np.ndarray) -> np.ndarray:
        tile_rows = self.backend.hardware.tile_rows
        return np.ceil(sizes / tile_rows) * tile_rows

    def estimate_queries(self, sizes: np.ndarray) -> np.ndarray:
        """Return the cost of one row's query to each cluster."""
        passes = QUERY_PASSES * self.n_features + CANDIDATE_PASSES
        return self._pad_sizes(sizes) * self.pair_cost + passes * self.backend.hardware.element_cost

    def estimate_brute_force(self, sizes: np.ndarray) -> float:
        reduction = PREFILTER_PASSES * 4 * self.backend.hardware.element_cost * len(sizes)
        row_cost = float(self._pad_sizes(sizes).sum()) * self.pair_cost / 2 + reduction
        return float(sizes.sum()) * row_cost

    def estimate_fixed_cost(self, sizes: np.ndarray) -> float:
        """Return the cost that pruning cannot avoid: the prefilter and the intra-cluster pairs."""
        hardware = self.backend.hardware
        cell = self.n_features * hardware.product_cost + PREFILTER_PASSES * hardware.element_cost
        is_symmetric = self.backend.has_own_memory | (sizes > hardware.max_cross_rows)
        intra = sizes * self.estimate_queries(sizes) / np.where(is_symmetric, 2, 1)
        calls = PRUNING_CALLS * hardware.call_cost
        return float(sizes.sum() * len(sizes) * cell + intra.sum()) + calls


def choose_solver(
    costs: Costs, sizes: np.ndarray, is_sparse: bool, partitions: Partitions
) -> Solver:
    """Return the cheapest solver for these cluster `sizes`. The pilot may still reject "pruned"."""
    if is_sparse or costs.kind not in ("euclidean", "manhattan"):
        return "brute_force"
    brute_force = costs.estimate_brute_force(sizes)
    if costs.kind == "euclidean" and costs.n_features > 1:  # in 1-D it equals Manhattan distance
        return "pruned" if costs.estimate_fixed_cost(sizes) < brute_force else "brute_force"
    # Assume unlimited memory first: measuring the free memory would double a small call's time.
    space = Workspace(costs.backend, costs.n_features, costs.dtype.itemsize, sys.maxsize)
    if brute_force < estimate_columns_cost(space, sizes):
        return "brute_force"
    space = space._replace(memory=partitions.task_bytes)
    prefix_sums = estimate_prefix_sums_cost(space, sizes, partitions.max_rows)
    estimates: dict[Solver, float] = {"prefix_sums": prefix_sums, "brute_force": brute_force}
    if memory := partitions.get_column_reader_bytes():
        estimates["columns"] = estimate_columns_cost(space._replace(memory=memory), sizes)
    return min(estimates, key=estimates.__getitem__)


class Pilot(NamedTuple):
    """Evenly spaced rows, prefiltered by the bounds from the moments alone."""

    rows: Array
    assigned: Array
    limits: Array
    row_cost: float  # of a row's queries to other clusters
    ranks: np.ndarray | None  # of the clusters' factors; None if covariances cannot save time


class Planner:
    """Plans the pruned solver for clusters of the given `sizes`, within `memory` bytes."""

    def __init__(self, costs: Costs, sizes: np.ndarray, memory: int, forced: Solver | None) -> None:
        self.costs, self.sizes, self.memory, self.forced = costs, sizes, memory, forced
        self.backend, self.n_rows = costs.backend, int(sizes.sum())
        self._projection_costs = replace(costs, kind="squared_dot")
        self._fixed_cost = costs.estimate_fixed_cost(sizes)
        # The cost of the queries to other clusters at which brute force becomes cheaper.
        budget = costs.estimate_brute_force(sizes) - self._fixed_cost
        self._query_budget = np.inf if forced else budget

    def plan_pruning(self, partition: Partition, bounds: Bounds) -> PruningPlan | None:
        """Return the plan for all rows in one partition, or None if brute force is cheaper."""
        rows = partition.points.rows[self.backend.xp.asarray(self.pilot_indices)]
        pilot = self.run_pilot(rows, bounds, self.memory)
        if pilot.ranks is None:
            return self.complete_plan(bounds, pilot.row_cost)
        bounds = add_covariance_bounds(self.backend, partition, bounds, pilot.ranks)
        plan = self.evaluate_factors(bounds, 0, pilot)
        return self.complete_plan(plan.bounds, plan.row_cost)

    def complete_plan(self, bounds: Bounds, row_cost: float) -> PruningPlan | None:
        """Add the fixed cost to the queries' `row_cost`. Return None if brute force is cheaper."""
        if self.n_rows * row_cost >= self._query_budget:
            return None
        return PruningPlan(bounds, row_cost + self._fixed_cost / self.n_rows, self.memory)

    def estimate_seconds(self, plan: PruningPlan | None) -> float:
        """Return the approximate single-threaded time of `plan`, or else of brute force."""
        hardware = self.backend.hardware
        cost = plan.row_cost * self.n_rows if plan else self.costs.estimate_brute_force(self.sizes)
        return cost / (hardware.batch_cost * hardware.thread_fraction)

    @cached_property
    def pilot_indices(self) -> np.ndarray:
        """The pilot's indices among the sorted rows."""
        row_bytes = 8 * self.costs.n_features
        max_rows = min(MAX_PILOT_CELLS // len(self.sizes), self.memory // row_bytes)
        count = min(self.n_rows, MAX_PILOT_ROWS, max(8, max_rows))
        return ((np.arange(count) + 0.5) * self.n_rows / count).astype(np.int64)

    def run_pilot(self, rows: Array, bounds: Bounds, factor_memory: int) -> Pilot:
        """Prefilter the rows at `pilot_indices`, and decide whether to compute covariances."""
        backend, sizes, n_rows, costs = self.backend, self.sizes, self.n_rows, self.costs
        assigned = backend.xp.asarray(sizes.cumsum().searchsorted(self.pilot_indices, side="right"))
        _, limits, candidates = prefilter_rows(backend, bounds, rows, assigned)
        query_costs = costs.estimate_queries(sizes)
        ratio = 1 if self.forced else min(costs.pair_cost / self._projection_costs.pair_cost, 1)
        ranks = plan_ranks(sizes, costs.n_features, factor_memory / 2 / costs.dtype.itemsize, ratio)
        setup_cost = estimate_covariance_cost(backend, sizes, ranks, costs.n_features)

        def estimate_row_cost(bounds: Bounds) -> float:
            remaining = filter_by_moments(backend, bounds, candidates, limits)
            return _sum_costs(query_costs, remaining) / len(rows)

        # Tighter bounds can only lower `row_cost`, so they run only if that could change the plan.
        row_cost = _sum_costs(query_costs, candidates) / len(rows)
        if n_rows * row_cost >= min(2 * setup_cost, self._query_budget):
            row_cost = estimate_row_cost(bounds)
        # Covariances may save nothing, so their best case must save twice their cost.
        max_cost = min(n_rows * row_cost - 2 * setup_cost, self._query_budget - setup_cost)
        is_worthwhile = self.forced == "covariances"
        if not self.forced and max_cost > 0 and 2 * setup_cost <= self._query_budget:
            best_case = assume_isotropy(bounds, sizes, ranks)
            is_worthwhile = n_rows * estimate_row_cost(best_case) <= max_cost
        return Pilot(rows, assigned, limits, row_cost, ranks if is_worthwhile else None)

    def evaluate_factors(self, bounds: Bounds, first: int, pilot: Pilot) -> PruningPlan:
        """Estimate the queries to the clusters from `first` on. Drop factors that save nothing."""
        backend, rows, limits = self.backend, pilot.rows, pilot.limits
        query_costs = self.costs.estimate_queries(self.sizes[first : first + len(bounds.sigma2)])
        candidates = prefilter_rows(backend, bounds, rows, pilot.assigned - first, limits)[2]
        filtered = filter_by_moments(backend, bounds, candidates, limits)
        packed = pack_rows(backend.xp, rows, bounds.center)
        cost = _sum_costs(query_costs, filter_by_factors(backend, bounds, filtered, limits, packed))
        if bounds.factors is not None:
            ranks = bounds.factors.sizes
            projection_costs = self._projection_costs.estimate_queries(ranks) * (ranks > 0)
            cost += _sum_costs(projection_costs, filtered)
        cost_without = _sum_costs(query_costs, candidates)
        if cost_without <= cost and not self.forced:
            bounds = replace(bounds, factors=None)
        return PruningPlan(bounds, min(cost, cost_without) / len(rows), self.memory)


def _sum_costs(cluster_costs: np.ndarray, candidates: Candidates) -> float:
    return float(cluster_costs[to_host(candidates.clusters)].sum())
