"""Core distances and Prim's trees on the GPU, in memory that is linear in the rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from gpu_clustval._backends.base import DBCV_RULES, Array, Distance, TreeRules
from gpu_clustval._backends.cuda.costs import estimate_max_pair_steps
from gpu_clustval._backends.cuda.launcher import PROCESSOR_STEPS, THREADS, Launcher, divide_up
from gpu_clustval._backends.cuda.reductions.plan import TILE_QUERIES, TILE_TARGETS, round_up
from gpu_clustval._backends.cuda.sources import Kernel
from gpu_clustval._backends.segments import compute_offsets, compute_segment_ids

_BLOCKS_PER_PROCESSOR = 4  # resident at once on sm_75
_POWER_FEATURES = 32  # a pair's division and power cost as much as this many more features
_FIRST_LAUNCH_STEPS = 64  # of Prim's algorithm


def build_spanning_trees(
    launcher: Launcher,
    rows: Array,
    offsets: np.ndarray,
    distance: Distance,
    progress_callback: Callable[[float], None],
    rules: TreeRules = DBCV_RULES,
) -> tuple[Array, Array, Array]:
    """See `Backend.minimum_spanning_trees`. `rows` are sorted by cluster."""
    xp, sizes = launcher.xp, np.diff(offsets)
    by_size = np.argsort(-sizes, kind="stable")
    clusters = _Clusters(launcher, rows, distance, offsets[by_size], sizes[by_size])
    core_distances, edge_weights = xp.zeros(len(rows)), xp.full(len(rows), np.inf)
    parents = xp.asarray(offsets)[compute_segment_ids(offsets, xp)]
    edge_weights[xp.asarray(offsets[:-1][sizes > 0])] = 0
    n_pairs = float(sizes @ (2.0 * sizes - 1))
    exponent = rows.shape[1] * (2 if rules.squared_cores else 1)
    prim_launches = _run_prim(clusters, rules.lowest_parent, core_distances, parents, edge_weights)
    for stage in (_compute_core_distances(clusters, exponent, core_distances), prim_launches):
        for pairs, steps in stage:
            launcher.throttle_launches(steps)
            progress_callback(pairs / n_pairs)
    return core_distances, parents, edge_weights


@dataclass
class _Clusters:
    """The clusters by descending size, so that the unfinished ones are always a prefix."""

    launcher: Launcher
    rows: Array
    distance: Distance
    starts: np.ndarray
    sizes: np.ndarray

    def __post_init__(self) -> None:
        self._tables = self.launcher.upload_tables(self.starts, self.sizes)

    def get_sizes_above(self, count: int) -> np.ndarray:
        return self.sizes[self.sizes > count]

    def estimate_pair_steps(self, extra_features: int = 0) -> float:
        feature_count = self.rows.shape[1] + extra_features
        return estimate_max_pair_steps(feature_count, self.rows.dtype, self.distance.kind)

    def launch(self, name: str, blocks: int, **arguments: Any) -> None:
        is_squared = self.distance.kind == "euclidean"
        self.launcher.launch(
            Kernel(name, self.rows.dtype, "sqeuclidean" if is_squared else self.distance.kind),
            blocks,
            rows=self.rows,
            starts=self._tables[0],
            sizes=self._tables[1],
            feature_count=self.rows.shape[1],
            p=self.distance.p,
            is_squared=int(is_squared),
            **arguments,
        )


def _compute_core_distances(
    clusters: _Clusters, exponent: int, core_distances: Array
) -> Iterator[tuple[float, float]]:
    """Compute `core_distances`, and yield the pairs and the cost of each launch."""
    launcher = clusters.launcher
    target_steps = TILE_QUERIES * clusters.estimate_pair_steps(_POWER_FEATURES)
    slice_targets = round_up(
        int(PROCESSOR_STEPS / _BLOCKS_PER_PROCESSOR / target_steps) + 1, TILE_TARGETS
    )
    all_tile_offsets = compute_offsets(divide_up(clusters.sizes, TILE_QUERIES))
    (tile_table,) = launcher.upload_tables(all_tile_offsets)
    power_sums = launcher.xp.empty((len(core_distances), 2), np.float64)
    for first_target in range(0, int(clusters.sizes[0]), slice_targets):
        sizes = clusters.get_sizes_above(first_target)
        tile_offsets = all_tile_offsets[: len(sizes) + 1]
        targets = np.minimum(sizes - first_target, slice_targets)
        costs = np.diff(tile_offsets) * round_up(targets, TILE_TARGETS) * target_steps
        cost_offsets = np.append(0, costs.cumsum())
        count = int(cost_offsets[-1] / (PROCESSOR_STEPS * launcher.processor_count)) + 1
        boundaries = np.interp(
            np.linspace(0, cost_offsets[-1], count + 1), cost_offsets, tile_offsets
        )
        for first_tile, stop_tile in pairwise(np.rint(boundaries).astype(np.int64).tolist()):
            clusters.launch(
                "core_distances",
                stop_tile - first_tile,
                tile_offsets=tile_table,
                cluster_count=len(sizes),
                first_tile=first_tile,
                first_target=first_target,
                stop_target=first_target + slice_targets,
                exponent=exponent,
                power_sums=power_sums,
                out=core_distances,
            )
            yield float(sizes @ targets) / count, cost_offsets[-1] / count


def _run_prim(
    clusters: _Clusters,
    lowest_parent: bool,
    core_distances: Array,
    parents: Array,
    edge_weights: Array,
) -> Iterator[tuple[float, float]]:
    """Compute `parents` and `edge_weights`, and yield the pairs and the cost of each launch."""
    launcher, xp = clusters.launcher, clusters.launcher.xp
    max_blocks = _BLOCKS_PER_PROCESSOR * launcher.processor_count
    in_tree = xp.zeros(len(core_distances), np.int32)
    last_added_rows, steps_done, slices_done = xp.zeros((3, len(clusters.sizes)), np.int32)
    step, n_steps = 0, int(clusters.sizes[0]) - 1
    while step < n_steps:
        # Each time that `step` doubles, finished trees are dropped and the slices are replanned.
        sizes, stop = (
            clusters.get_sizes_above(step + 1),
            min(max(2 * step, _FIRST_LAUNCH_STEPS), n_steps),
        )
        slice_rows = round_up(divide_up(int(sizes.sum()), max_blocks), THREADS)
        slice_offsets = compute_offsets(divide_up(sizes, slice_rows))
        slices = int(slice_offsets[-1])
        # On an underused GPU, a step still takes as long as its longest slice.
        step_rows = max(round_up(sizes, THREADS).sum(), slice_rows * launcher.processor_count)
        step_cost = step_rows * clusters.estimate_pair_steps()
        span = max(int(PROCESSOR_STEPS * launcher.processor_count / step_cost), 1)
        plan = {
            "slice_offsets": launcher.upload_tables(slice_offsets)[0],
            "slice_lengths": xp.empty(slices, np.float64),
            "slice_nearest_rows": xp.empty(slices, np.int32),
        }
        first_steps = range(step, stop, span)
        counters = xp.zeros((len(first_steps), 1), np.int32)
        for first_step, task_counter in zip(first_steps, counters, strict=True):
            stop_step = min(first_step + span, stop)
            clusters.launch(
                "prim",
                min(slices, max_blocks),
                core_distances=core_distances,
                cluster_count=len(sizes),
                slice_rows=slice_rows,
                first_step=first_step,
                stop_step=stop_step,
                lowest_parent=int(lowest_parent),
                lengths=edge_weights,
                parents=parents,
                in_tree=in_tree,
                last_added_rows=last_added_rows,
                steps_done=steps_done,
                slices_done=slices_done,
                task_counter=task_counter,
                **plan,
            )
            steps_taken = np.clip(sizes - 1, first_step, stop_step) - first_step
            yield float(sizes @ steps_taken), step_cost * (stop_step - first_step)
        step = stop
