// Runs the threads of one block as fibers on one CPU thread.
//
// Each warp runs as far ahead of the others as barriers allow, and each lane as far as warp
// operations allow. A missing barrier thus shows in one of the two orders.
#pragma once
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Index { unsigned x; };  // the kernels use one-dimensional grids only
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

constexpr int WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 32 << 10;

enum State { UNBORN, RUNNABLE, AT_WARP_OPERATION, AT_BARRIER, FINISHED };

struct Fiber {
  jmp_buf resume_point;
  State state;
  int line;  // where it waits: all threads must wait at the same place
};

static Fiber fibers[MAX_THREADS];
static jmp_buf scheduler;
static void (*thread_body)();

// A warp operation runs once, after all 32 lanes have left a pointer to their operands.
using WarpOperation = void (*)(void** operands);
static WarpOperation warp_operation;
static void* warp_operands[WARP];

// `noipa`: the compiler must assume that other threads change memory meanwhile.
__attribute__((noipa)) static void suspend(State state, int line) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  self.line = line;
  if (!_setjmp(self.resume_point)) _longjmp(scheduler, 1);
}

static inline void with_whole_warp(WarpOperation operation, void* operands, int line) {
  warp_operation = operation;
  warp_operands[threadIdx.x % WARP] = operands;
  suspend(AT_WARP_OPERATION, line);
}

static void serve_blocks() {
  for (;;) {
    thread_body();
    suspend(FINISHED, 0);
  }
}

// A context switch makes a system call, so it is used only to give a fiber its stack.
static void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, serve_blocks, 0);
  setcontext(&context);
}

__attribute__((noipa)) static void resume(int thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].state == UNBORN) start_fiber();
  _longjmp(fibers[thread].resume_point, 1);
}

static bool wait_together(const Fiber* first, int count) {
  for (int i = 1; i < count; ++i)
    if (first[i].state != first->state || first[i].line != first->line) return false;
  return true;
}

static bool run_warp_to_barrier(int first, bool reverse) {
  for (;;) {
    for (int i = 0; i < WARP; ++i) resume(first + (reverse ? WARP - 1 - i : i));
    if (!wait_together(fibers + first, WARP)) return false;
    if (fibers[first].state != AT_WARP_OPERATION) return true;
    warp_operation(warp_operands);
  }
}

// Returns what went wrong, or null.
static const char* run_block(bool reverse) {
  const int threads = blockDim.x;
  for (bool together = true; together;) {
    for (int i = 0; together && i < threads; i += WARP)
      together = run_warp_to_barrier(reverse ? threads - WARP - i : i, reverse);
    together = together && wait_together(fibers, threads);
    if (together && fibers[0].state == FINISHED) return nullptr;
  }
  memset(fibers, 0, sizeof fibers);  // they are stuck inside the kernel: start new ones next time
  return "threads diverged at a barrier or a warp operation";
}

}  // namespace emulation
