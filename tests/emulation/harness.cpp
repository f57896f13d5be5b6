// Runs a kernel that was compiled to a library, and prints its sector counts.
// Usage: harness LIBRARY COUNT_SECTORS BLOCKS THREADS SHARED_BYTES OUTPUT_FILE OUTPUT_BYTES ARGUMENT...
// An argument is a file for an input pointer and a number for a scalar.
#include <dlfcn.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "sectors.h"
//
#include "hardware.cuh"

Index threadIdx, blockIdx;

namespace {

constexpr int kMostThreads = 1024, kStackBytes = 64 * 1024;
enum State { kRunnable, kAtBarrier, kAtShuffle, kDone };
using Place = void* [5];  // for __builtin_setjmp, which is far quicker than swapcontext
struct Thread {
  Place place;
  State state;
  float offered, received;
  int lane_mask;
} threads[kMostThreads];
Place scheduler;

bool (*entry)(const Argument*, int);
Argument arguments[40];
int argument_count;
void* shared_memory;
bool counts_sectors;
Sectors sectors;

void fail(const char* why) {
  fprintf(stderr, "block %u: %s\n", blockIdx.x, why);
  _Exit(1);
}

__attribute__((noipa)) void jump(Place to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_to(Place to, Place from) {
  if (!__builtin_setjmp(from)) jump(to);
}

void yield(State state) {
  threads[threadIdx.x].state = state;
  switch_to(scheduler, threads[threadIdx.x].place);
}

void thread_main() {
  for (;;) {
    yield(kDone);
    if (!entry(arguments, argument_count)) fail("the launch and the kernel disagree on the parameters");
  }
}

__attribute__((noipa)) void start_thread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, thread_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Runs a warp until all of it is done or at a barrier, so that other warps are as far behind as they can be.
void run_warp(int first, bool backwards) {
  Thread* warp = threads + first;
  for (;;) {
    int shuffling = 0;
    for (int i = 0; i < 32; ++i) {
      const int lane = backwards ? 31 - i : i;
      threadIdx.x = first + lane;
      if (warp[lane].state == kRunnable) switch_to(warp[lane].place, scheduler);
      shuffling += warp[lane].state == kAtShuffle;
    }
    sectors.warp_meets();
    if (shuffling == 0) return;
    if (shuffling < 32) fail("part of a warp is missing from a shuffle");
    for (int lane = 0; lane < 32; ++lane) {
      warp[lane].received = warp[lane ^ warp[lane].lane_mask].offered;
      warp[lane].state = kRunnable;
    }
  }
}

void run_block(int count) {
  const bool backwards = blockIdx.x % 2;  // a missing barrier shows in one order or the other
  for (int waiting = count; waiting > 0;) {
    if (waiting < count) fail("part of a block is missing from a barrier");
    for (int i = 0; i < count; ++i) threads[i].state = kRunnable;
    for (int first = 0; first < count; first += 32) run_warp(backwards ? count - 32 - first : first, backwards);
    waiting = 0;
    for (int i = 0; i < count; ++i) waiting += threads[i].state == kAtBarrier;
  }
  sectors.block_ends();
}

// Aligned as a GPU's, and of exactly this size, so that the sanitizer sees the first byte beyond. It starts as NaN.
void* allocate(size_t bytes) {
  void* memory;
  if (posix_memalign(&memory, 256, bytes)) fail("out of memory");
  return memset(memory, 0xff, bytes);
}

Argument read_argument(const char* text) {
  if (text[0] != '/') return {nullptr, atoi(text)};
  FILE* file = fopen(text, "rb");
  fseek(file, 0, SEEK_END);
  const size_t bytes = ftell(file);
  rewind(file);
  void* data = allocate(bytes);
  if (fread(data, 1, bytes, file) != bytes) fail("short read");
  fclose(file);
  return {data, 0};
}

float flushed(float a) { return fabsf(a) < FLT_MIN ? 0.0f : a; }

}  // namespace

void __syncthreads() { yield(kAtBarrier); }

float __shfl_xor_sync(unsigned mask, float value, int lane_mask) {
  if (mask != ~0u || lane_mask >= 32) fail("only whole-warp shuffles are emulated");
  Thread& self = threads[threadIdx.x];
  self.offered = value;
  self.lane_mask = lane_mask;
  yield(kAtShuffle);
  return self.received;
}

void* launch_shared() { return shared_memory; }

void note_access(const void* address, bool is_write) {
  if (counts_sectors) sectors.note(__builtin_return_address(0), threadIdx.x % 32, address, is_write);
}

int min(int a, int b) { return a < b ? a : b; }
int max(int a, int b) { return a > b ? a : b; }
int atomicAdd(int* address, int value) { return (*address += value) - value; }
int __float2int_rz(float a) { return a != a ? 0 : a >= 0x1p31f ? INT_MAX : a <= -0x1p31f ? INT_MIN : int(a); }
float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
float __fadd_rn(float a, float b) { return a + b; }
float __fsub_rn(float a, float b) { return a - b; }
float __fmul_rn(float a, float b) { return a * b; }
float __fdiv_rn(float a, float b) { return a / b; }
float __frcp_rn(float a) { return 1.0f / a; }
void sincospif(float a, float* sine, float* cosine) { *sine = sin(M_PI * a), *cosine = cos(M_PI * a); }
float exp2_flushed(float a) { return flushed(exp2f(a)); }
float log2_flushed(float a) { return __log2f(flushed(a)); }

int main(int argc, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) fail(dlerror());
  entry = reinterpret_cast<decltype(entry)>(dlsym(library, "entry"));
  counts_sectors = atoi(argv[2]);
  const int blocks = atoi(argv[3]), count = atoi(argv[4]), shared_bytes = atoi(argv[5]);
  const size_t output_bytes = atol(argv[7]);
  if (count % 32 || count > kMostThreads) fail("a block must be whole warps, and at most 1024 threads");
  for (int i = 8; i < argc; ++i) arguments[argument_count++] = read_argument(argv[i]);
  void* output = arguments[argument_count++].pointer = allocate(output_bytes);
  shared_memory = allocate(shared_bytes);
  for (threadIdx.x = 0; threadIdx.x < static_cast<unsigned>(count); ++threadIdx.x) start_thread();
  for (blockIdx.x = 0; blockIdx.x < static_cast<unsigned>(blocks); ++blockIdx.x) {
    memset(shared_memory, 0xff, shared_bytes);
    run_block(count);
  }
  FILE* file = fopen(argv[6], "wb");
  fwrite(output, 1, output_bytes, file);
  fclose(file);
  sectors.print();
}
