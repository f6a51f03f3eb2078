// The distance from each row to the centroid of its assigned cluster.
//
// A team of lanes divides the features of a split of SPLIT_ROWS rows. A centroid is high + low, and
// the kernel computes the distance from row - high to low. That doubles the precision of Real
// without float64 arithmetic, which has low throughput on most GPUs.
#include "metrics.cuh"

constexpr int SPLIT_ROWS = 4;
constexpr int BLOCKS_PER_SM = Metric::BLOCKS_PER_SM + 1;  // fewer registers than a tile kernel

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) centroid_distances(
    const Stored* __restrict__ rows,           // (n, feature_count)
    const Offset* __restrict__ order,          // row indices, sorted by cluster
    const Real* __restrict__ high,             // (segment_count, feature_count)
    const Real* __restrict__ low,              // (segment_count, feature_count)
    const Offset* __restrict__ offsets,        // (segment_count + 1,) into the order
    const Offset* __restrict__ split_offsets,  // (segment_count + 1,) into the splits, none empty
    Offset segment_count, int feature_count, int team_lanes, double p,
    double* __restrict__ out                   // same indexing as `order`
) {
  // Excess teams repeat the last split, since a shuffle needs the whole warp.
  const Offset team = get_global_thread_index() >> (__ffs(team_lanes) - 1),
               splits = split_offsets[segment_count];
  const Split split = find_split(offsets, split_offsets, segment_count, min(team, splits - 1));
  const int lane = threadIdx.x & (team_lanes - 1);
  const bool is_aligned = are_chunks_aligned(rows, feature_count) &&
                          are_chunks_aligned(high, feature_count) &&
                          are_chunks_aligned(low, feature_count);

  const Real* centroid[] = {high + split.segment * feature_count,
                            low + split.segment * feature_count};
  const Stored* row[SPLIT_ROWS];
#pragma unroll
  for (int i = 0; i < SPLIT_ROWS; ++i) {
    const Offset position = split.first + i * split.step;
    row[i] = rows + order[position < split.stop ? position : split.first] * feature_count;
  }

  Metric pairs[SPLIT_ROWS];
  for (int feature = lane * CHUNK; feature < feature_count; feature += team_lanes * CHUNK) {
    Chunk chunk[SPLIT_ROWS], terms[2];
    load_chunks(chunk, row, feature, feature_count, is_aligned);
    load_chunks(terms, centroid, feature, feature_count, is_aligned);
#pragma unroll
    for (int i = 0; i < SPLIT_ROWS; ++i) {
#pragma unroll
      for (int f = 0; f < CHUNK; ++f) chunk[i].values[f] -= terms[0].values[f];
      add_chunk(pairs[i], chunk[i], terms[1], p);
      pairs[i].compensate();
    }
  }

#pragma unroll
  for (int i = 0; i < SPLIT_ROWS; ++i) {
    merge_lanes(pairs[i], team_lanes, p);
    const Offset position = split.first + i * split.step;
    if (lane == 0 && team < splits && position < split.stop)
      out[position] = pairs[i].finish(feature_count, p);
  }
}
