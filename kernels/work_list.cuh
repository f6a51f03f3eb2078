// How the tile kernels divide their work.
//
// The host lists groups: a slice of queries paired with a slice of targets. A group is split into
// items of TILE_QUERIES queries by `split_targets` targets, with one block for each item.
#pragma once
#include "common.cuh"

constexpr int TILE_QUERIES = 128;

// Mirrors GROUP in _backends/cuda/reductions/plan.py.
struct Group {
  Offset query_start, queries;
  Offset target_start, targets;
  Offset row_output;     // output index of the first query
  Offset column_output;  // output index of the first tile's first target, or -1 for no column sums
  Offset packed_query, packed_target;  // the first row of each side, in the tensor cores' copies
};

// A part of a group, with its position in that group.
struct Item : Group {
  Offset split, splits;
  Offset query_tiles;  // the item stride between consecutive splits of the same queries
};

// Consecutive items share their targets, which then stay in the L2 cache.
__device__ inline Item find_item(const Offset* groups, const Offset* item_offsets,
                                 Offset group_count, Offset index, int split_targets,
                                 Offset column_pitch) {
  const Offset group_index = find_segment(item_offsets, group_count, index);
  const Group group = reinterpret_cast<const Group*>(groups)[group_index];
  const Offset query_tiles = divide_up(group.queries, TILE_QUERIES);
  const Offset split = (index - item_offsets[group_index]) / query_tiles;
  const Offset tile = index - item_offsets[group_index] - split * query_tiles;
  const Offset query = tile * TILE_QUERIES, target = split * split_targets;
  return {{group.query_start + query, min(group.queries - query, Offset(TILE_QUERIES)),
           group.target_start + target, min(group.targets - target, Offset(split_targets)),
           group.row_output + query,
           group.column_output < 0 ? -1 : group.column_output + tile * column_pitch + target,
           group.packed_query + query, group.packed_target + target},
          split, divide_up(group.targets, split_targets), query_tiles};
}
