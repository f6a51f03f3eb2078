// The part of CUDA C++ that the kernels use, for g++.
#pragma once
#include <link.h>

#include <type_traits>
#include <utility>

#include "fibers.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Shared memory is this library's thread-local segment, so that it can be found and poisoned.
#define __shared__ thread_local
#define __syncthreads() emulation::suspend(emulation::AT_BARRIER, __LINE__)

constexpr int MAX_DYNAMIC_SHARED_BYTES = 68 << 10;  // 64 KB, and a margin to watch
__shared__ __align__(1024) unsigned char dynamic_shared[MAX_DYNAMIC_SHARED_BYTES];

// CUDA overloads these for float and double. <cmath> would double the time to compile.
#define UNARY(name)                                             \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                        \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(asin) UNARY(cos) UNARY(fabs) UNARY(sin) UNARY(sqrt) BINARY(pow)
template <class T> T fmin(T x, T y) { return x < y || y != y ? x : y; }
template <class T> T fmax(T x, T y) { return x > y || y != y ? x : y; }
template <class T> T min(T x, T y) { return x < y ? x : y; }
template <class T> T max(T x, T y) { return x > y ? x : y; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline long long __float2ll_rn(float x) { return __builtin_llrintf(x); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __dmul_rn(double x, double y) { return x * y; }
inline int atomicAdd(int* at, int value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
inline void atomicAdd(unsigned long long* at, unsigned long long value) { *at += value; }
inline void atomicOr(unsigned long long* at, unsigned long long value) { *at |= value; }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

namespace emulation {

template <class T> T shuffle(unsigned mask, T value, int source_lane, int line) {
  if (mask != ~0u) abort();  // partial masks are not modeled
  struct Operands { T sent, received; int source; } mine{value, {}, source_lane};
  with_whole_warp(
      [](void** lanes) {
        auto* all = reinterpret_cast<Operands**>(lanes);
        for (int i = 0; i < WARP; ++i) all[i]->received = all[all[i]->source % WARP]->sent;
      },
      &mine, line);
  return mine.received;
}

inline unsigned ballot(unsigned mask, bool vote, int line) {
  if (mask != ~0u) abort();
  unsigned mine = vote;
  with_whole_warp(
      [](void** lanes) {
        unsigned votes = 0;
        for (int i = 0; i < WARP; ++i) votes |= *static_cast<unsigned*>(lanes[i]) << i;
        for (int i = 0; i < WARP; ++i) *static_cast<unsigned*>(lanes[i]) = votes;
      },
      &mine, line);
  return mine;
}

}  // namespace emulation

#define __shfl_sync(mask, value, lane) emulation::shuffle(mask, value, lane, __LINE__)
#define __shfl_xor_sync(mask, value, bits) __shfl_sync(mask, value, threadIdx.x ^ (bits))
#define __ballot_sync(mask, vote) emulation::ballot(mask, vote, __LINE__)

#include "ptx_model.h"

namespace emulation {

struct Span { unsigned char* start; size_t size; };

static Span find_shared_memory() {
  Span span{dynamic_shared, 0};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* found) {
        Span& span = *static_cast<Span*>(found);
        auto* start = static_cast<unsigned char*>(library->dlpi_tls_data);
        for (int i = 0; i < library->dlpi_phnum; ++i) {
          const auto& segment = library->dlpi_phdr[i];
          if (segment.p_type == PT_TLS && start && size_t(span.start - start) < segment.p_memsz) {
            span = {start, segment.p_memsz};
            return 1;
          }
        }
        return 0;
      },
      &span);
  return span;
}

// Writes a role (value, read or write) and a NumPy type code, as in "rf4 ".
template <class Parameter> char* describe(char* out) {
  using Element = std::remove_pointer_t<Parameter>;
  *out++ = !std::is_pointer_v<Parameter> ? 'v' : std::is_const_v<Element> ? 'r' : 'w';
  constexpr bool is_float = std::is_floating_point_v<Element> || std::is_enum_v<Element>;  // Float16
  *out++ = is_float ? 'f' : std::is_signed_v<Element> ? 'i' : 'u';
  *out++ = '0' + sizeof(Element);
  *out++ = ' ';
  return out;
}

template <class... Parameters> const char* describe_all(void (*)(Parameters...)) {
  static char text[4 * sizeof...(Parameters) + 1];
  char* out = text;
  ((out = describe<Parameters>(out)), ...);
  return text;
}

static unsigned long long* argument_slots;

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), std::index_sequence<I...>) {
  kernel(*reinterpret_cast<Parameters*>(argument_slots + I)...);
}

template <class... Parameters> void call(void (*kernel)(Parameters...)) {
  call(kernel, std::index_sequence_for<Parameters...>{});
}

static const char* run_grid(int blocks, int threads, int dynamic_bytes, bool reverse) {
  gridDim.x = blocks;
  blockDim.x = threads;
  const Span shared = find_shared_memory();
  for (int i = 0; i < blocks; ++i) {
    blockIdx.x = reverse ? blocks - 1 - i : i;
    memset(shared.start, 0xff, shared.size);
    forget_copies();
    if (const char* problem = run_block(reverse)) return problem;
    for (int byte = dynamic_bytes; byte < dynamic_bytes + 4096; ++byte)
      if (dynamic_shared[byte] != 0xff) return "wrote past its dynamic shared memory";
  }
  return nullptr;
}

}  // namespace emulation

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define EXPORT_KERNEL(...)                                                                      \
  EXPORTED const char* describe_parameters() { return emulation::describe_all(__VA_ARGS__); }   \
  EXPORTED const char* run_kernel(int blocks, int threads, int dynamic_bytes, int reverse,      \
                                  unsigned long long* slots) {                                  \
    emulation::argument_slots = slots;                                                          \
    emulation::thread_body = [] { emulation::call(__VA_ARGS__); };                              \
    return emulation::run_grid(blocks, threads, dynamic_bytes, reverse);                        \
  }
