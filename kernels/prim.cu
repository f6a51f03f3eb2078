// Prim's algorithm in every cluster at once, under mutual reachability: an edge is as long as the
// largest of its squared distance and its two core distances. No distance is stored.
//
// A cluster is split into slices. A task is one step on one slice: each thread measures a few rows
// against the row last added, and the block finds the slice's shortest edge. The last slice to
// finish a step chooses among those edges, so a large cluster can use the whole GPU.
//
// Blocks take tasks from a counter, in the order of the steps. A task waits only for its cluster's
// previous step, whose tasks were all taken earlier, by blocks that are running. So there is no
// deadlock, however few blocks are resident. The result does not depend on the block order.
#include "reachability.cuh"

constexpr int NO_ROW = 0x7fffffff;

struct Edge {
  double length;
  int row;  // counted from the cluster's first
};

// Ties go to the lowest row.
__device__ __forceinline__ Edge select_shorter_edge(const Edge& a, const Edge& b) {
  return b.length < a.length || (b.length == a.length && b.row < a.row) ? b : a;
}

// Returns the block's shortest edge to thread 0. A barrier must lie between two calls.
__device__ __forceinline__ Edge find_shortest_edge(Edge edge) {
  __shared__ Edge warp_edges[THREADS / WARP_LANES];
  for (int lane_mask = WARP_LANES / 2; lane_mask > 0; lane_mask /= 2) {
    const double length = __shfl_xor_sync(FULL_WARP_MASK, edge.length, lane_mask);
    edge =
        select_shorter_edge(edge, {length, __shfl_xor_sync(FULL_WARP_MASK, edge.row, lane_mask)});
  }
  if (threadIdx.x % WARP_LANES == 0) warp_edges[threadIdx.x / WARP_LANES] = edge;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < THREADS / WARP_LANES; ++warp)
      edge = select_shorter_edge(edge, warp_edges[warp]);
  return edge;
}

// Returns thread 0's value to every thread. It is also a block-wide barrier.
__device__ __forceinline__ int broadcast_value(int value) {
  __shared__ int shared;
  __syncthreads();  // the last value has been read
  if (threadIdx.x == 0) shared = value;
  __syncthreads();
  return shared;
}

// Data that blocks exchange during a launch must bypass the L1 cache.
template <class Value>
__device__ __forceinline__ volatile Value& as_volatile(Value& value) { return value; }

// Accumulates COUNT chunks of each row at a time, so that a thread has that many loads in flight.
template <int COUNT>
__device__ __forceinline__ void add_chunks(Metric& pair, const Real* a, const Real* b, int feature,
                                           int feature_count, bool is_aligned, double p) {
  const Real* sources[2 * COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    sources[2 * i] = a + i * CHUNK;
    sources[2 * i + 1] = b + i * CHUNK;
  }
  Chunk chunks[2 * COUNT];
  load_chunks(chunks, sources, feature, feature_count, is_aligned);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) add_chunk(pair, chunks[2 * i], chunks[2 * i + 1], p);
}

__device__ __forceinline__ Real compute_distance(const Real* a, const Real* b, int feature_count,
                                                 bool is_aligned, double p) {
  constexpr int CHUNKS_IN_FLIGHT = 2 * Metric::BLOCKS_PER_SM;  // limited by registers
  Metric pair;
  int feature = 0;
#pragma unroll 1
  for (; feature + CHUNKS_IN_FLIGHT * CHUNK <= feature_count; feature += CHUNKS_IN_FLIGHT * CHUNK)
    add_chunks<CHUNKS_IN_FLIGHT>(pair, a, b, feature, feature_count, is_aligned, p);
#pragma unroll 1
  for (; feature < feature_count; feature += CHUNK)
    add_chunks<1>(pair, a, b, feature, feature_count, is_aligned, p);
  return pair.finish(feature_count, p);
}

extern "C" __global__ void __launch_bounds__(THREADS, Metric::BLOCKS_PER_SM) prim(
    const Real* __restrict__ rows,              // (n, feature_count), sorted by cluster
    const double* __restrict__ core_distances,  // (n,)
    const Offset* __restrict__ starts,          // (cluster_count,) into the rows
    const Offset* __restrict__ sizes,           // (cluster_count,)
    const Offset* __restrict__ slice_offsets,   // (cluster_count + 1,) into the slices
    int cluster_count, int slice_rows, int first_step, int stop_step,
    int feature_count, double p, int is_squared,
    int lowest_parent,                          // ties go to the lowest parent
    double* __restrict__ lengths,               // (n,) each row's shortest edge to the tree, or inf
    Offset* __restrict__ parents,               // (n,) that edge's other end
    int* __restrict__ in_tree,                  // (n,) initially 0
    int* __restrict__ last_added_rows,          // (cluster_count,) initially 0
    int* __restrict__ steps_done,               // (cluster_count,) initially 0
    int* __restrict__ slices_done,              // (cluster_count,) within the step, initially 0
    double* __restrict__ slice_lengths,         // (slices,) scratch: each one's shortest edge
    int* __restrict__ slice_nearest_rows,       // (slices,) and that edge's row
    int* __restrict__ task_counter              // (1,) 0 before each launch
) {
  const int slice_count = slice_offsets[cluster_count];
  const bool is_aligned = are_chunks_aligned(rows, feature_count), is_leader = threadIdx.x == 0;
  for (;;) {
    const int task = broadcast_value(is_leader ? atomicAdd(task_counter, 1) : 0);
    const int step = first_step + task / slice_count, slice = task % slice_count;
    if (step >= stop_step) return;
    const int cluster = find_segment(slice_offsets, cluster_count, slice), size = sizes[cluster];
    if (step >= size - 1) continue;  // this tree is complete

    if (is_leader) {
      while (as_volatile(steps_done[cluster]) < step) continue;
      __threadfence();
    }
    const Offset first = starts[cluster];
    const Offset last_added =
        first + broadcast_value(is_leader ? as_volatile(last_added_rows[cluster]) : 0);
    const int first_slice = slice_offsets[cluster], stop_slice = slice_offsets[cluster + 1];
    const Offset start = first + Offset(slice - first_slice) * slice_rows;
    const Offset stop = min(start + slice_rows, first + size);

    Edge best = {get_identity(MINIMUM), NO_ROW};
    for (Offset row = start + threadIdx.x; row < stop; row += THREADS) {
      if (row == last_added) as_volatile(in_tree[row]) = 1;
      if (as_volatile(in_tree[row])) continue;
      double length = as_volatile(lengths[row]);
      const double min_length = fmax(core_distances[row], core_distances[last_added]);
      const bool wins_ties = lowest_parent && last_added < as_volatile(parents[row]);
      if (min_length < length ||
          (wins_ties && min_length == length)) {  // or no edge can be shorter
        const Real distance =
            compute_distance(rows + row * feature_count, rows + last_added * feature_count,
                             feature_count, is_aligned, p);
        const double reachability = fmax(min_length, round_square(distance, is_squared));
        if (reachability < length || (wins_ties && reachability == length)) {
          as_volatile(lengths[row]) = length = reachability;
          as_volatile(parents[row]) = last_added;
        }
      }
      best = select_shorter_edge(best, {length, int(row - first)});
    }
    best = find_shortest_edge(best);

    if (stop_slice - first_slice > 1) {
      int finished_count = 0;
      if (is_leader) {
        as_volatile(slice_lengths[slice]) = best.length;
        as_volatile(slice_nearest_rows[slice]) = best.row;
        __threadfence();
        finished_count = atomicAdd(slices_done + cluster, 1) + 1;
        __threadfence();
      }
      if (broadcast_value(finished_count) < stop_slice - first_slice) continue;
      for (int other = first_slice + threadIdx.x; other < stop_slice; other += THREADS)
        best = select_shorter_edge(
            best, {as_volatile(slice_lengths[other]), as_volatile(slice_nearest_rows[other])});
      best = find_shortest_edge(best);
    }
    if (is_leader) {
      as_volatile(slices_done[cluster]) = 0;
      as_volatile(last_added_rows[cluster]) = best.row;
      __threadfence();
      as_volatile(steps_done[cluster]) = step + 1;
    }
  }
}
