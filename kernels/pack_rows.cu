// Centers rows, and writes them in the layout of packed_rows.cuh.
//
// Eight lanes for each packed row, one 16-byte chunk of each plane for each lane. Packed rows
// between and after the segments are written as zeros, so that every tile can be read whole.
#include "packed_rows.cuh"

constexpr int LANE_FEATURES = PLANE_FEATURES / PLANE_CHUNKS;
constexpr int TOP_EXPONENT = 13;    // a row's largest value is scaled into [2^13, 2^14)
constexpr int MIN_EXPONENT = -100;  // keeps both powers of two finite for a row of zeros

__device__ inline float make_power_of_two(int exponent) {
  return __int_as_float((exponent + 127) << 23);
}

extern "C" __global__ void __launch_bounds__(THREADS) pack_rows(
    const Stored* __restrict__ rows,            // (any, feature_count)
    const Offset* __restrict__ row_indices,     // the row at each position, or null for identity
    const double* __restrict__ weights,         // by position, or null
    const double* __restrict__ totals,          // (segment_count,) of weight, or null for 1
    const Real* __restrict__ centers,           // segment s has centers + s * center_stride
    const Offset* __restrict__ offsets,         // (segment_count + 1,) into the positions
    const Offset* __restrict__ packed_offsets,  // (segment_count + 1,) into the packed rows
    Offset segment_count, int feature_count, int center_stride, int part_count,
    unsigned short* __restrict__ planes,        // (part_count, planes, blocks * 32, PLANE_FEATURES)
    float* __restrict__ terms                   // (positions,) of RowTerms
) {
  const Offset packed_row = get_global_thread_index() / PLANE_CHUNKS;
  const int lane = threadIdx.x % PLANE_CHUNKS, plane_count = count_planes(feature_count);
  const Offset segment = find_segment(packed_offsets, segment_count, packed_row);
  const Offset position = offsets[segment] + packed_row - packed_offsets[segment];
  const bool is_padding = position >= offsets[segment + 1];
  const Real* center = centers + segment * center_stride;
  const Stored* row = rows;
  if (!is_padding) row += (row_indices ? row_indices[position] : position) * feature_count;
  const int loaded_feature_count = is_padding ? 0 : feature_count;
  const bool is_aligned =
      are_chunks_aligned(rows, feature_count) && are_chunks_aligned(centers, feature_count);

  const auto load_residuals = [=](int plane, float(&residuals)[LANE_FEATURES]) {
#pragma unroll
    for (int first = 0; first < LANE_FEATURES; first += CHUNK) {
      const int feature = plane * PLANE_FEATURES + lane * LANE_FEATURES + first;
      const Chunk values = load_chunk(row, feature, loaded_feature_count, is_aligned);
      const Chunk origin = load_chunk(center, feature, loaded_feature_count, is_aligned);
#pragma unroll
      for (int f = 0; f < CHUNK; ++f) residuals[first + f] = values.values[f] - origin.values[f];
    }
  };

  float residuals[LANE_FEATURES], largest = 0;
  for (int plane = 0; plane < plane_count; ++plane) {
    load_residuals(plane, residuals);
#pragma unroll
    for (int f = 0; f < LANE_FEATURES; ++f) largest = fmax(largest, fabs(residuals[f]));
  }
  largest = reduce_lanes(largest, PLANE_CHUNKS, [](float a, float b) { return fmax(a, b); });
  const int shift = TOP_EXPONENT - max((__float_as_int(largest) >> 23) - 127, MIN_EXPONENT);

  const Offset plane_stride = Offset(gridDim.x) * THREADS;
  Halves* out =
      reinterpret_cast<Halves*>(planes) + packed_row * PLANE_CHUNKS + (lane ^ packed_row % 8);
  double squared_norm = 0;
  float squared_rounding = 0;
  for (int plane = 0; plane < plane_count; ++plane, out += plane_stride) {
    load_residuals(plane, residuals);
    Halves high = {}, low = {};
    float squares = 0;
#pragma unroll
    for (int f = 0; f < LANE_FEATURES; ++f) {
      const float value = residuals[f] * make_power_of_two(shift);
      const unsigned short rounded = to_half(value);
      const float remainder = value - from_half(rounded);
      high.pairs[f / 2] |= unsigned(rounded) << f % 2 * 16;
      low.pairs[f / 2] |= unsigned(to_half(remainder)) << f % 2 * 16;
      squares += value * value;
      squared_rounding += remainder * remainder;
    }
    out[0] = high;
    if (part_count == 2) out[plane_count * plane_stride] = low;
    squared_norm += squares;
  }
  squared_norm = sum_lanes(squared_norm, PLANE_CHUNKS);
  squared_rounding = sum_lanes(squared_rounding, PLANE_CHUNKS);

  if (lane == 0 && !is_padding) {
    const float scale = make_power_of_two(-shift);
    const double weight = weights ? weights[position] : 1.0;
    const double fraction = totals && weight > 0 ? weight / totals[segment] : weight;
    reinterpret_cast<RowTerms*>(terms)[position] = {
        float(squared_norm * scale * scale), scale, sqrt(float(fraction)),
        squared_rounding * scale * scale};
  }
}
