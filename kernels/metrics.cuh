// Each metric is the running state of one pair of rows. The launcher defines METRIC as its name.
//
//   add(x, y, p)              accumulates one feature
//   compensate()              is called every few features, to keep a float32 sum accurate
//   merge_lane(lane_mask, p)  accumulates the state of lane (this lane ^ lane_mask)
//   finish(feature_count, p)  returns the distance
#pragma once
#include "common.cuh"

// Kahan summation by blocks. compensate() adds `pending` to `total` and keeps the rounding error in
// `pending`, so the error does not grow with the term count. float64 needs no compensation.
struct TwoLevelSum {
  static constexpr int BLOCKS_PER_SM = 2;  // that the registers of a tile should allow
  Real total = 0, pending = 0;

  __device__ void compensate() {
    if (sizeof(Real) == sizeof(double)) return;
    const Real sum = total + pending;
    pending -= sum - total;
    total = sum;
  }
  __device__ void merge_lane(int lane_mask, double) {
    pending += __shfl_xor_sync(FULL_WARP_MASK, pending, lane_mask);
    if (sizeof(Real) == sizeof(float)) total += __shfl_xor_sync(FULL_WARP_MASK, total, lane_mask);
  }
  __device__ Real finish(int, double) const { return total + pending; }
};

struct SquaredEuclidean : TwoLevelSum {
  __device__ void add(Real x, Real y, double) { pending += (x - y) * (x - y); }
};

struct Euclidean : SquaredEuclidean {
  __device__ Real finish(int, double) const { return sqrt(total + pending); }
};

struct Manhattan : TwoLevelSum {
  __device__ void add(Real x, Real y, double) { pending += fabs(x - y); }
};

struct SquaredDot : TwoLevelSum {
  __device__ void add(Real x, Real y, double) { pending += x * y; }
  __device__ Real finish(int, double) const { return (total + pending) * (total + pending); }
};

struct Hamming : TwoLevelSum {
  __device__ void add(Real x, Real y, double) { pending += x != y ? Real(1) : Real(0); }
  __device__ Real finish(int feature_count, double) const {
    return (total + pending) / feature_count;
  }
};

struct Chebyshev {
  static constexpr int BLOCKS_PER_SM = 2;
  Real largest = 0;

  __device__ void add(Real x, Real y, double) { largest = fmax(largest, fabs(x - y)); }
  __device__ void compensate() {}
  __device__ void merge_lane(int lane_mask, double) {
    largest = fmax(largest, __shfl_xor_sync(FULL_WARP_MASK, largest, lane_mask));
  }
  __device__ Real finish(int, double) const { return largest; }
};

struct Jaccard {
  static constexpr int BLOCKS_PER_SM = 1;
  int mismatch_count = 0, union_count = 0;

  __device__ void add(Real x, Real y, double) {
    mismatch_count += (x != 0) ^ (y != 0);
    union_count += (x != 0) | (y != 0);
  }
  __device__ void compensate() {}
  __device__ void merge_lane(int lane_mask, double) {
    mismatch_count += __shfl_xor_sync(FULL_WARP_MASK, mismatch_count, lane_mask);
    union_count += __shfl_xor_sync(FULL_WARP_MASK, union_count, lane_mask);
  }
  __device__ Real finish(int, double) const { return Real(mismatch_count) / max(union_count, 1); }
};

// Holds the sum of (|difference| / largest)^p, which stays between 1 and d however large p is.
// The powers are called, not inlined: a tile has 128 of them in its inner loop.
struct Minkowski {
  static constexpr int BLOCKS_PER_SM = 1;
  Real largest = 0;
  double sum = 0;

  static __device__ __noinline__ double merge_scaled_sums(Real scale_a, double sum_a, Real scale_b,
                                                     double sum_b, Real p) {
    const bool is_a_larger = scale_a >= scale_b;
    const Real larger = is_a_larger ? scale_a : scale_b, smaller = is_a_larger ? scale_b : scale_a;
    const double factor = smaller == 0 ? Real(0) : pow(smaller / larger, p);
    return is_a_larger ? sum_a + sum_b * factor : sum_b + sum_a * factor;
  }
  static __device__ __noinline__ Real compute_root(double sum, double p) { return pow(sum, 1 / p); }

  __device__ void merge(Real scale, double scaled_sum, double p) {
    sum = merge_scaled_sums(largest, sum, scale, scaled_sum, p);
    largest = fmax(largest, scale);
  }
  __device__ void add(Real x, Real y, double p) { merge(fabs(x - y), 1, p); }
  __device__ void compensate() {}
  __device__ void merge_lane(int lane_mask, double p) {
    const Real scale = __shfl_xor_sync(FULL_WARP_MASK, largest, lane_mask);
    merge(scale, __shfl_xor_sync(FULL_WARP_MASK, sum, lane_mask), p);
  }
  __device__ Real finish(int, double p) const { return largest * compute_root(sum, p); }
};

// A row is (latitude, longitude) in radians, so one chunk holds all of it.
struct Haversine : TwoLevelSum {
  static constexpr int BLOCKS_PER_SM = 1;

  // In float64, because float32 loses half its digits near the antipode.
  static __device__ __noinline__ Real compute_angle(double latitude_a, double longitude_a,
                                            double latitude_b, double longitude_b) {
    const double latitude_term = sin((latitude_a - latitude_b) / 2);
    const double longitude_term = sin((longitude_a - longitude_b) / 2);
    const double haversine = latitude_term * latitude_term +
                             cos(latitude_a) * cos(latitude_b) * longitude_term * longitude_term;
    return 2 * asin(sqrt(fmin(fmax(haversine, 0.0), 1.0)));
  }
};

__device__ __forceinline__ void add_chunk(Haversine& pair, const Chunk& x, const Chunk& y, double) {
  pair.pending += Haversine::compute_angle(x.values[0], x.values[1], y.values[0], y.values[1]);
}

template <class Pair>
__device__ __forceinline__ void add_chunk(Pair& pair, const Chunk& x, const Chunk& y, double p) {
#pragma unroll
  for (int f = 0; f < CHUNK; ++f) pair.add(x.values[f], y.values[f], p);
}

// Merges over each run of `lane_count` lanes, a power of two. The whole warp must call it.
template <class Pair>
__device__ __forceinline__ void merge_lanes(Pair& pair, int lane_count, double p) {
  for (int lane_mask = lane_count / 2; lane_mask > 0; lane_mask /= 2) pair.merge_lane(lane_mask, p);
}

using Metric = METRIC;
