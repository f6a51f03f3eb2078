// Sums of w * r and of w * r^2 over splits of clusters, where r is a row minus its anchor.
//
// One thread for each split and chunk of features, so a warp reads whole rows and needs no shared
// memory. segment_reduce then adds up the splits of each cluster.
#include "common.cuh"

constexpr int ROWS_IN_FLIGHT = 4;  // loads issued before the first is used, to cover their latency

extern "C" __global__ void __launch_bounds__(THREADS) label_sums(
    const Stored* __restrict__ rows,           // (n, feature_count)
    const Offset* __restrict__ order,          // row indices, sorted by cluster
    const double* __restrict__ weights,        // (n,), or null
    const double* __restrict__ anchors,        // (segment_count, feature_count)
    const Offset* __restrict__ offsets,        // (segment_count + 1,) into the order
    const Offset* __restrict__ split_offsets,  // (segment_count + 1,) into the splits
    Offset segment_count, int feature_count,
    double* __restrict__ sums,                 // (splits, feature_count)
    double* __restrict__ squares               // (splits, chunks)
) {
  const Offset thread = get_global_thread_index(), chunk_count = divide_up(feature_count, CHUNK);
  if (thread >= split_offsets[segment_count] * chunk_count) return;
  const Split split = find_split(offsets, split_offsets, segment_count, thread / chunk_count);
  const int feature = thread % chunk_count * CHUNK;
  const bool is_aligned = are_chunks_aligned(rows, feature_count);

  double anchor[CHUNK] = {}, sum[CHUNK] = {}, square = 0;
#pragma unroll
  for (int f = 0; f < CHUNK; ++f)
    if (feature + f < feature_count)
      anchor[f] = anchors[split.segment * feature_count + feature + f];

  for (Offset first = split.first; first < split.stop; first += ROWS_IN_FLIGHT * split.step) {
    const Stored* row[ROWS_IN_FLIGHT];
    double weight[ROWS_IN_FLIGHT];
    // Past the end, load the first row again: a branch here would serialize the loads.
#pragma unroll
    for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
      const Offset position = first + i * split.step;
      const Offset row_index = order[position < split.stop ? position : first];
      row[i] = rows + row_index * feature_count;
      weight[i] = weights ? weights[row_index] : 1.0;
    }
    Chunk chunk[ROWS_IN_FLIGHT];
    load_chunks(chunk, row, feature, feature_count, is_aligned);
#pragma unroll
    for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
      if (first + i * split.step >= split.stop) break;
      double norm = 0;
#pragma unroll
      for (int f = 0; f < CHUNK; ++f) {
        const double residual = chunk[i].values[f] - anchor[f];
        sum[f] += weight[i] * residual;
        norm += residual * residual;
      }
      square += weight[i] * norm;
    }
  }

#pragma unroll
  for (int f = 0; f < CHUNK; ++f)
    if (feature + f < feature_count)
      sums[thread / chunk_count * feature_count + feature + f] = sum[f];
  squares[thread] = square;
}
