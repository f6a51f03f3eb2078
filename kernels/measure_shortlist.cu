// Each row's nearest centroid, by float64 distances to the candidates that its shortlist leaves.
//
// Eight lanes for each row: one for each sublist, and all eight for a distance. A sublist's last
// key bounds those that it dropped. If that key is a candidate too, the row is left unresolved.
#include "shortlist.cuh"

constexpr int NO_INDEX = 0x7fffffff;
constexpr double MIN_SQUARE = 1e-48;  // below it, flushed float32 subnormals could decide
constexpr float MAX_SQUARE = 1e30f;  // below it, no key that matters can have overflowed

extern "C" __global__ void __launch_bounds__(THREADS, 4) measure_shortlist(
    const Stored* __restrict__ rows,      // (row_count, feature_count)
    const double* __restrict__ anchors,   // (centroid_count, feature_count)
    const double* __restrict__ shifts,    // likewise, or null: a centroid is anchor + shift
    const double* __restrict__ offsets,   // (centroid_count,) added to the squares, or null
    const int* __restrict__ assigned,     // (row_count,) a centroid to exclude, or null
    const float* __restrict__ row_terms,  // these two come from pack_rows
    const float* __restrict__ centroid_terms,
    const float* __restrict__ keys,       // these two come from tensor_nearest
    const int* __restrict__ indices,
    Offset row_count, int centroid_count, int feature_count, float arithmetic_error,
    double tie,                           // squares within this fraction count as equal
    int needs_squares,                    // if 0, a single candidate is not measured
    int* __restrict__ nearest,            // (row_count,), -1 if unresolved
    double* __restrict__ squares,         // these three are as in NearestCentroids
    double* __restrict__ assigned_squares,
    double* __restrict__ runner_up_squares
) {
  // Excess teams repeat the last row, since a shuffle needs the whole warp.
  const Offset team = get_global_thread_index() / SUBLISTS, row = min(team, row_count - 1);
  const int lane = threadIdx.x % SUBLISTS;
  const int excluded = assigned && assigned[row] < centroid_count ? assigned[row] : -1;
  const bool is_aligned = are_chunks_aligned(rows, feature_count);
  const double infinity = get_identity(MINIMUM);

  const auto measure_centroid = [=](int index) {
    double sum = 0;
    const Offset start = Offset(index) * feature_count;
#pragma unroll 2
    for (int first = lane * CHUNK; first < feature_count && index >= 0; first += SUBLISTS * CHUNK) {
      const Chunk chunk = load_chunk(rows + row * feature_count, first, feature_count, is_aligned);
#pragma unroll
      for (int f = 0; f < CHUNK; ++f)
        if (first + f < feature_count) {
          double difference = chunk.values[f] - anchors[start + first + f];
          if (shifts) difference -= shifts[start + first + f];
          sum += difference * difference;
        }
    }
    return sum_lanes(sum, SUBLISTS) + (offsets && index >= 0 ? offsets[index] : 0.0);
  };

  float key[SUBLIST_LENGTH], limit = NO_KEY;
  int index[SUBLIST_LENGTH];
#pragma unroll
  for (int rank = 0; rank < SUBLIST_LENGTH; ++rank) {
    const Offset cell = (row * SUBLIST_LENGTH + rank) * SUBLISTS + lane;
    key[rank] = keys[cell], index[rank] = indices[cell];
    if (index[rank] < 0 || index[rank] >= centroid_count || index[rank] == excluded) {
      index[rank] = -1;
    } else {
      const float offset = offsets ? offsets[index[rank]] : 0;
      const RowTerms terms = load_terms(centroid_terms, index[rank]);
      limit = fmin(limit, key[rank] + 2 * compute_margin(terms, offset, arithmetic_error));
    }
  }
  const RowTerms terms = load_terms(row_terms, row);
  const float margin = compute_margin(terms, 0, arithmetic_error);
  limit = min_lanes(limit, SUBLISTS) + 2 * margin;
  const bool is_complete =
      key[SUBLIST_LENGTH - 1] > limit && fabs(limit) + terms.squared_norm < MAX_SQUARE;
  const bool is_resolved = min_lanes(int(is_complete), SUBLISTS);

  constexpr int CANDIDATES = SUBLIST_LENGTH - 1;
  bool is_pending[CANDIDATES];
  double square[CANDIDATES];
  int candidate_count = 0;
#pragma unroll
  for (int rank = 0; rank < CANDIDATES; ++rank) {
    is_pending[rank] = is_resolved && index[rank] >= 0 && key[rank] <= limit;
    square[rank] = is_pending[rank] ? limit + (terms.squared_norm - margin) : infinity;
    candidate_count += is_pending[rank];
  }
  const bool has_several_candidates = sum_lanes(candidate_count, SUBLISTS) > 1;
  const bool is_measured = has_several_candidates || needs_squares;
  double smallest = infinity;
#pragma unroll
  for (int rank = 0; rank < CANDIDATES; ++rank) {
    while (__ballot_sync(FULL_WARP_MASK, is_measured && is_pending[rank])) {
      const int chosen =
          min_lanes(is_measured && is_pending[rank] ? index[rank] : NO_INDEX, SUBLISTS);
      const double measured = measure_centroid(chosen == NO_INDEX ? -1 : chosen);
      if (chosen == index[rank]) square[rank] = measured, is_pending[rank] = false;
    }
    smallest = fmin(smallest, square[rank]);
  }
  smallest = min_lanes(smallest, SUBLISTS);

  const bool is_too_small = sizeof(Real) == 4 && has_several_candidates && smallest < MIN_SQUARE;
  int winner = NO_INDEX;
#pragma unroll
  for (int rank = 0; rank < CANDIDATES; ++rank)
    if (is_resolved && !is_too_small && square[rank] <= smallest * (1 + tie))
      winner = min(winner, index[rank]);
  winner = min_lanes(winner, SUBLISTS);
  float runner_up = key[SUBLIST_LENGTH - 1];
#pragma unroll
  for (int rank = 0; rank < CANDIDATES; ++rank)
    if (index[rank] >= 0 && index[rank] != winner) runner_up = fmin(runner_up, key[rank]);
  runner_up = min_lanes(runner_up, SUBLISTS) + (terms.squared_norm - margin);
  const double assigned_square = measure_centroid(excluded);

  if (lane == 0 && team < row_count) {
    nearest[row] = winner == NO_INDEX ? -1 : winner;
    squares[row] = smallest;
    assigned_squares[row] = assigned_square;
    runner_up_squares[row] = fmax(runner_up, 0.0f);
  }
}
