// The main loop with mma.sync, for sm_75 and later.
//
// A stage is half a plane of the queries and of both warpgroups' targets. While one stage is
// multiplied, the next is copied.
#pragma once

constexpr int STAGE_CHUNKS = PLANE_CHUNKS / 2;

// Chunks are permuted so that the eight rows of a matrix lie in different banks.
struct StagedTile {
  Halves chunks[TILE][STAGE_CHUNKS];
  __device__ Halves* get_address(int row, int chunk) { return &chunks[row][chunk ^ row / 2 % 4]; }
};

struct SharedMemory {
  StagedTile stages[2][1 + WARPGROUPS];  // the queries, then each warpgroup's targets
  Column columns[2][WARPGROUPS][TILE];
  unsigned char scratch[SCRATCH_BYTES];
};
static_assert(sizeof(SharedMemory) <= 57 << 10, "mirrors MMA_SHARED_BYTES");

// This thread's part in copying one stage: the same chunk of two rows of each tile.
struct StageCopy {
  static constexpr int PASS_ROWS = THREADS / STAGE_CHUNKS, PASSES = TILE / PASS_ROWS;
  Copy copies[1 + WARPGROUPS][PASSES];

  static __device__ Halves* get_address(StagedTile& tile, int pass) {
    return tile.get_address(threadIdx.x / STAGE_CHUNKS + pass * PASS_ROWS,
                            threadIdx.x % STAGE_CHUNKS);
  }

  __device__ __forceinline__ void start(StagedTile* stage, const Operand& queries,
                                        const Operand& targets, int first_tile, int tile_count,
                                        int half_step) {
    const int row = threadIdx.x / STAGE_CHUNKS;
    const int chunk = half_step % 2 * STAGE_CHUNKS + threadIdx.x % STAGE_CHUNKS;
#pragma unroll
    for (int side = 0; side <= WARPGROUPS; ++side) {
      // A warpgroup with no tile left gets the last one again, and ignores it.
      const int tile = min(first_tile + side - 1, tile_count - 1);
      const Halves* source =
          side ? targets.get_address(tile, half_step / 2) : queries.get_address(0, half_step / 2);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass)
        copies[side][pass].start(
            get_address(stage[side], pass),
            source + (row + pass * PASS_ROWS) * PLANE_CHUNKS + (chunk ^ row % 8), side == 0);
    }
  }

  __device__ __forceinline__ void finish(StagedTile* stage) {
#pragma unroll
    for (int side = 0; side <= WARPGROUPS; ++side)
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass)
        copies[side][pass].finish(get_address(stage[side], pass));
    wait_for_copies();
  }
};

__device__ __forceinline__ void multiply_stage(StagedTile& queries, StagedTile& targets,
                                               Products& products) {
  const int lane = get_lane();
#pragma unroll
  for (int chunk = 0; chunk < STAGE_CHUNKS; chunk += 2) {
    unsigned a[2][4];
#pragma unroll
    for (int m = 0; m < 2; ++m)
      load_matrices(a[m], queries.get_address(64 * m + 16 * get_warp_in_group() + lane % 16,
                                              chunk + lane / 16));
#pragma unroll
    for (int n = 0; n < 16; n += 2) {
      unsigned b[4];
      load_matrices(b, targets.get_address(8 * (n + lane / 16) + lane % 8, chunk + lane / 8 % 2));
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        mma_16x8x16(products.fragments[m][n], a[m], b[0], b[1]);
        mma_16x8x16(products.fragments[m][n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

template <class LoadColumn, class Epilogue>
__device__ __forceinline__ void multiply_tiles(const Operand& queries, const Operand& targets,
                                               int term_count, int tile_count,
                                               LoadColumn load_column, Epilogue epilogue) {
  SharedMemory& memory = *reinterpret_cast<SharedMemory*>(dynamic_shared);
  const int half_steps = 2 * term_count * queries.plane_count, group = get_warpgroup();
  StageCopy first_copy;
  first_copy.start(memory.stages[0], queries, targets, 0, tile_count, 0);
  first_copy.finish(memory.stages[0]);

  for (int first_tile = 0; first_tile < tile_count; first_tile += WARPGROUPS) {
    const int tile = first_tile + group, column = threadIdx.x % WARPGROUP_THREADS;
    Column* columns = memory.columns[first_tile / WARPGROUPS % 2][group];
    columns[column] = load_column(tile * TILE + column);
    Products products = {};
#pragma unroll 1
    for (int half_step = 0; half_step < half_steps; ++half_step) {
      __syncthreads();  // the current stage is full, and the other is free
      StagedTile *current = memory.stages[half_step % 2], *next = memory.stages[1 - half_step % 2];
      const bool is_last = half_step + 1 == half_steps;
      StageCopy copy;
      copy.start(next, queries, targets, first_tile + is_last * WARPGROUPS, tile_count,
                 is_last ? 0 : half_step + 1);
      if (tile < tile_count) multiply_stage(current[0], current[1 + group], products);
      copy.finish(next);
    }
    if (tile < tile_count) epilogue(tile, products, columns);
  }
}
