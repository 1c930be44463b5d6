// The only code that is not plain C++ over CUDA's headers. A host compiler must find these names in <cuda_runtime.h>.
#pragma once

#include <cuda_runtime.h>

#ifdef __CUDACC__

#undef NDEBUG  // the check of offsets and indices is part of the interface
#include <cassert>
#define TAE_DEVICE_ASSERT(condition, message) assert((condition) && message)

// Marks bytes of scratch that no kernel may touch, for a sanitizer.
#define TAE_FORBID(address, bytes)

// One special-function instruction each, within 1 ulp and 2 ulp. Subnormal arguments and results count as zero.
__device__ __forceinline__ float approximate_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float approximate_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ void* dynamic_shared_memory() {
  extern __shared__ __align__(32) unsigned char shared_bytes[];
  return shared_bytes;
}

#endif
