// One pass of a segmented sum, minimum or maximum down the columns of a matrix, in float64.
//
// One thread for each split and column. The caller repeats the pass on the output until every
// segment is a single split.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) segment_reduce(
    const Real* __restrict__ values,           // (rows, columns)
    const double* __restrict__ weights,        // (rows,) factors, or null
    const Offset* __restrict__ offsets,        // (segment_count + 1,) into the rows
    const Offset* __restrict__ split_offsets,  // (segment_count + 1,) into the splits
    Offset segment_count, Offset column_count, int reduction,
    double* __restrict__ out                   // (splits, columns)
) {
  const Offset thread = get_global_thread_index();
  if (thread >= split_offsets[segment_count] * column_count) return;
  const Split split = find_split(offsets, split_offsets, segment_count, thread / column_count);
  const Real* column = values + thread % column_count;

  double result = get_identity(reduction);
  bool has_nan = false;  // fmin and fmax would drop it
#pragma unroll 4
  for (Offset row = split.first; row < split.stop; row += split.step) {
    const Real value = column[row * column_count];
    has_nan |= value != value;
    result = combine<double>(reduction, result, weights ? weights[row] * value : value);
  }
  out[thread] = has_nan ? __longlong_as_double(0x7ff8000000000000) : result;
}
