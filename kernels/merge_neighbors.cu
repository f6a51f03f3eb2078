// Merges each query's candidates into its nearest neighbors so far, and tightens its limit.
//
// One warp for each query. Teams of eight lanes compute the candidates' distances from float64
// differences. An entry's rank is the number of entries that precede it by (key, index), where the
// key is the distance rounded to 36 bits, as in _backends/neighbors.py.
#include "packed_rows.cuh"

constexpr int TEAM_LANES = 8, TEAMS = WARP_LANES / TEAM_LANES;
constexpr double MAX_SQUARE = 1e30;  // below it, no float32 key of a neighbor can overflow
constexpr double LIMIT_MARGIN = 1 + 1e-6;  // covers equal keys, and the rounding to float32

__device__ __forceinline__ Offset compute_key(double distance) {
  return (__double_as_longlong(distance) + (1 << 16)) >> 17;
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) merge_neighbors(
    const Stored* __restrict__ queries,     // (query_count, feature_count)
    const Stored* __restrict__ targets,     // (any, feature_count)
    const Offset* __restrict__ target_indices,  // the row of each packed target
    const float* __restrict__ query_terms,  // from pack_rows
    Offset query_count, int feature_count, int neighbor_count,
    int capacity,                           // of candidates; a list also has room for the neighbors
    int first_target_count,                 // if not 0, the candidates are this many first targets
    int is_squared, double zero_tolerance,
    int* __restrict__ counts,               // (query_count,) of candidates; reset to 0
    int* __restrict__ candidates,           // (query_count, capacity + neighbor_count)
    double* __restrict__ list_distances,    // likewise: scratch
    float* __restrict__ limits,             // (query_count,) squared; set to -1 if unresolved
    Offset* __restrict__ indices,           // (query_count, neighbor_count)
    double* __restrict__ distances          // likewise
) {
  const Offset warp = get_global_thread_index() / WARP_LANES, query = min(warp, query_count - 1);
  const int lane = threadIdx.x % WARP_LANES, team_lane = lane % TEAM_LANES;
  const bool is_aligned =
      are_chunks_aligned(queries, feature_count) && are_chunks_aligned(targets, feature_count);
  int* list = candidates + query * (capacity + neighbor_count);
  double* values = list_distances + query * (capacity + neighbor_count);

  const int count = first_target_count ? first_target_count : counts[query];
  const bool is_active =
      warp < query_count && count <= capacity && (first_target_count || limits[query] >= 0);
  const int new_count = is_active ? count : 0;
  for (int first = 0; first < new_count; first += TEAMS) {
    const int slot = first + lane / TEAM_LANES;
    const Offset index =
        slot < new_count ? target_indices[first_target_count ? slot : list[slot]] : 0;
    const Stored* rows[] = {queries + query * feature_count, targets + index * feature_count};
    double square = 0;
#pragma unroll 2
    for (int feature = team_lane * CHUNK; feature < feature_count; feature += TEAM_LANES * CHUNK) {
      Chunk chunks[2];
      load_chunks(chunks, rows, feature, feature_count, is_aligned);
#pragma unroll
      for (int f = 0; f < CHUNK; ++f) {
        const double difference = double(chunks[0].values[f]) - chunks[1].values[f];
        square += difference * difference;
      }
    }
    square = fmin(sum_lanes(square, TEAM_LANES), 2 * MAX_SQUARE);  // fmin also replaces NaN
    const double distance = is_squared ? square : sqrt(square);
    if (team_lane == 0 && slot < new_count)
      list[slot] = index, values[slot] = distance <= zero_tolerance ? 0.0 : distance;
  }
  const int old_count = new_count && !first_target_count ? neighbor_count : 0;
  for (int rank = lane; rank < old_count; rank += WARP_LANES) {
    list[count + rank] = indices[query * neighbor_count + rank];
    values[count + rank] = distances[query * neighbor_count + rank];
  }
  __syncthreads();  // the list is written, and the count and the limit have been read

  if (lane == 0 && warp < query_count) {
    counts[query] = 0;
    if (!is_active) limits[query] = -1;
  }
  const int length = new_count + old_count;
  for (int slot = lane; slot < length; slot += WARP_LANES) {
    const double distance = values[slot];
    const Offset key = compute_key(distance);
    const int index = list[slot];
    int rank = 0;
#pragma unroll 4
    for (int other = 0; other < length; ++other)
      rank += compute_key(values[other]) < key + (list[other] < index);
    if (rank >= neighbor_count) continue;
    indices[query * neighbor_count + rank] = index;
    distances[query * neighbor_count + rank] = distance;
    if (rank == neighbor_count - 1) {
      const double radius = fmax(distance, zero_tolerance);
      const double limit = (is_squared ? radius : radius * radius) * LIMIT_MARGIN;
      limits[query] = limit + load_terms(query_terms, query).squared_norm < MAX_SQUARE ? limit : -1;
    }
  }
}
