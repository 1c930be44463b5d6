// The only code here that a host compiler cannot take. The tests emulate the kernels on a CPU, and their stand-in for
// <cuda_runtime.h> defines these same names.
#pragma once

#include <cuda_runtime.h>

#ifdef __CUDACC__

#undef NDEBUG  // The asserts on offsets and indices must stay in a release build.
#include <cassert>
#define TAE_DEVICE_ASSERT(condition, message) assert((condition) && message)

// Marks bytes of scratch that no kernel may touch. Only the emulation under AddressSanitizer makes use of it.
#define TAE_POISON(address, bytes)

// One instruction, within 1 ulp. Subnormal arguments and results count as zero.
__device__ __forceinline__ float approximate_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// One instruction, within 2 ulp. Subnormal arguments and results count as zero.
__device__ __forceinline__ float approximate_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Tensor cores need the alignment to 32 bytes.
__device__ __forceinline__ void* dynamic_shared_memory() {
  extern __shared__ __align__(32) unsigned char shared_bytes[];
  return shared_bytes;
}

#endif
