// For each query, appends to its candidate list every target whose squared distance can be at most
// the query's limit. No product is stored.
//
// One block for each item. With one product, the lower bound of a squared distance is that of
// shortlist.cuh. With three, the float16 rounding drops out of the margin. The order within a list
// depends on the order of the atomics, but merge_neighbors sorts it.
#include "main_loop.cuh"
#include "shortlist.cuh"
#include "work_list.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) tensor_neighbors(
    const unsigned short* __restrict__ query_planes,  // these six come from pack_rows
    const float* __restrict__ query_terms, Offset packed_query_count,
    const unsigned short* __restrict__ target_planes,
    const float* __restrict__ target_terms, Offset packed_target_count,
    int feature_count, int product_count,        // 1, or 3 with the low parts
    float arithmetic_error,
    const float* __restrict__ limits,            // (queries,) squared; negative if unresolved
    const Offset* __restrict__ groups,           // (group_count,) of Group
    const Offset* __restrict__ item_offsets,     // (group_count + 1,)
    Offset group_count, Offset first_item, int split_targets,
    int capacity, int list_length,
    int* __restrict__ counts,                    // (queries,) may exceed the capacity
    int* __restrict__ candidates                 // (queries, list_length) indices of packed targets
) {
  const Item item =
      find_item(groups, item_offsets, group_count, first_item + blockIdx.x, split_targets, 0);
  const Offset query_start = item.query_start;
  const int target_start = item.target_start, target_count = item.targets;
  const bool has_low = product_count == 3;
  const auto compute_side_margin = [=](const RowTerms& terms) {
    return has_low ? arithmetic_error * terms.squared_norm + UNDERFLOW_MARGIN
                   : compute_margin(terms, 0, arithmetic_error);
  };

  float row_scales[THREAD_ROWS], max_keys[THREAD_ROWS];
#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i) {
    const Offset query = query_start + min(Offset(get_tile_row(i)), item.queries - 1);
    const RowTerms terms = load_terms(query_terms, query);
    const bool is_active = get_tile_row(i) < item.queries && limits[query] >= 0;
    row_scales[i] = -2 * terms.scale;
    max_keys[i] = is_active ? limits[query] - terms.squared_norm + compute_side_margin(terms)
                            : float(get_identity(MAXIMUM));
  }

  const auto load_column = [=](int index) -> Column {
    if (index >= target_count) return {NO_KEY, 0, 0, 0};
    const RowTerms terms = load_terms(target_terms, target_start + index);
    return {terms.squared_norm - compute_side_margin(terms), terms.scale, 0, 0};
  };

  const auto epilogue = [&](int tile, const Products& products, const Column* columns) {
    unsigned masks[THREAD_ROWS] = {};
#pragma unroll
    for (int j = 0; j < THREAD_COLUMNS; ++j) {
      const Column& column = columns[get_tile_column(j)];
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; ++i)
        if (products.get(i, j) * column.scale * row_scales[i] + column.constant < max_keys[i])
          masks[i] |= 1u << j;
    }
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i) {
      if (!masks[i]) continue;
      const Offset query = query_start + get_tile_row(i);
      int slot = atomicAdd(counts + query, __popc(masks[i]));
      for (; masks[i] && slot < capacity; masks[i] &= masks[i] - 1, ++slot)
        candidates[query * list_length + slot] =
            target_start + tile * TILE + get_tile_column(__ffs(masks[i]) - 1);
      if (masks[i]) max_keys[i] = get_identity(MAXIMUM);  // the list has overflowed
    }
  };
  multiply_tiles(
      {query_planes, packed_query_count, query_start, feature_count, has_low ? 0 : NO_LOW_TERM},
      {target_planes, packed_target_count, target_start, feature_count, has_low ? 1 : NO_LOW_TERM},
      product_count, divide_up(target_count, TILE), load_column, epilogue);
}
