// Models of the PTX wrappers in kernels/ptx.cuh and kernels/float16.cuh.
#pragma once
#include "fibers.h"

inline unsigned short to_half(float value) {
  return __builtin_bit_cast(unsigned short, _Float16(value));
}

// By hand, since the library's conversion would take most of the time of a product.
inline float from_half(unsigned short half) {
  const unsigned sign = (half & 0x8000u) << 16, magnitude = half & 0x7fffu;
  if (magnitude >= 0x7c00) return __builtin_bit_cast(float, sign | 0x7f800000 | magnitude << 13);
  const float tiny = magnitude * 0x1p-24f;
  const unsigned bits =
      magnitude < 0x400 ? __builtin_bit_cast(unsigned, tiny) : (magnitude << 13) + (112 << 23);
  return __builtin_bit_cast(float, sign | bits);
}

#ifndef __CUDA_ARCH__

namespace emulation {
inline void forget_copies() {}
}  // namespace emulation

#else

inline float approximate_rsqrt(float value) { return 1 / __builtin_sqrtf(value); }

namespace emulation {

inline void require_aligned(const void* address) {
  if (reinterpret_cast<size_t>(address) % 16) abort();
}

struct MatrixLoad { unsigned* out; const void* row; };

static void run_matrix_load(void** operands) {
  auto* lanes = reinterpret_cast<MatrixLoad**>(operands);
  for (int lane = 0; lane < WARP; ++lane)
    for (int j = 0; j < 4; ++j)
      lanes[lane]->out[j] = static_cast<const unsigned*>(lanes[8 * j + lane / 4]->row)[lane % 4];
}

// One step of a tensor core, for one row of eight outputs. The eight products are exact. They and
// the running sum are cut to 25 bits below the largest of them, and their sum is cut to 24. That is
// an A100 as Khattak and Mikaitis model it; an H100 keeps one more bit.
__attribute__((optimize("O3"), target_clones("avx2", "default"), no_sanitize("undefined")))
static void add_eight_products(float (&sums)[8], const float (&a)[8], const float (&b)[8][8]) {
  float terms[9][8], unit[8], per_unit[8], poison[8];
  int top[8], units[8];
  for (int n = 0; n < 8; ++n) terms[8][n] = sums[n], top[n] = 32 << 23, units[n] = poison[n] = 0;
  for (int k = 0; k < 8; ++k)
    for (int n = 0; n < 8; ++n) terms[k][n] = a[k] * b[k][n];
  for (int k = 0; k < 9; ++k)
    for (int n = 0; n < 8; ++n) {
      const int exponent = __builtin_bit_cast(int, terms[k][n]) & 0x7f800000;
      top[n] = exponent > top[n] ? exponent : top[n];
      poison[n] += terms[k][n] * 0;  // NaN if any term is not finite
    }
  for (int n = 0; n < 8; ++n) {
    unit[n] = __builtin_bit_cast(float, top[n] - (24 << 23));
    per_unit[n] = 1 / unit[n];
  }
  for (int k = 0; k < 9; ++k)
    for (int n = 0; n < 8; ++n) units[n] += int(terms[k][n] * per_unit[n]);
  for (int n = 0; n < 8; ++n) {
    const float nearest = units[n];
    const bool rounded_away = __builtin_abs(int(nearest)) > __builtin_abs(units[n]);
    const int truncated = __builtin_bit_cast(int, nearest) - rounded_away;
    sums[n] = __builtin_bit_cast(float, truncated) * unit[n] + poison[n];
  }
}

struct Product { float* c; unsigned a[4], b[2]; };

template <int STEPS> void run_product(void** operands) {
  auto* lanes = reinterpret_cast<Product**>(operands);
  float a[STEPS][16][8], b[STEPS][8][8], c[16][8];
  for (int lane = 0; lane < WARP; ++lane)
    for (int half = 0; half < 2; ++half) {
      const Product& mine = *lanes[lane];
      const int group = lane / 4, k = lane % 4 * 2 + half;
      for (int step = 0; step < STEPS; ++step) {
        a[step][group][k] = from_half(mine.a[2 * step] >> 16 * half);
        a[step][group + 8][k] = from_half(mine.a[2 * step + 1] >> 16 * half);
        b[step][k][group] = from_half(mine.b[step] >> 16 * half);
      }
      c[group][k] = mine.c[half];
      c[group + 8][k] = mine.c[2 + half];
    }
  for (int step = 0; step < STEPS; ++step)
    for (int row = 0; row < 16; ++row) add_eight_products(c[row], a[step][row], b[step]);
  for (int lane = 0; lane < WARP; ++lane)
    for (int e = 0; e < 4; ++e) lanes[lane]->c[e] = c[lane / 4 + e / 2 * 8][lane % 4 * 2 + e % 2];
}

struct PendingCopies {
  struct { void* to; const void* from; } copies[16];
  int count;
};
static PendingCopies pending[MAX_THREADS];

inline void forget_copies() {
  for (PendingCopies& of_thread : pending) of_thread.count = 0;
}

}  // namespace emulation

__attribute__((noinline)) static void load_matrices(unsigned (&out)[4], const void* row,
                                                    int line = __builtin_LINE()) {
  emulation::require_aligned(row);
  emulation::MatrixLoad mine{out, row};
  emulation::with_whole_warp(emulation::run_matrix_load, &mine, line);
}

inline void mma_16x8x8(float (&c)[4], unsigned a0, unsigned a1, unsigned b0,
                       int line = __builtin_LINE()) {
  emulation::Product mine{c, {a0, a1}, {b0}};
  emulation::with_whole_warp(emulation::run_product<1>, &mine, line);
}

#if __CUDA_ARCH__ >= 800
inline void mma_16x8x16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1,
                        int line = __builtin_LINE()) {
  emulation::Product mine{c, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  emulation::with_whole_warp(emulation::run_product<2>, &mine, line);
}

// The old contents may vanish at once, and the new ones need not come before the wait.
inline void copy_async(void* shared, const void* global, bool) {
  emulation::require_aligned(shared);
  emulation::require_aligned(global);
  memset(shared, 0xff, 16);
  auto& mine = emulation::pending[threadIdx.x];
  mine.copies[mine.count++] = {shared, global};
}

inline void wait_for_copies() {
  auto& mine = emulation::pending[threadIdx.x];
  for (int i = 0; i < mine.count; ++i) memcpy(mine.copies[i].to, mine.copies[i].from, 16);
  mine.count = 0;
}
#endif

#endif
