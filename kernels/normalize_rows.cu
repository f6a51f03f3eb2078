// Scales float32 or 16-bit rows to unit norm in float64.
//
// One warp for each row. The second read of a row comes from the cache.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) normalize_rows(
    const Stored* __restrict__ rows,    // (row_count, feature_count)
    Offset row_count, int feature_count,
    double* __restrict__ unit_rows,     // (row_count, feature_count)
    double* __restrict__ squared_norms  // (row_count,)
) {
  // Excess warps repeat the last row, and write the same values.
  const Offset index = min(get_global_thread_index() / WARP_LANES, row_count - 1);
  const Stored* row = rows + index * feature_count;
  const int lane = threadIdx.x % WARP_LANES;
  double squared_norm = 0;
#pragma unroll 4
  for (int feature = lane; feature < feature_count; feature += WARP_LANES) {
    const double value = convert_to_real(row[feature]);
    squared_norm += value * value;
  }
  squared_norm = sum_lanes(squared_norm, WARP_LANES);
  const double factor = 1 / sqrt(squared_norm);
#pragma unroll 4
  for (int feature = lane; feature < feature_count; feature += WARP_LANES)
    unit_rows[index * feature_count + feature] = convert_to_real(row[feature]) * factor;
  if (lane == 0) squared_norms[index] = squared_norm;
}
