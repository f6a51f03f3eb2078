// The one main loop of the tensor-core kernels, in the instructions that the target has.
//
//   multiply_tiles(queries, targets, term_count, tile_count, load_column, epilogue)
//
// calls `epilogue(tile, products, columns)` in each thread of the warpgroup that has the tile,
// where `columns[c]` is `load_column(tile * TILE + c)`. The whole block must call it, once, and
// with `tile_count` > 0. An epilogue may use warp operations, but no barrier.
#pragma once
#include "tensor_tile.cuh"

#ifdef WGMMA
#include "wgmma_loop.cuh"
#else
#include "mma_loop.cuh"
#endif

template <class Value>
__device__ inline Value& get_shared_scratch() {
  static_assert(sizeof(Value) <= SCRATCH_BYTES);
  return *reinterpret_cast<Value*>(reinterpret_cast<SharedMemory*>(dynamic_shared)->scratch);
}
