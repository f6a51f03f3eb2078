// The layout in which the tensor cores read rows.
//
// A row minus a center is scaled by a power of two, and each value is split as high + low in
// float16. A plane holds 64 features of every row, 128 bytes each. The planes of the high parts
// come first, and then, if they are stored, those of the low parts.
//
// In row r, the 16-byte chunk c is stored at index c ^ (r % 8). That is the 128-byte swizzle of
// wgmma, so a tile that starts at a multiple of 8 rows is one contiguous copy.
#pragma once
#include "common.cuh"
#include "ptx.cuh"

constexpr int PLANE_FEATURES = 64;
constexpr int PLANE_CHUNKS = 8;  // of one row, in units of Halves

// For the residual u = row - center.
struct __align__(16) RowTerms {
  float squared_norm;      // |u|^2
  float scale;             // u = scale * (high + low)
  float root_weight;       // the square root of the row's fraction of its segment's weight
  float squared_rounding;  // |u - scale * high|^2
};

__device__ inline int count_planes(int feature_count) {
  return divide_up(feature_count, PLANE_FEATURES);
}

__device__ inline RowTerms load_terms(const float* terms, Offset index) {
  return reinterpret_cast<const RowTerms*>(terms)[index];
}
