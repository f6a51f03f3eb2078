// The main loop with wgmma and bulk copies, for sm_90a. It has not run on a GPU, and cannot be
// emulated, so only `bench.gpu wgmma` launches it.
//
// The queries pass through one ring of stages, which both warpgroups read, and each warpgroup's
// targets through a ring of its own. Queries that fit their ring are loaded only once. The
// warpgroups run out of phase, so that one's epilogue overlaps the other's products.
//
// There is no producer warp: the last warp to release a stage starts its next copy. A warp thus
// waits only for a copy that has started, or for a warp that is behind it.
#pragma once

constexpr int QUERY_STAGES = 7, TARGET_STAGES = 3;
constexpr int STAGE_COUNT = QUERY_STAGES + WARPGROUPS * TARGET_STAGES;
constexpr int STAGE_BYTES = TILE_CHUNKS * sizeof(Halves);
constexpr int GROUP_WARPS = WARPGROUP_THREADS / WARP_LANES;
constexpr int MAX_LEAD_STEPS = QUERY_STAGES - 2;  // by which warpgroup 0 starts ahead
constexpr int MAX_WAIT_ATTEMPTS = 1 << 26;        // many seconds: a fault traps, and does not hang
constexpr int LEAD_BARRIER = 1, GROUP_BARRIERS = 2;

struct SharedMemory {
  Halves stages[STAGE_COUNT][TILE_CHUNKS];
  Column columns[2][WARPGROUPS][TILE];
  unsigned char scratch[SCRATCH_BYTES];
  unsigned long long barriers[STAGE_COUNT];  // a phase completes when a copy has arrived
  unsigned release_counts[STAGE_COUNT];
};
static_assert(sizeof(SharedMemory) <= 217 << 10, "mirrors WGMMA_SHARED_BYTES");

// Copy number `index` goes to stage `first_stage + index % DEPTH`.
template <int DEPTH>
struct Ring {
  SharedMemory& memory;
  const Operand& source;
  int first_stage, step_count, copy_count;
  int first_tile, tile_stride;

  __device__ __forceinline__ void start_copy(unsigned index) const {
    const int stage = first_stage + index % DEPTH, round = index / step_count;
    const Halves* from =
        source.get_address(first_tile + round * tile_stride, index - round * step_count);
    const unsigned barrier = get_shared_address(memory.barriers + stage);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 : : "r"(barrier), "n"(STAGE_BYTES) : "memory");
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        :
        : "r"(get_shared_address(memory.stages[stage])), "l"(__cvta_generic_to_global(from)),
          "n"(STAGE_BYTES), "r"(barrier)
        : "memory");
  }

  __device__ __forceinline__ void start_first_copies() const {
#pragma unroll 1
    for (int index = 0; index < min(DEPTH, copy_count); ++index) start_copy(index);
  }

  // Returns the stage's wgmma descriptor: its address, 1,024 bytes between groups of eight rows,
  // and the 128-byte swizzle.
  __device__ __forceinline__ unsigned long long wait_for_copy(unsigned index) const {
    const int stage = first_stage + index % DEPTH;
    asm volatile("{ .reg .pred has_arrived, can_retry; .reg .u32 attempts; mov.u32 attempts, 0;\n"
                 "RETRY: mbarrier.try_wait.parity.shared::cta.b64 has_arrived, [%0], %1;\n"
                 "@has_arrived bra DONE;\n"
                 "add.u32 attempts, attempts, 1; setp.lt.u32 can_retry, attempts, %2;\n"
                 "@can_retry bra RETRY; trap;\n"
                 "DONE: }"
                 : : "r"(get_shared_address(memory.barriers + stage)), "r"(index / DEPTH % 2),
                     "n"(MAX_WAIT_ATTEMPTS) : "memory");
    return (get_shared_address(memory.stages[stage]) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 |
           1ull << 62;
  }

  // One lane of each of the `reader_count` warps calls this when its products have read the stage.
  __device__ __forceinline__ void release(unsigned index, unsigned reader_count) const {
    if (index + DEPTH >= copy_count) return;
    unsigned earlier_count;  // the increment wraps to 0 for the stage's next use
    asm volatile("atom.relaxed.cta.shared.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier_count)
                 : "r"(get_shared_address(memory.release_counts + first_stage + index % DEPTH)),
                   "r"(reader_count - 1) : "memory");
    if (earlier_count == reader_count - 1) start_copy(index + DEPTH);
  }
};

#define FRAGMENT(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define FOUR_FRAGMENTS(n) FRAGMENT(n), FRAGMENT(n + 1), FRAGMENT(n + 2), FRAGMENT(n + 3)

// 64 queries by 128 targets by 16 features.
__device__ __forceinline__ void start_product(float (&c)[16][4], unsigned long long a,
                                              unsigned long long b, int accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, %64, %65, p, 1, 1, 0, 0; }"
      : FOUR_FRAGMENTS(0), FOUR_FRAGMENTS(4), FOUR_FRAGMENTS(8), FOUR_FRAGMENTS(12)
      : "l"(a), "l"(b), "r"(accumulate));
}

// The descriptors count addresses in chunks of 16 bytes.
__device__ __forceinline__ void start_stage_products(Products& products, unsigned long long queries,
                                                     unsigned long long targets, int step) {
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
#pragma unroll
  for (int chunk = 0; chunk < PLANE_CHUNKS; chunk += 2)
#pragma unroll
    for (int m = 0; m < 2; ++m)
      start_product(products.fragments[m], queries + m * TILE_CHUNKS / 2 + chunk, targets + chunk,
                    step | chunk);
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

__device__ __forceinline__ void wait_for_products(Products& products) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");
  // The compiler must not read an accumulator before the wait.
#pragma unroll
  for (int n = 0; n < 32; ++n) {
    auto& c = products.fragments[n / 16];
    asm volatile("" : FRAGMENT(n % 16) : : "memory");
  }
}

template <class LoadColumn, class Epilogue>
__device__ __forceinline__ void multiply_tiles(const Operand& queries, const Operand& targets,
                                               int term_count, int tile_count,
                                               LoadColumn load_column, Epilogue epilogue) {
  SharedMemory& memory = *reinterpret_cast<SharedMemory*>(dynamic_shared);
  // The shuffle tells the compiler that the branches on `group` do not split a warp.
  const int group = __shfl_sync(FULL_WARP_MASK, get_warpgroup(), 0);
  const int step_count = term_count * queries.plane_count;
  const int round_count = (tile_count - group + 1) / WARPGROUPS;
  const bool is_resident = step_count <= QUERY_STAGES;
  const int query_copy_count = step_count * (is_resident ? 1 : (tile_count + 1) / WARPGROUPS);
  const Ring<QUERY_STAGES> query_ring{memory, queries, 0, step_count, query_copy_count, 0, 0};
  const Ring<TARGET_STAGES> target_ring{memory,     targets, QUERY_STAGES + group * TARGET_STAGES,
                                        step_count, step_count * round_count, group, WARPGROUPS};
  if (threadIdx.x < STAGE_COUNT) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
                 : : "r"(get_shared_address(memory.barriers + threadIdx.x)) : "memory");
    memory.release_counts[threadIdx.x] = 0;
    asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
  }
  __syncthreads();
  if (threadIdx.x % WARPGROUP_THREADS == 0) target_ring.start_first_copies();
  if (threadIdx.x == WARP_LANES) query_ring.start_first_copies();
  __syncwarp();
  if (group == 1) asm volatile("bar.sync %0, %1;" : : "n"(LEAD_BARRIER), "n"(THREADS) : "memory");

  for (int round = 0, index = 0; round < round_count; ++round) {
    const int tile = WARPGROUPS * round + group, column = threadIdx.x % WARPGROUP_THREADS;
    const int query_readers = GROUP_WARPS * min(tile_count - WARPGROUPS * round, WARPGROUPS);
    const auto release_stages = [&](int released) {
      if (get_lane() == 0) {
        target_ring.release(released, GROUP_WARPS);
        query_ring.release(released, query_readers);
      }
      __syncwarp();
    };
    const Column loaded_column = load_column(tile * TILE + column);
    Products products = {};  // overwritten, but NVRTC 12 serializes wgmma on undefined registers
#pragma unroll 1
    for (int step = 0; step < step_count; ++step, ++index) {
      start_stage_products(products, query_ring.wait_for_copy(is_resident ? step : index),
                           target_ring.wait_for_copy(index), step);
      asm volatile("wgmma.wait_group.sync.aligned 1;" : : : "memory");
      if (step) release_stages(index - 1);
      if (group == 0 && index == min(step_count - 1, MAX_LEAD_STEPS))
        asm volatile("bar.arrive %0, %1;" : : "n"(LEAD_BARRIER), "n"(THREADS) : "memory");
    }
    Column* columns = memory.columns[round % 2][group];
    columns[column] = loaded_column;
    asm volatile("bar.sync %0, %1;"
                 :
                 : "r"(GROUP_BARRIERS + group), "n"(WARPGROUP_THREADS)
                 : "memory");
    wait_for_products(products);
    release_stages(index - 1);
    epilogue(tile, products, columns);
  }
}
