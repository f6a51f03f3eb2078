// A tile of 128 queries by 64 targets, by direct differences.
//
// The block stages 128 bytes of each row at a time in shared memory. Each thread keeps 8 x 4 pairs
// in registers, so 12 shared loads feed 256 float32 operations.
#pragma once
#include "metrics.cuh"
#include "work_list.cuh"

constexpr int TILE_TARGETS = 64;
constexpr int THREAD_ROWS = 8, THREAD_COLUMNS = 4;
constexpr int ROW_THREADS = TILE_TARGETS / THREAD_COLUMNS;
constexpr int STAGE_CHUNKS = 8;

struct Stage {
  // The padding chunk puts eight consecutive rows in different banks.
  Chunk queries[TILE_QUERIES][STAGE_CHUNKS + 1];
  Chunk targets[TILE_TARGETS][STAGE_CHUNKS + 1];
};

// A warp's rows are consecutive, so that it can skip a tile with few queries.
__device__ inline int get_tile_row(int i) { return threadIdx.x / ROW_THREADS * THREAD_ROWS + i; }
__device__ inline int get_tile_column(int j) {
  return threadIdx.x % ROW_THREADS + j * ROW_THREADS;
}

template <int ROWS, class RowAddress>
__device__ __forceinline__ void stage_rows(Chunk (&staged)[ROWS][STAGE_CHUNKS + 1], int count,
                                           RowAddress address, int first_feature, int feature_count,
                                           bool is_aligned) {
  constexpr int PASS_ROWS = THREADS / STAGE_CHUNKS;
  const int chunk = threadIdx.x % STAGE_CHUNKS, feature = first_feature + chunk * CHUNK;
  if (feature >= feature_count) return;
  // Two loads in flight. More would spill the tile's registers; a second block hides the latency.
#pragma unroll 1
  for (int row = threadIdx.x / STAGE_CHUNKS; row < count; row += 2 * PASS_ROWS) {
    const int other = row + PASS_ROWS;
    const Stored* rows[] = {address(row), address(min(other, count - 1))};
    Chunk loaded[2];
    load_chunks(loaded, rows, feature, feature_count, is_aligned);
    staged[row][chunk] = loaded[0];
    staged[other][chunk] = loaded[1];
  }
}

// Computes this thread's distances. Those past `queries` or `targets` are undefined. It ends on a
// barrier, after which the stage is free.
template <class QueryAddress>
__device__ __forceinline__ void compute_tile(Stage& stage, QueryAddress query_address, int queries,
                                             const Stored* first_target, int targets,
                                             int feature_count, bool is_aligned, double p,
                                             Real (&distances)[THREAD_ROWS][THREAD_COLUMNS]) {
  const auto target_address = [=](int row) { return first_target + Offset(row) * feature_count; };
  const bool has_rows = get_tile_row(0) < queries;
  Metric pairs[THREAD_ROWS][THREAD_COLUMNS];

  for (int first = 0; first < feature_count; first += STAGE_CHUNKS * CHUNK) {
    stage_rows(stage.queries, queries, query_address, first, feature_count, is_aligned);
    stage_rows(stage.targets, targets, target_address, first, feature_count, is_aligned);
    __syncthreads();  // the stage is full
    if (has_rows) {
      const int chunks = min(STAGE_CHUNKS, (feature_count - first + CHUNK - 1) / CHUNK);
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) {
        Chunk target[THREAD_COLUMNS];
#pragma unroll
        for (int j = 0; j < THREAD_COLUMNS; ++j)
          target[j] = stage.targets[get_tile_column(j)][chunk];
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; ++i) {
          const Chunk query = stage.queries[get_tile_row(i)][chunk];
#pragma unroll
          for (int j = 0; j < THREAD_COLUMNS; ++j) add_chunk(pairs[i][j], query, target[j], p);
        }
      }
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; ++i)
#pragma unroll
        for (int j = 0; j < THREAD_COLUMNS; ++j) pairs[i][j].compensate();
    }
    __syncthreads();  // the stage has been read
  }

#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i)
#pragma unroll
    for (int j = 0; j < THREAD_COLUMNS; ++j)
      distances[i][j] = has_rows ? pairs[i][j].finish(feature_count, p) : Real(0);
}
