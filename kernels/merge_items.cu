// Reduces the row results of one launch of a tile kernel into the output, in a fixed order.
//
// One thread for each item and query. Of the items that share their queries, the first in the
// launch does the work, so no two threads write to one address.
#include "work_list.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) merge_items(
    const double* __restrict__ row_partials,  // (items, TILE_QUERIES)
    Offset item_count, int reduction,
    const Offset* __restrict__ groups,        // (group_count,) of Group
    const Offset* __restrict__ item_offsets,  // (group_count + 1,)
    Offset group_count, Offset first_item, int split_targets, Offset column_pitch,
    double* __restrict__ out
) {
  const Offset index = get_global_thread_index() / TILE_QUERIES,
               query = get_global_thread_index() % TILE_QUERIES;
  if (index >= item_count) return;
  const Item item =
      find_item(groups, item_offsets, group_count, first_item + index, split_targets, column_pitch);
  if (query >= item.queries || (item.split > 0 && index >= item.query_tiles)) return;

  const Offset stop = min(item_count, index + (item.splits - item.split) * item.query_tiles);
  double result = out[item.row_output + query];
  for (Offset other = index; other < stop; other += item.query_tiles)
    result = combine(reduction, result, row_partials[other * TILE_QUERIES + query]);
  out[item.row_output + query] = result;
}
