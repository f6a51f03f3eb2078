// For each row, the centroids with the smallest keys of shortlist.cuh. No product is stored.
//
// One block for each tile of rows, against all centroids.
#include "main_loop.cuh"
#include "shortlist.cuh"

// Within a tile, a key's lowest bits hold the thread's column, so a minimum carries its index.
constexpr int COLUMN_MASK = THREAD_COLUMNS - 1;

struct Sublist {
  float keys[SUBLIST_LENGTH] = {NO_KEY, NO_KEY, NO_KEY};
  int indices[SUBLIST_LENGTH] = {-1, -1, -1};

  __device__ __forceinline__ void insert(float key, int index) {
#pragma unroll
    for (int rank = 0; rank < SUBLIST_LENGTH; ++rank)
      if (key < keys[rank]) {
        const float displaced_key = keys[rank];
        const int displaced_index = indices[rank];
        keys[rank] = key, indices[rank] = index;
        key = displaced_key, index = displaced_index;
      }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) tensor_nearest(
    const unsigned short* __restrict__ row_planes,  // these six come from pack_rows
    const float* __restrict__ row_terms, Offset packed_row_count,
    const unsigned short* __restrict__ centroid_planes,
    const float* __restrict__ centroid_terms, Offset packed_centroid_count,
    const double* __restrict__ offsets,           // (centroid_count,) added to the squares, or null
    Offset row_count, int centroid_count, int feature_count, float arithmetic_error,
    float* __restrict__ keys,                     // (row_count, SUBLIST_LENGTH, SUBLISTS)
    int* __restrict__ indices                     // likewise
) {
  const Offset first_row = Offset(blockIdx.x) * TILE;
  float row_scales[THREAD_ROWS];
#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i)
    row_scales[i] =
        -2 * load_terms(row_terms, min(first_row + get_tile_row(i), row_count - 1)).scale;

  const auto load_column = [=](int index) -> Column {
    if (index >= centroid_count) return {2 * NO_KEY, 0, 0, 0};
    const RowTerms terms = load_terms(centroid_terms, index);
    const float offset = offsets ? offsets[index] : 0;
    return {terms.squared_norm + offset - compute_margin(terms, offset, arithmetic_error),
            terms.scale, 0, 0};
  };

  Sublist sublists[THREAD_ROWS];
  const auto epilogue = [&](int tile, const Products& products, const Column* columns) {
    Sublist smallest[THREAD_ROWS];
#pragma unroll
    for (int j = 0; j < THREAD_COLUMNS; ++j) {
      const Column& column = columns[get_tile_column(j)];
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; ++i) {
        float key = products.get(i, j) * column.scale * row_scales[i] + column.constant;
        key = __int_as_float((__float_as_int(key) & ~COLUMN_MASK) | j);
#pragma unroll
        for (int rank = 0; rank < SUBLIST_LENGTH; ++rank) {
          const float larger = fmax(smallest[i].keys[rank], key);
          smallest[i].keys[rank] = fmin(smallest[i].keys[rank], key);
          key = larger;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
#pragma unroll
      for (int rank = 0; rank < SUBLIST_LENGTH; ++rank) {
        const float key = smallest[i].keys[rank];
        sublists[i].insert(key, tile * TILE + get_tile_column(__float_as_int(key) & COLUMN_MASK));
      }
  };
  multiply_tiles({row_planes, packed_row_count, first_row, feature_count, NO_LOW_TERM},
                 {centroid_planes, packed_centroid_count, 0, feature_count, NO_LOW_TERM}, 1,
                 divide_up(centroid_count, TILE), load_column, epilogue);

  const int sublist = get_warpgroup() * ROW_LANES + get_lane() % ROW_LANES;
#pragma unroll
  for (int i = 0; i < THREAD_ROWS; ++i) {
    const Offset row = first_row + get_tile_row(i);
#pragma unroll
    for (int rank = 0; rank < SUBLIST_LENGTH; ++rank)
      if (row < row_count) {
        const Offset cell = (row * SUBLIST_LENGTH + rank) * SUBLISTS + sublist;
        keys[cell] = sublists[i].keys[rank];
        indices[cell] = sublists[i].indices[rank];
      }
  }
}
