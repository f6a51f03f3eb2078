// The matrix of distances between two sets of rows. One block for each tile.
#include "direct_tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, Metric::BLOCKS_PER_SM) distances(
    const Stored* __restrict__ queries,  // (query_count, feature_count)
    const Stored* __restrict__ targets,  // (target_count, feature_count)
    Offset query_count, Offset target_count, int feature_count, double p, Offset first_tile,
    Real* __restrict__ out               // (query_count, target_count)
) {
  __shared__ Stage stage;
  const Offset tile = first_tile + blockIdx.x,
               column_tile_count = divide_up(target_count, TILE_TARGETS);
  const Offset query = tile / column_tile_count * TILE_QUERIES;
  const Offset target = tile % column_tile_count * TILE_TARGETS;
  const int row_count = min(query_count - query, Offset(TILE_QUERIES));
  const int column_count = min(target_count - target, Offset(TILE_TARGETS));
  const bool is_aligned =
      are_chunks_aligned(queries, feature_count) && are_chunks_aligned(targets, feature_count);

  Real values[THREAD_ROWS][THREAD_COLUMNS];
  compute_tile(
      stage, [=](int row) { return queries + (query + row) * feature_count; }, row_count,
      targets + target * feature_count, column_count, feature_count, is_aligned, p, values);

#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i)
#pragma unroll
    for (int j = 0; j < THREAD_COLUMNS; ++j)
      if (get_tile_row(i) < row_count && get_tile_column(j) < column_count)
        out[(query + get_tile_row(i)) * target_count + target + get_tile_column(j)] = values[i][j];
}
