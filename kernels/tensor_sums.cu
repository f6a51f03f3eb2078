// For each query of a work list, two weighted sums over its Euclidean distances d to the targets:
//
//   sum of w (d / D - 1)^2   and   sum of w (1 - D / d)^2
//
// D is the root of the query's exact mean of d^2, and the weights w add up to 1. The first sum
// gives the mean distance and the second its error bound, as tensor/error_bound.py derives. If
// column_output >= 0, each target also gets its two sums over the queries.
//
// One block for each item. A distance comes from |u|^2 + |r|^2 - 2 u.r. That cancels for a near
// pair, which is recomputed from the original rows and left out of the second sum. The sums are
// accumulated in fixed point, so that the order of the atomic additions does not change them.
#include "main_loop.cuh"
#include "metrics.cuh"
#include "work_list.cuh"

constexpr float FIXED_POINT_SCALE = 0x1p44f;
constexpr float MAX_ADDEND = 256;  // above any valid sum, and far below the fixed point's range
constexpr unsigned long long INVALID_BIT = 1ull << 62;  // set in the second sum
constexpr float MAX_REFERENCE = 1e18f, PADDING_NORM = 1e37f;  // so that padding is never near
constexpr int TEAM_LANES = 8;  // that recompute one near pair

// One side's entries: its rows' terms, their means of d^2, and their two sums.
struct Entries {
  const float* terms;
  const double* mean_squares;  // null if this side gets no sums
  Offset* sums;
  int count;

  __device__ __forceinline__ Column load(int index) const {
    if (index >= count) return {PADDING_NORM, 0, 0, 0};
    const RowTerms row = load_terms(terms, index);
    const float reference =
        mean_squares ? fmin(sqrt(float(mean_squares[index])), MAX_REFERENCE) : 0;
    return {row.squared_norm, row.scale, row.root_weight, reference};
  }
  __device__ __forceinline__ unsigned long long* get_sums_address(int index) const {
    return reinterpret_cast<unsigned long long*>(sums) + 2 * index;
  }
  __device__ __forceinline__ void invalidate(int index) const {
    atomicOr(get_sums_address(index) + 1, INVALID_BIT);
  }
  __device__ __forceinline__ void add(int index, int sum_index, float addend) const {
    if (index >= count) return;
    if (fabs(addend) < MAX_ADDEND)
      atomicAdd(get_sums_address(index) + sum_index, __float2ll_rn(addend * FIXED_POINT_SCALE));
    else
      invalidate(index);
  }
  // Takes the first sum as one of w (d - D)^2.
  __device__ __forceinline__ void add_unscaled(int index, int sum_index, float addend,
                                               float reference) const {
    const float inverse = sum_index ? 1.0f : approximate_rsqrt(reference * reference);
    add(index, sum_index, addend * inverse * inverse);
  }
};

// What the whole block shares. It is in shared memory, to leave the registers to the tile.
struct BlockState {
  Entries query_entries, target_entries;
  Offset query_start, target_start;
  int first_column_tile;  // from which on the targets get sums
};

struct ThreadRows {
  Column terms[THREAD_ROWS];  // with the scale times -2
  float near_limits[THREAD_ROWS];
  float sums[THREAD_ROWS][2] = {};
};

// `inverse` is 1 / d, or 0 for a near pair, which then counts as one with d = 0.
__device__ __forceinline__ void add_pair(float* sums, float square, float inverse, float reference,
                                         float root_weight) {
  const float deviation = (square * inverse - reference) * root_weight, ratio = deviation * inverse;
  sums[0] += deviation * deviation;
  sums[1] += ratio * ratio;
}

// Sums each of 8 values over the 8 lanes that share their columns. Lane l gets sum number l / 4.
__device__ __forceinline__ float sum_across_rows(float (&values)[8]) {
#pragma unroll
  for (int count = 4; count > 0; count /= 2) {
    const bool is_upper = get_lane() & count * ROW_LANES;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (i < count) {
        const float sent = is_upper ? values[i] : values[i + count];
        values[i] = (is_upper ? values[i + count] : values[i]) +
                    __shfl_xor_sync(FULL_WARP_MASK, sent, count * ROW_LANES);
      }
  }
  return values[0];
}

// Adds one tile to the sums, and sets bit j of `near_masks[i]` for each near pair.
template <bool HAS_COLUMN_SUMS>
__device__ __forceinline__ void add_tile(const Products& products, const Column* columns,
                                         float near_fraction, const Entries& targets,
                                         int first_target, ThreadRows& rows,
                                         unsigned (&near_masks)[THREAD_ROWS]) {
  float row_sums[THREAD_ROWS][2] = {};
#pragma unroll
  for (int first = 0; first < THREAD_COLUMNS; first += 4) {
    float column_sums[8] = {};
#pragma unroll
    for (int j = first; j < first + 4; ++j) {
      const Column column = columns[get_tile_column(j)];
      const float near_limit = near_fraction * column.reference * column.reference;
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; ++i) {
        const Column& row = rows.terms[i];
        const float square =
            products.get(i, j) * column.scale * row.scale + (row.constant + column.constant);
        const bool is_near =
            square <= rows.near_limits[i] | (HAS_COLUMN_SUMS && square <= near_limit);
        if (is_near) near_masks[i] |= 1u << j;
        const float inverse = is_near ? 0.0f : approximate_rsqrt(square);
        add_pair(row_sums[i], square, inverse, row.reference, column.root_weight);
        if (HAS_COLUMN_SUMS)
          add_pair(column_sums + 2 * (j - first), square, inverse, column.reference,
                   row.root_weight);
      }
    }
    if (HAS_COLUMN_SUMS) {
      const int index = get_lane() / ROW_LANES, column = get_tile_column(index / 2) + 4 * first;
      targets.add_unscaled(first_target + column, index % 2, sum_across_rows(column_sums),
                           columns[column].reference);
    }
  }
#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i)
    rows.sums[i][0] += row_sums[i][0], rows.sums[i][1] += row_sums[i][1];
}

// Removes this thread's first near pair from the masks. Returns row * TILE + column, or -1.
__device__ __forceinline__ int pop_near_pair(unsigned (&near_masks)[THREAD_ROWS]) {
  int pair = -1;
#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i)
    if (pair < 0 && near_masks[i]) {
      pair = get_tile_row(i) * TILE + get_tile_column(__ffs(near_masks[i]) - 1);
      near_masks[i] &= near_masks[i] - 1;
    }
  return pair;
}

// The whole warp must call this. Each team of lanes passes its own two rows.
__device__ __forceinline__ float compute_team_distance(const Stored* x, const Stored* y,
                                                       int feature_count, bool is_aligned) {
  constexpr int BATCH = 4, STRIDE = TEAM_LANES * CHUNK;  // chunks in flight, to cover the latency
  Euclidean pair;
  for (int first = get_lane() % TEAM_LANES * CHUNK; first < feature_count && x != y;
       first += BATCH * STRIDE) {
    const Stored* rows[] = {x, y};
    Chunk chunks[BATCH][2];
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      load_chunks(chunks[i], rows, first + i * STRIDE, feature_count, is_aligned);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) add_chunk(pair, chunks[i][0], chunks[i][1], 2);
    pair.compensate();
  }
  merge_lanes(pair, TEAM_LANES, 2);
  return pair.finish(feature_count, 2);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) tensor_sums(
    const unsigned short* __restrict__ query_planes,  // these six come from pack_rows
    const float* __restrict__ query_terms, Offset packed_query_count,
    const unsigned short* __restrict__ target_planes,
    const float* __restrict__ target_terms, Offset packed_target_count,
    const Stored* __restrict__ queries,  // (any, feature_count)
    const Offset* __restrict__ query_rows,  // the row of each query, or null for identity
    const Stored* __restrict__ targets,  // (any, feature_count)
    int feature_count, int product_count,  // 1, or 3 with the low parts
    float near_fraction,      // a pair is near up to this fraction of D^2
    int near_pair_budget,     // near pairs for each warp and tile
    int is_symmetric,         // the queries are the targets, so only the upper triangle is computed
    const Offset* __restrict__ groups,  // (group_count,) of Group
    const Offset* __restrict__ item_offsets,  // (group_count + 1,)
    Offset group_count, Offset first_item, int split_targets,
    const double* __restrict__ mean_squares,  // (entries,) D^2
    Offset* __restrict__ sums  // (entries, 2), zero before the first launch
) {
  const Item item =
      find_item(groups, item_offsets, group_count, first_item + blockIdx.x, split_targets, 0);
  const Offset skipped = is_symmetric ? max(item.query_start - item.target_start, Offset(0)) : 0;
  if (skipped >= item.targets) return;
  BlockState& state = get_shared_scratch<BlockState>();
  const Entries &query_entries = state.query_entries, &target_entries = state.target_entries;
  if (threadIdx.x == 0) {
    const Offset target_start = item.target_start + skipped, column = item.column_output + skipped;
    const bool has_columns = item.column_output >= 0;
    // The row sums of the diagonal tile already hold each of its pairs in both orders.
    const bool has_diagonal = is_symmetric && target_start == item.query_start;
    state = {{query_terms + 4 * item.query_start, mean_squares + item.row_output,
              sums + 2 * item.row_output, int(item.queries)},
             {target_terms + 4 * target_start, has_columns ? mean_squares + column : nullptr,
              sums + 2 * column, int(item.targets - skipped)},
             item.query_start,
             target_start,
             has_columns ? has_diagonal : int(item.targets)};
  }
  __syncthreads();  // the state is written
  const bool is_aligned =
      are_chunks_aligned(queries, feature_count) && are_chunks_aligned(targets, feature_count);

  ThreadRows rows;
#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i) {
    Column& row = rows.terms[i] = query_entries.load(get_tile_row(i));
    row.scale *= -2;
    rows.near_limits[i] = near_fraction * row.reference * row.reference;
  }

  int remaining_budget = TILE;  // at the start, for the pairs of a row with itself
  const auto epilogue = [&](int tile, const Products& products, const Column* columns) {
    const int first_target = tile * TILE, lane = get_lane();
    const bool has_column_sums = tile >= state.first_column_tile;
    unsigned near_masks[THREAD_ROWS] = {};
    if (has_column_sums)
      add_tile<true>(products, columns, near_fraction, target_entries, first_target, rows,
                     near_masks);
    else
      add_tile<false>(products, columns, near_fraction, target_entries, first_target, rows,
                      near_masks);

    remaining_budget += near_pair_budget;
    int near_count = 0;
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i) near_count += __popc(near_masks[i]);
    if (!__ballot_sync(FULL_WARP_MASK, near_count)) return;
    near_count = sum_lanes(near_count, WARP_LANES);
    if (near_count > remaining_budget) {  // the caller recomputes these sums by a faster method
      unsigned column_mask = 0;
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; ++i) {
        if (near_masks[i]) rows.sums[i][1] = MAX_ADDEND;
        column_mask |= near_masks[i];
      }
      for (; has_column_sums && column_mask; column_mask &= column_mask - 1)
        target_entries.add(first_target + get_tile_column(__ffs(column_mask) - 1), 1, MAX_ADDEND);
      return;
    }

    remaining_budget -= near_count;
    int thread_pair = pop_near_pair(near_masks);
    while (const unsigned pending = __ballot_sync(FULL_WARP_MASK, thread_pair >= 0)) {
      const int team_start = lane / TEAM_LANES * TEAM_LANES;
      const int owner = team_start + max(__ffs(pending >> team_start & 0xff) - 1, 0);
      const int pair = __shfl_sync(FULL_WARP_MASK, thread_pair, owner);
      const int row = pair / TILE, column = first_target + pair % TILE;
      const bool is_valid = pair >= 0 && row < query_entries.count && column < target_entries.count;
      const Stored *x = nullptr, *y = nullptr;
      Column row_terms = {};
      if (is_valid) {
        const Offset query = state.query_start + row;
        x = queries + (query_rows ? query_rows[query] : query) * feature_count;
        y = targets + (state.target_start + column) * feature_count;
        row_terms = query_entries.load(row);
      }
      const float distance = compute_team_distance(x, y, feature_count, is_aligned);
      if (lane != owner) continue;
      thread_pair = pop_near_pair(near_masks);
      if (distance == 0) continue;
      const auto correct_sum = [=](const Entries& entries, int index, float reference,
                                   float root_weight) {
        const float change = root_weight * root_weight * distance * (distance - 2 * reference);
        entries.add_unscaled(index, 0, change, reference);
      };
      const Column column_terms = columns[pair % TILE];
      correct_sum(query_entries, row, row_terms.reference, column_terms.root_weight);
      if (has_column_sums)
        correct_sum(target_entries, column, column_terms.reference, row_terms.root_weight);
    }
  };

  // The two small terms come first, so that their truncation errors are small too.
  const bool has_low = product_count == 3;
  multiply_tiles(
      {query_planes, packed_query_count, item.packed_query, feature_count,
       has_low ? 0 : NO_LOW_TERM},
      {target_planes, packed_target_count, item.packed_target + skipped, feature_count,
       has_low ? 1 : NO_LOW_TERM},
      product_count, divide_up(item.targets - skipped, TILE),
      [&](int index) { return target_entries.load(index); }, epilogue);

#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i) {
    const float first = sum_lanes(rows.sums[i][0], ROW_LANES);
    const float second = sum_lanes(rows.sums[i][1], ROW_LANES);
    const int sum_index = get_lane() % ROW_LANES;
    if (sum_index < 2)
      query_entries.add_unscaled(get_tile_row(i), sum_index, sum_index ? second : first,
                                 rows.terms[i].reference);
  }
}
