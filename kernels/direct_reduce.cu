// For each query of a work list, the sum, minimum or maximum of its distances to a slice of
// targets. If column_output >= 0, also each target's sum over a tile of queries.
//
// One block for each item, a tile of targets at a time. No distance reaches global memory.
#include "direct_tile.cuh"

using Distances = Real[THREAD_ROWS][THREAD_COLUMNS];

// Shared memory for the 16 partial results of each row or column.
template <int LENGTH>
struct PartialSums {
  static constexpr int COUNT = 16;
  double table[COUNT][LENGTH + 1];  // the padding avoids bank conflicts

  // A tree reduction, which has a smaller rounding error than a sequential sum.
  template <int WIDTH = COUNT>
  __device__ __forceinline__ double reduce(int reduction, int index, int first = 0) const {
    if constexpr (WIDTH == 1) return table[first][index];
    else
      return combine(reduction, reduce<WIDTH / 2>(reduction, index, first),
                     reduce<WIDTH / 2>(reduction, index, first + WIDTH / 2));
  }
};

struct TilePartials {
  PartialSums<TILE_QUERIES> rows;
  PartialSums<TILE_TARGETS> columns;
};

// `weights` are factors in a sum, and core distances (lower limits) in a minimum or a maximum.
template <int REDUCTION>
__device__ __forceinline__ void store_row_partials(const Distances& distances, int targets,
                                           const double* weights, TilePartials& partials) {
  double* out = partials.rows.table[threadIdx.x % ROW_THREADS];
  if (weights) {
    double weight[THREAD_COLUMNS];
#pragma unroll
    for (int j = 0; j < THREAD_COLUMNS; ++j)
      weight[j] = weights[min(get_tile_column(j), targets - 1)];
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i) {
      double partial = get_identity(REDUCTION);
#pragma unroll
      for (int j = 0; j < THREAD_COLUMNS; ++j) {
        const double distance = distances[i][j];
        const double term = REDUCTION == SUM ? weight[j] * distance : fmax(weight[j], distance);
        if (get_tile_column(j) < targets) partial = combine(REDUCTION, partial, term);
      }
      out[get_tile_row(i)] = partial;
    }
  } else {
    // These few terms can stay in Real: most GPUs have low float64 throughput.
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i) {
      Real partial = get_identity(REDUCTION);
#pragma unroll
      for (int j = 0; j < THREAD_COLUMNS; ++j)
        if (get_tile_column(j) < targets) partial = combine(REDUCTION, partial, distances[i][j]);
      out[get_tile_row(i)] = partial;
    }
  }
}

__device__ __forceinline__ void store_column_partials(const Distances& distances, int queries,
                                              const double* weights, TilePartials& partials) {
#pragma unroll
  for (int j = 0; j < THREAD_COLUMNS; ++j) {
    double weighted = 0;
    Real unweighted = 0;
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
      if (get_tile_row(i) < queries) unweighted += distances[i][j];
    if (weights) {
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; ++i)
        if (get_tile_row(i) < queries) weighted += weights[get_tile_row(i)] * distances[i][j];
    }
    partials.columns.table[threadIdx.x / ROW_THREADS][get_tile_column(j)] =
        weights ? weighted : unweighted;
  }
}

// A compile-time SUM removes the select instructions from the common case.
__device__ __forceinline__ double reduce_row(const TilePartials& partials, int reduction, int row) {
  return reduction == SUM ? partials.rows.reduce(SUM, row) : partials.rows.reduce(reduction, row);
}

extern "C" __global__ void __launch_bounds__(THREADS, Metric::BLOCKS_PER_SM) direct_reduce(
    const Stored* __restrict__ queries,         // (any, feature_count)
    const Offset* __restrict__ query_rows,      // the row of each query, or null for identity
    const double* __restrict__ query_weights,   // for the column sums, or null
    const Stored* __restrict__ targets,         // (any, feature_count)
    const double* __restrict__ target_weights,  // or null
    int feature_count, double p, int reduction,
    const Offset* __restrict__ groups,          // (group_count,) of Group
    const Offset* __restrict__ item_offsets,    // (group_count + 1,)
    Offset group_count, Offset first_item, int split_targets, Offset column_pitch,
    double* __restrict__ row_partials,          // (blocks, TILE_QUERIES)
    double* __restrict__ column_partials        // (query tiles, column_pitch), or null
) {
  __shared__ union {
    Stage stage;
    TilePartials partials;
  } memory;
  __shared__ Offset query_offsets[TILE_QUERIES];
  // In shared memory, to leave the registers to the tile.
  __shared__ Item item;
  __shared__ double row_totals[TILE_QUERIES];

  if (threadIdx.x == 0)
    item = find_item(groups, item_offsets, group_count, first_item + blockIdx.x, split_targets,
                     column_pitch);
  __syncthreads();
  if (threadIdx.x < item.queries) {
    const Offset query = item.query_start + threadIdx.x;
    query_offsets[threadIdx.x] = (query_rows ? query_rows[query] : query) * feature_count;
    row_totals[threadIdx.x] = get_identity(reduction);
  }
  __syncthreads();
  const bool is_aligned =
      are_chunks_aligned(queries, feature_count) && are_chunks_aligned(targets, feature_count);

  // After each tile, the first TILE_QUERIES threads reduce a row each, and the next a column each.
  const int row = threadIdx.x, column = row - TILE_QUERIES;
  for (int first_target = 0; first_target < item.targets; first_target += TILE_TARGETS) {
    const int columns = min(int(item.targets) - first_target, TILE_TARGETS);
    Distances distances;
    compute_tile(
        memory.stage, [=](int row) { return queries + query_offsets[row]; }, item.queries,
        targets + (item.target_start + first_target) * feature_count, columns, feature_count,
        is_aligned, p, distances);

    const double* weights =
        target_weights ? target_weights + item.target_start + first_target : nullptr;
    if (reduction == SUM) store_row_partials<SUM>(distances, columns, weights, memory.partials);
    else if (reduction == MINIMUM)
      store_row_partials<MINIMUM>(distances, columns, weights, memory.partials);
    else store_row_partials<MAXIMUM>(distances, columns, weights, memory.partials);
    if (item.column_output >= 0)
      store_column_partials(distances, item.queries,
                    query_weights ? query_weights + item.query_start : nullptr, memory.partials);
    __syncthreads();  // the partials are written
    if (row < item.queries)
      row_totals[row] =
          combine(reduction, row_totals[row], reduce_row(memory.partials, reduction, row));
    if (item.column_output >= 0 && column >= 0 && column < columns)
      column_partials[item.column_output + first_target + column] =
          memory.partials.columns.reduce(SUM, column);
    __syncthreads();  // the partials have been read
  }
  if (row < item.queries) row_partials[Offset(blockIdx.x) * TILE_QUERIES + row] = row_totals[row];
}
