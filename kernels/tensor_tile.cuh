// The tile of dot products that the main loop passes to an epilogue.
//
// A block holds 128 packed queries. Its two warpgroups take alternate tiles of 128 packed targets.
// A thread holds 4 rows by 32 columns of its warpgroup's tile, in the accumulator layout that wgmma
// and mma.sync share.
#pragma once
#include "packed_rows.cuh"

constexpr int TILE = 128;
constexpr int TILE_CHUNKS = TILE * PLANE_CHUNKS;  // one plane of a tile
constexpr int WARPGROUP_THREADS = 128, WARPGROUPS = THREADS / WARPGROUP_THREADS;
constexpr int THREAD_ROWS = 4, THREAD_COLUMNS = 32;
constexpr int ROW_LANES = 4;  // the adjacent lanes that share their rows

__device__ inline int get_lane() { return threadIdx.x % WARP_LANES; }
__device__ inline int get_warp_in_group() { return threadIdx.x % WARPGROUP_THREADS / WARP_LANES; }
__device__ inline int get_warpgroup() { return threadIdx.x / WARPGROUP_THREADS; }

// The index in the tile of this thread's row i, and of its column j.
__device__ inline int get_tile_row(int i) {
  return i / 2 * 64 + get_warp_in_group() * 16 + i % 2 * 8 + get_lane() / ROW_LANES;
}
__device__ inline int get_tile_column(int j) {
  return j / 2 * 8 + get_lane() % ROW_LANES * 2 + j % 2;
}

struct Products {
  float fragments[2][16][4];  // of 16 rows by 8 columns in a warp

  __device__ __forceinline__ float get(int i, int j) const {
    return fragments[i / 2][j / 2][i % 2 * 2 + j % 2];
  }
};

// What an epilogue needs of each column. The main loop stages it in shared memory.
struct __align__(16) Column {
  float constant, scale, root_weight, reference;
};

// One side of the product. The main loop adds up to three terms, each over all features. This side
// supplies its low parts to term number `low_term`, and its high parts to the others.
struct Operand {
  const Halves* first_row;
  Offset plane_stride;
  int plane_count, low_term;

  __device__ Operand(const unsigned short* planes, Offset packed_row_count, Offset packed_row,
                     int feature_count, int low_term)
      : first_row(reinterpret_cast<const Halves*>(planes) + packed_row * PLANE_CHUNKS),
        plane_stride(packed_row_count * PLANE_CHUNKS),
        plane_count(count_planes(feature_count)),
        low_term(low_term) {}

  // Returns the TILE_CHUNKS that step `step` of the main loop multiplies.
  __device__ __forceinline__ const Halves* get_address(int tile, int step) const {
    const int term = (step >= plane_count) + (step >= 2 * plane_count);
    const int plane = step - (term - (term == low_term)) * plane_count;
    return first_row + plane * plane_stride + Offset(tile) * TILE_CHUNKS;
  }
};

constexpr int NO_LOW_TERM = -1;

constexpr int SCRATCH_BYTES = 256;  // of shared memory, for the kernel's own use

extern __shared__ __align__(1024) unsigned char dynamic_shared[];
