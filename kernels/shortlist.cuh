// The shortlist that tensor_nearest writes and measure_shortlist reads.
//
// For a row u and a centroid c, both centered, one product gives U.C for their rounded forms. Its
// error is at most |u - U| |C| + |u| |c - C| plus that of the arithmetic. Since 2 a b is at most
// a^2 / t + t b^2 for any t > 0, the error of |u|^2 + |c|^2 - 2 U.C is at most margin(u) +
// margin(c).
//
// A key is |c|^2 + offset(c) - margin(c) - 2 U.C. The true squared distance plus offset(c) thus
// lies between key + |u|^2 - margin(u), and that plus 2 (margin(u) + margin(c)).
#pragma once
#include "packed_rows.cuh"

constexpr int SUBLISTS = 8;  // for each row: one for each thread that holds some of its columns
constexpr int SUBLIST_LENGTH = 3;  // the smallest keys, in ascending order
constexpr float NO_KEY = 1e38f;
constexpr float TYPICAL_ROUNDING = 2e-4f;  // |u - U| / |u|, where the inequality above is tight
constexpr float UNDERFLOW_MARGIN = 1e-30f;

// `arithmetic_error` covers the accumulator's truncation and every float32 rounding.
__device__ inline float compute_margin(const RowTerms& terms, float offset,
                                       float arithmetic_error) {
  const float rounding =
      terms.squared_rounding / TYPICAL_ROUNDING + TYPICAL_ROUNDING * terms.squared_norm;
  return 1.002f * rounding + arithmetic_error * (terms.squared_norm + offset) + UNDERFLOW_MARGIN;
}
