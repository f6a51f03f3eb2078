// Each row's all-points core distance: (mean of D^-e)^(-1/e) over the distances D to the other rows
// of its cluster, skipping zeros. e is `exponent`. Distances and the result are held as squares.
//
// One block for each tile of a cluster's rows. A launch processes one slice of each cluster's
// targets, and passes its sums to the next launch in `power_sums`.
#include "direct_tile.cuh"
#include "reachability.cuh"

// Returns x^exponent, given the square of x.
__device__ __forceinline__ double compute_power_of_root(double square, int exponent) {
  double result = exponent % 2 ? sqrt(square) : 1.0;
#pragma unroll 1
  for (exponent /= 2; exponent > 0; exponent /= 2, square *= square)
    if (exponent % 2) result *= square;
  return result;
}

// The sum of (minimum / D)^e, whose terms lie in (0, 1] for every e.
struct PowerSum {
  double minimum, sum;

  __device__ void merge(const PowerSum& other, int exponent) {
    if (other.sum == 0) return;
    const double ratio = fmin(minimum, other.minimum) / fmax(minimum, other.minimum);
    const double factor = compute_power_of_root(ratio, exponent);
    sum = minimum < other.minimum ? sum + other.sum * factor : other.sum + sum * factor;
    minimum = fmin(minimum, other.minimum);
  }
};

// Sums one row of a tile over the threads that share it. The whole warp must call it.
__device__ __forceinline__ PowerSum sum_row(const Real (&distances)[THREAD_COLUMNS],
                                            int column_count, int exponent, bool is_squared) {
  double squares[THREAD_COLUMNS];
  PowerSum row = {get_identity(MINIMUM), 0};
#pragma unroll
  for (int j = 0; j < THREAD_COLUMNS; ++j) {
    squares[j] = get_tile_column(j) < column_count ? round_square(distances[j], is_squared) : 0.0;
    if (squares[j] > 0) row.minimum = fmin(row.minimum, squares[j]);
  }
  for (int lane_mask = ROW_THREADS / 2; lane_mask > 0; lane_mask /= 2)
    row.minimum = fmin(row.minimum, __shfl_xor_sync(FULL_WARP_MASK, row.minimum, lane_mask));
#pragma unroll
  for (int j = 0; j < THREAD_COLUMNS; ++j)
    if (squares[j] > 0) row.sum += compute_power_of_root(row.minimum / squares[j], exponent);
  for (int lane_mask = ROW_THREADS / 2; lane_mask > 0; lane_mask /= 2)
    row.sum += __shfl_xor_sync(FULL_WARP_MASK, row.sum, lane_mask);
  return row;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) core_distances(
    const Real* __restrict__ rows,            // (n, feature_count), sorted by cluster
    const Offset* __restrict__ starts,        // (cluster_count,) into the rows
    const Offset* __restrict__ sizes,         // (cluster_count,) each above first_target
    const Offset* __restrict__ tile_offsets,  // (cluster_count + 1,) into the tiles
    Offset cluster_count, Offset first_tile,
    Offset first_target, Offset stop_target,  // counted from each cluster's first row
    int feature_count, double p, int is_squared, int exponent,
    double* __restrict__ power_sums,          // (n, 2), between launches
    double* __restrict__ out                  // (n,) written with a cluster's last targets
) {
  __shared__ Stage stage;
  const Offset tile = first_tile + blockIdx.x,
               cluster = find_segment(tile_offsets, cluster_count, tile);
  const Offset first = starts[cluster], size = sizes[cluster], stop = min(stop_target, size);
  const Offset query = first + (tile - tile_offsets[cluster]) * TILE_QUERIES;
  const int query_count = min(first + size - query, Offset(TILE_QUERIES));
  const bool is_aligned = are_chunks_aligned(rows, feature_count);

  // Of the threads that share rows, the i-th accumulates the sum of the i-th row.
  const int owned_row = threadIdx.x % ROW_THREADS;
  const bool owns_row = owned_row < THREAD_ROWS && get_tile_row(owned_row) < query_count;
  const Offset row = query + get_tile_row(owned_row);
  PowerSum total = {get_identity(MINIMUM), 0};
  if (owns_row && first_target > 0) total = {power_sums[2 * row], power_sums[2 * row + 1]};

  const int warp_first_row = threadIdx.x / WARP_LANES * (WARP_LANES / ROW_THREADS) * THREAD_ROWS;
  for (Offset target = first_target; target < stop; target += TILE_TARGETS) {
    const int column_count = min(stop - target, Offset(TILE_TARGETS));
    Real distances[THREAD_ROWS][THREAD_COLUMNS];
    compute_tile(
        stage, [=](int i) { return rows + (query + i) * feature_count; }, query_count,
        rows + (first + target) * feature_count, column_count, feature_count, is_aligned, p,
        distances);
    PowerSum tile_sum = {0, 0};
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
      if (warp_first_row + i < query_count) {
        const PowerSum row_sum = sum_row(distances[i], column_count, exponent, is_squared);
        if (i == owned_row) tile_sum = row_sum;
      }
    total.merge(tile_sum, exponent);
  }

  if (!owns_row) return;
  if (stop < size) {
    power_sums[2 * row] = total.minimum;
    power_sums[2 * row + 1] = total.sum;
  } else if (total.sum > 0) {
    out[row] = round_product(total.minimum, pow(total.sum / (size - 1), -2.0 / exponent));
  } else {
    out[row] = 0;  // the cluster's rows all coincide
  }
}
