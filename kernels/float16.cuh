// The 16-bit floating-point types, without the toolkit's headers.
#pragma once

enum class Float16 : unsigned short {};
using BFloat16 = unsigned short;  // the upper half of a float

#ifdef __CUDACC__  // the emulation supplies its own

__device__ __forceinline__ unsigned short to_half(float value) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

__device__ __forceinline__ float from_half(unsigned short half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

#endif
