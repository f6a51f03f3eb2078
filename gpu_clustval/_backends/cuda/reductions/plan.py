"""Host-side planning: groups of tile work are split into items and launches.

kernels/work_list.cuh describes groups and items. Nothing here loops over clusters.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from gpu_clustval._backends.cuda.launcher import PROCESSOR_STEPS, divide_up
from gpu_clustval._backends.segments import compute_offsets, split_evenly

TILE_QUERIES = 128
TILE_TARGETS = 64  # of the direct kernels; the tensor cores' tile is square

_GROUP_FIELDS = (
    "query_start",
    "queries",
    "target_start",
    "targets",
    "row_output",
    "column_output",
    "packed_query",
    "packed_target",
)
GROUP = np.dtype([(field, np.int64) for field in _GROUP_FIELDS])

_ITEMS_PER_PROCESSOR = 32  # enough that the last wave of blocks leaves few multiprocessors idle
_MIN_ITEM_TARGETS = 256  # a block's fixed overhead is about the time of one tile


def round_up(count: Any, size: int) -> Any:
    return divide_up(count, size) * size


def make_groups(count: int, **fields: Any) -> np.ndarray:
    groups = np.zeros(count, GROUP)
    for field, values in fields.items():
        groups[field] = values
    return groups


def count_padded_pairs(queries: Any, targets: Any, tile_targets: int = TILE_TARGETS) -> Any:
    """Return the pairs that whole tiles cover."""
    return round_up(queries, TILE_QUERIES) * 1.0 * round_up(targets, tile_targets)


@dataclass(frozen=True)
class Schedule:
    split_targets: int
    item_offsets: np.ndarray  # (groups + 1,)
    launches: list[tuple[int, int, float]]  # the first item, the number of items, and their steps


def schedule_launches(
    groups: np.ndarray,
    pair_steps: float,
    processor_count: int,
    max_items: int,
    tile_targets: int = TILE_TARGETS,
    max_split_targets: float = np.inf,
) -> Schedule:
    """Split non-empty groups into items that occupy the GPU, and launches of bounded duration."""
    query_tiles = divide_up(groups["queries"], TILE_QUERIES)
    pairs = count_padded_pairs(groups["queries"], groups["targets"])
    occupancy_limit = max(
        pairs.sum() / processor_count / _ITEMS_PER_PROCESSOR / TILE_QUERIES, _MIN_ITEM_TARGETS
    )
    duration_limit = PROCESSOR_STEPS / _ITEMS_PER_PROCESSOR / TILE_QUERIES / pair_steps
    tile_count = int(min(occupancy_limit, duration_limit, max_split_targets)) // tile_targets
    split_targets = max(tile_count, 1) * tile_targets
    items = query_tiles * divide_up(groups["targets"], split_targets)
    item_offsets = compute_offsets(items)

    # A launch is bounded by time and by scratch memory. An item for each processor takes no
    # longer than one item does.
    group_steps = pairs * pair_steps
    time_loads = np.minimum(group_steps / PROCESSOR_STEPS, items) / processor_count
    load_offsets = np.append(0, np.maximum(time_loads, items / max_items).cumsum())
    loads = np.linspace(0, load_offsets[-1], int(load_offsets[-1]) + 2)
    boundaries = np.unique(np.rint(np.interp(loads, load_offsets, item_offsets)).astype(np.int64))
    steps = np.diff(np.interp(boundaries, item_offsets, np.append(0, group_steps.cumsum())))
    launches = [
        (first, stop - first, cost)
        for (first, stop), cost in zip(pairwise(boundaries.tolist()), steps.tolist(), strict=True)
    ]
    return Schedule(split_targets, item_offsets, launches)


def slice_segments(
    sizes: np.ndarray, max_rows: int
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Split consecutive segments into even slices of at most `max_rows` rows.

    Yields the segments that each slice touches, how many rows of each came before it, and how many
    it holds.
    """
    offsets = compute_offsets(sizes)
    for row_slice in split_evenly(0, int(offsets[-1]), max_rows):
        low, high = row_slice.start, row_slice.stop
        first = int(np.searchsorted(offsets, low, side="right")) - 1
        stop = int(np.searchsorted(offsets, high, side="left"))
        clipped = np.clip(offsets[first : stop + 1], low, high)
        yield slice(first, stop), clipped[:-1] - offsets[first:stop], np.diff(clipped)
