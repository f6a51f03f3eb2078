// For each tile of packed rows r, and each of their two parts, an upper bound on the largest
// eigenvalue of the sum of w r r'. Also the tile's sum of w |r|^4.
//
// One block for each tile and part. That matrix has the eigenvalues of the tile's weighted Gram
// matrix G. The largest of n eigenvalues is at most their mean plus sqrt(n - 1) standard deviations
// (Wolkowicz and Styan, 1980), and those follow from the trace and the Frobenius norm of G.
#include "main_loop.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) tensor_spectra(
    const unsigned short* __restrict__ row_planes,  // these three come from pack_rows, with both
                                                    // parts
    const float* __restrict__ row_terms, Offset packed_row_count,
    const Offset* __restrict__ offsets,             // (segment_count + 1,) into the terms
    const Offset* __restrict__ packed_offsets,      // (segment_count + 1,) into the packed rows
    const Offset* __restrict__ tile_offsets,        // (segment_count + 1,) into the tiles
    Offset segment_count, int feature_count,
    double product_error,                           // of a dot product, as a fraction of |r| |r'|
    double* __restrict__ out                        // (tiles, 3): high parts, low parts, w |r|^4
) {
  const Offset tile = blockIdx.x / 2, segment = find_segment(tile_offsets, segment_count, tile);
  const Offset skipped = (tile - tile_offsets[segment]) * TILE, first = offsets[segment] + skipped;
  const int part = blockIdx.x % 2, count = min(offsets[segment + 1] - first, Offset(TILE));
  const auto load_column = [=](int index) -> Column {
    if (index >= count) return {};
    const RowTerms row = load_terms(row_terms, first + index);
    return {row.squared_norm, row.scale, row.root_weight, 0};
  };

  double sums[3] = {};  // the trace of G, its squared Frobenius norm, and w |r|^4
  const Operand rows{row_planes, packed_row_count, packed_offsets[segment] + skipped, feature_count,
                     part ? 0 : NO_LOW_TERM};
  multiply_tiles(rows, rows, 1, 1, load_column,
                 [&](int, const Products& products, const Column* columns) {
#pragma unroll
                   for (int i = 0; i < THREAD_ROWS; ++i) {
                     const Column row = columns[get_tile_row(i)];
                     float diagonal = 0,
                           squares = 0;  // without this row's factor, to stay in range
#pragma unroll
                     for (int j = 0; j < THREAD_COLUMNS; ++j) {
                       const Column& column = columns[get_tile_column(j)];
                       const float value = products.get(i, j) * column.scale * column.root_weight;
                       squares += value * value;
                       if (get_tile_column(j) == get_tile_row(i)) diagonal = value;
                     }
                     const double factor = double(row.scale) * row.root_weight;
                     const double weighted_norm = double(row.constant) * row.root_weight;
                     sums[0] += factor * diagonal;
                     sums[1] += factor * factor * squares;
                     sums[2] += weighted_norm * weighted_norm / ROW_LANES;
                   }
                 });

  auto& warp_sums = get_shared_scratch<double[THREADS / WARP_LANES][3]>();
#pragma unroll
  for (int k = 0; k < 3; ++k) {
    const double sum = sum_lanes(sums[k], WARP_LANES);
    if (get_lane() == 0) warp_sums[threadIdx.x / WARP_LANES][k] = sum;
  }
  __syncthreads();  // the warps' sums are written
  if (threadIdx.x) return;
#pragma unroll
  for (int k = 0; k < 3; ++k)
    sums[k] = warp_sums[0][k] + warp_sums[1][k] + warp_sums[2][k] + warp_sums[3][k];
  const double mean = sums[0] / count;
  const double variance = fmax(sums[1] / count * (1 + 1e-5) - mean * mean, 0.0);  // rounded up
  out[3 * tile + part] = mean + sqrt(variance * (count - 1)) + product_error * sums[0];
  if (part == 0) out[3 * tile + 2] = sums[2];
}
