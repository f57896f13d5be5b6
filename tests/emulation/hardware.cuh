// Stands in for CUDA, so that a kernel's own source compiles for the CPU. It includes nothing, which keeps that quick.
// harness.cpp runs a block's threads as fibres, which switch at barriers and shuffles.
#pragma once

#define __global__
#define __device__
#ifdef ALWAYS_INLINE
#define __forceinline__ inline __attribute__((always_inline))
#else
#define __forceinline__ inline
#endif
#define __launch_bounds__(...)
#define __shared__ static

using __half = _Float16;
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int lane_mask);
void* launch_shared();
void note_access(const void* address, bool is_write);

// The sanitizers check each access's bounds and alignment.
template <class T>
__forceinline__ T read_global(const T* address) {
  note_access(address, false);
  return *address;
}

template <class T>
__forceinline__ void write_global(T* address, T value) {
  note_access(address, true);
  *address = value;
}

#define memcpy __builtin_memcpy
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define floorf __builtin_floorf
#define ceilf __builtin_ceilf
#define roundf __builtin_roundf
#define exp2f __builtin_exp2f
#define __log2f __builtin_log2f

int min(int a, int b);
int max(int a, int b);
int atomicAdd(int* address, int value);
int __float2int_rz(float a);
float __int_as_float(int bits);
float __fadd_rn(float a, float b);
float __fsub_rn(float a, float b);
float __fmul_rn(float a, float b);
float __fdiv_rn(float a, float b);
float __frcp_rn(float a);
void sincospif(float a, float* sine, float* cosine);
float exp2_flushed(float a);
float log2_flushed(float a);

// What the harness passes for one parameter.
struct Argument {
  void* pointer;
  int scalar;

  operator int() const { return scalar; }
  template <class T>
  operator T*() const {
    return static_cast<T*>(pointer);
  }
};

// False if the launch and the kernel disagree on the number of parameters.
template <class... Parameters>
bool call(void (*kernel)(Parameters...), const Argument* next, int count) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  if (count != sizeof...(Parameters)) return false;
  Call{kernel, static_cast<Parameters>(*next++)...};  // braces fix the order
  return true;
}
