// Checked launches. A kernel's shared memory is one struct, named in its launch and in its body.
#pragma once

#include <climits>
#include <stdexcept>
#include <string>

#include "call.h"
#include "intrinsics.cuh"
#include "numbers.cuh"

namespace tae {

struct NoSharedMemory {};

template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  return *static_cast<Shared*>(dynamic_shared_memory());
}

template <class T>
struct Exactly {  // keeps a parameter out of deduction, so that an argument is converted to the kernel's type
  using Type = T;
};

// Grids have one dimension: the other two end at 65,535.
template <class Shared = NoSharedMemory, class... Parameters>
void launch(const Call& call, void (*kernel)(Parameters...), int64_t blocks, int threads,
            typename Exactly<Parameters>::Type... arguments) {
  static_assert(sizeof(Shared) <= 48 * 1024, "what every GPU grants without being asked");
  if (blocks > INT_MAX) throw std::length_error("tae_fast: this batch needs over 2^31 CUDA blocks; split it.");
  void* addresses[] = {&arguments...};
  const cudaError_t error =
      cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads), addresses,
                       std::is_empty_v<Shared> ? 0 : sizeof(Shared), static_cast<cudaStream_t>(call.stream));
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("tae_fast: a CUDA launch failed: ") + cudaGetErrorString(error));
  }
}

}  // namespace tae
