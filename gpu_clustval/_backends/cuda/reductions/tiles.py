"""Launching the tile kernels: a stored matrix of distances, and reductions over groups."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import get_arithmetic_dtype
from gpu_clustval._backends.base import (
    REDUCTION_IDENTITIES,
    Array,
    Distance,
    QueryList,
    Reduction,
    SortedRows,
)
from gpu_clustval._backends.cuda.costs import estimate_max_pair_steps
from gpu_clustval._backends.cuda.launcher import (
    PROCESSOR_STEPS,
    REDUCTION_CODES,
    THREADS,
    Launcher,
    divide_up,
)
from gpu_clustval._backends.cuda.reductions.plan import (
    TILE_QUERIES,
    TILE_TARGETS,
    make_groups,
    schedule_launches,
)
from gpu_clustval._backends.cuda.sources import Kernel

# Fractions of the scratch memory.
_ROW_PARTIALS_FRACTION = 1 / 8
COLUMN_PARTIALS_FRACTION = 3 / 4


@dataclass(frozen=True)
class TileOperands:
    """The rows that a list of groups refers to, and the reduction of their distances."""

    queries: Array
    targets: Array
    distance: Distance
    reduction: Reduction = "sum"
    query_rows: Array | None = None
    query_weights: Array | None = None
    target_weights: Array | None = None

    @property
    def feature_count(self) -> int:
        return self.targets.shape[1]


def _check_feature_counts(queries: Array, targets: Array) -> None:
    if queries.shape[1] != targets.shape[1]:
        raise ValueError(
            f"queries has {queries.shape[1]} features, targets has {targets.shape[1]}."
        )


def compute_distances(launcher: Launcher, a: Array, b: Array, distance: Distance) -> Array:
    _check_feature_counts(a, b)
    out = launcher.xp.empty((len(a), len(b)), get_arithmetic_dtype(a.dtype))
    tiles = divide_up(len(a), TILE_QUERIES) * divide_up(len(b), TILE_TARGETS)
    tile_steps = (
        TILE_QUERIES * TILE_TARGETS * estimate_max_pair_steps(a.shape[1], a.dtype, distance.kind)
    )
    max_tiles = max(int(PROCESSOR_STEPS / tile_steps), 1) * launcher.processor_count
    for first_tile in range(0, tiles, max_tiles):
        blocks = min(max_tiles, tiles - first_tile)
        launcher.launch(
            Kernel("distances", a.dtype, distance.kind),
            blocks,
            queries=a,
            targets=b,
            query_count=len(a),
            target_count=len(b),
            feature_count=a.shape[1],
            p=distance.p,
            first_tile=first_tile,
            out=out,
        )
        launcher.throttle_launches(blocks * tile_steps)
    return out


def reduce_groups(
    launcher: Launcher,
    operands: TileOperands,
    groups: np.ndarray,
    out: Array,
    column_partials: Array | None = None,
) -> None:
    """Reduce each group's rows into `out`, and write any column sums to `column_partials`."""
    _check_feature_counts(operands.queries, operands.targets)
    if len(groups) == 0:
        return
    xp, dtype = launcher.xp, operands.targets.dtype
    pair_steps = estimate_max_pair_steps(operands.feature_count, dtype, operands.distance.kind)
    plan = schedule_launches(
        groups,
        pair_steps,
        launcher.processor_count,
        max_items=max(
            int(launcher.scratch_bytes * _ROW_PARTIALS_FRACTION) // (8 * TILE_QUERIES), 1
        ),
    )
    group_table, item_offsets = launcher.upload_tables(groups.view(np.int64), plan.item_offsets)
    max_item_count = max(item_count for _, item_count, _ in plan.launches)
    reduction = REDUCTION_CODES[operands.reduction]
    work_list: dict[str, Any] = {
        "groups": group_table,
        "item_offsets": item_offsets,
        "group_count": len(groups),
        "split_targets": plan.split_targets,
        "column_pitch": 0 if column_partials is None else column_partials.shape[1],
        "row_partials": xp.empty((max_item_count, TILE_QUERIES), np.float64),
    }
    for first_item, item_count, steps in plan.launches:
        work_list["first_item"] = first_item
        launcher.launch(
            Kernel("direct_reduce", dtype, operands.distance.kind),
            item_count,
            query_weights=operands.query_weights,
            target_weights=operands.target_weights,
            p=operands.distance.p,
            reduction=reduction,
            queries=operands.queries,
            query_rows=operands.query_rows,
            targets=operands.targets,
            feature_count=operands.feature_count,
            column_partials=column_partials,
            **work_list,
        )
        launcher.launch(
            Kernel("merge_items"),
            divide_up(item_count * TILE_QUERIES, THREADS),
            item_count=item_count,
            reduction=reduction,
            out=out,
            **work_list,
        )
        launcher.throttle_launches(steps)


def reduce_to_clusters(
    launcher: Launcher,
    queries: Array,
    targets: SortedRows,
    work: QueryList,
    distance: Distance,
    reduction: Reduction,
) -> Array:
    """Return `Backend.reduce_to_clusters`, with one group for each cluster that has queries."""
    operands = TileOperands(
        queries, targets.rows, distance, reduction, work.rows, target_weights=targets.weights
    )
    n_queries = np.diff(work.offsets)
    clusters = np.flatnonzero((n_queries > 0) & (targets.sizes > 0))
    n_queries, sizes = n_queries[clusters], targets.sizes[clusters]
    groups = make_groups(
        len(clusters),
        query_start=work.offsets[clusters],
        queries=n_queries,
        target_start=targets.offsets[clusters],
        targets=sizes,
        row_output=work.offsets[clusters],
        column_output=-1,
    )
    out = launcher.xp.full(len(work.rows), REDUCTION_IDENTITIES[reduction], np.float64)
    reduce_groups(launcher, operands, groups, out)
    return out
