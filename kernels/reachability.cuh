// The squared distances that DBCV is built on. Its kernels exist in float64 only.
#pragma once
#include "metrics.cuh"

static_assert(sizeof(Real) == sizeof(double), "ties are compared at 36 lane_mask");

// Returns x * y rounded to 36 bits by Veltkamp's splitting, as the CPU does, so that equal
// distances stay equal whatever order they were summed in. __dmul_rn is never fused with a sum.
__device__ __forceinline__ double round_product(double x, double y) {
  const double product = __dmul_rn(x, y), split = __dmul_rn(product, (1 << 17) + 1);
  return split - (split - product);
}

__device__ __forceinline__ double round_square(double distance, bool is_squared) {
  return round_product(distance, is_squared ? 1.0 : distance);
}
