// Types and helpers that every kernel shares. The launcher defines REAL, the type of the
// arithmetic, as float or double, and STORED, the type of the rows in memory.
#pragma once
#include "float16.cuh"

using Real = REAL;
using Stored = STORED;  // Real, or with float also Float16 or BFloat16
using Offset = long long;  // row index * feature_count exceeds 2^31 on ordinary data

constexpr int THREADS = 256;  // in every block
constexpr int WARP_LANES = 32;
constexpr unsigned FULL_WARP_MASK = 0xffffffffu;

__device__ inline Offset get_global_thread_index() {
  return Offset(blockIdx.x) * THREADS + threadIdx.x;
}

__device__ inline Offset divide_up(Offset count, Offset size) { return (count + size - 1) / size; }

// Returns the segment that holds `position`: the last i < segments with offsets[i] <= position.
__device__ inline Offset find_segment(const Offset* offsets, Offset segment_count,
                                      Offset position) {
  Offset low = 0, high = segment_count;
  while (high - low > 1) {
    const Offset middle = (low + high) / 2;
    if (offsets[middle] <= position) low = middle;
    else high = middle;
  }
  return low;
}

// A segment's positions go to its splits round-robin, so that loads are coalesced.
// A split holds positions first, first + step, ... below stop.
struct Split {
  Offset segment, first, step, stop;
};

__device__ inline Split find_split(const Offset* offsets, const Offset* split_offsets,
                                   Offset segment_count, Offset split) {
  const Offset segment = find_segment(split_offsets, segment_count, split);
  return {segment, offsets[segment] + split - split_offsets[segment],
          split_offsets[segment + 1] - split_offsets[segment], offsets[segment + 1]};
}

// Rows are read in chunks of 16 bytes, the widest load instruction.
constexpr int CHUNK = 16 / sizeof(Real);

struct __align__(16) Chunk {
  Real values[CHUNK];
};

// The same features in the type in which rows are stored, which may be narrower than Real.
template <class Value>
struct __align__(CHUNK * sizeof(Value)) StoredChunk {
  Value values[CHUNK];
};

__device__ __forceinline__ Real convert_to_real(Real value) { return value; }
__device__ __forceinline__ Real convert_to_real(Float16 value) {
  return from_half((unsigned short)value);
}
__device__ __forceinline__ Real convert_to_real(BFloat16 bits) {
  return __int_as_float(unsigned(bits) << 16);
}

template <class Value>
__device__ inline bool are_chunks_aligned(const Value* rows, int feature_count) {
  return reinterpret_cast<unsigned long long>(rows) % sizeof(StoredChunk<Value>) == 0 &&
         feature_count % CHUNK == 0;
}

// Reads the same chunk of several rows, with no branch between the loads, so that all are in flight
// at once. Features past the end read as zero, which adds nothing under any metric.
template <class Value, int COUNT>
__device__ __forceinline__ void load_chunks(Chunk (&chunks)[COUNT],
                                            const Value* const (&rows)[COUNT], int feature,
                                            int feature_count, bool is_aligned) {
  if (is_aligned && feature < feature_count) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const auto stored = *reinterpret_cast<const StoredChunk<Value>*>(rows[i] + feature);
#pragma unroll
      for (int f = 0; f < CHUNK; ++f) chunks[i].values[f] = convert_to_real(stored.values[f]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
#pragma unroll
      for (int f = 0; f < CHUNK; ++f)
        chunks[i].values[f] =
            feature + f < feature_count ? convert_to_real(rows[i][feature + f]) : Real(0);
  }
}

template <class Value>
__device__ __forceinline__ Chunk load_chunk(const Value* row, int feature, int feature_count,
                                            bool is_aligned) {
  const Value* rows[] = {row};
  Chunk chunks[1];
  load_chunks(chunks, rows, feature, feature_count, is_aligned);
  return chunks[0];
}

// Combines `value` over each run of `lane_count` lanes, a power of two. The whole warp must call
// it.
template <class Value, class Operation>
__device__ __forceinline__ Value reduce_lanes(Value value, int lane_count, Operation operation) {
#pragma unroll
  for (int lane_mask = lane_count / 2; lane_mask > 0; lane_mask /= 2)
    value = operation(value, __shfl_xor_sync(FULL_WARP_MASK, value, lane_mask));
  return value;
}

template <class Value>
__device__ __forceinline__ Value sum_lanes(Value value, int lane_count) {
  return reduce_lanes(value, lane_count, [](Value a, Value b) { return a + b; });
}

template <class Value>
__device__ __forceinline__ Value min_lanes(Value value, int lane_count) {
  return reduce_lanes(value, lane_count, [](Value a, Value b) { return b < a ? b : a; });
}

enum Reduction { SUM, MINIMUM, MAXIMUM };

__device__ inline double get_identity(int reduction) {
  const double infinity = __longlong_as_double(0x7ff0000000000000);
  return reduction == SUM ? 0.0 : reduction == MINIMUM ? infinity : -infinity;
}

template <class Value>
__device__ __forceinline__ Value combine(int reduction, Value a, Value b) {
  return reduction == SUM ? a + b : reduction == MINIMUM ? fmin(a, b) : fmax(a, b);
}
