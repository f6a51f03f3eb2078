// Inline PTX for the instructions whose intrinsics need the toolkit's headers.
//
// The emulation supplies its own model of each function inside the #ifdef, and runs the rest.
#pragma once

// Four registers of two float16 values each.
struct __align__(16) Halves {
  unsigned pairs[4];
};

#ifdef __CUDACC__

// One instruction, with a relative error of at most 2^-22.
__device__ __forceinline__ float approximate_rsqrt(float value) {
  float inverse_root;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse_root) : "f"(value));
  return inverse_root;
}

__device__ __forceinline__ unsigned get_shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}

// Lanes 8j to 8j + 7 point at the rows of matrix j. Lane l gets, in out[j], columns 2 * (l % 4)
// and the next of its row l / 4.
__device__ __forceinline__ void load_matrices(unsigned (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(get_shared_address(row))
               : "memory");
}

__device__ __forceinline__ void mma_16x8x8(float (&c)[4], unsigned a0, unsigned a1, unsigned b0) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(b0));
}

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ void mma_16x8x16(float (&c)[4], const unsigned (&a)[4], unsigned b0,
                                            unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Copies 16 bytes. Only data that this block will read again is worth keeping in L1.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool is_reused) {
  const unsigned to = get_shared_address(shared);
  const unsigned long long from = __cvta_generic_to_global(global);
  if (is_reused)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" : : "r"(to), "l"(from) : "memory");
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(to), "l"(from) : "memory");
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" : : : "memory");
}
#endif

#endif  // __CUDACC__

// A Copy from global to shared memory overlaps the work between `start` and `finish`.
// It is complete after the wait_for_copies that follows.
#if __CUDA_ARCH__ >= 800

struct Copy {
  __device__ void start(Halves* shared, const Halves* global, bool is_reused) {
    copy_async(shared, global, is_reused);
  }
  __device__ void finish(Halves*) {}
};

#else  // sm_75 copies through registers, and multiplies 8 features at a time

struct Copy {
  Halves staged;
  __device__ void start(Halves*, const Halves* global, bool) { staged = *global; }
  __device__ void finish(Halves* shared) { *shared = staged; }
};

__device__ __forceinline__ void wait_for_copies() {}

__device__ __forceinline__ void mma_16x8x16(float (&c)[4], const unsigned (&a)[4], unsigned b0,
                                            unsigned b1) {
  mma_16x8x8(c, a[0], a[1], b0);
  mma_16x8x8(c, a[2], a[3], b1);
}

#endif
