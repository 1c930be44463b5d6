// Launches a kernel and checks the result. A kernel's shared memory is one struct, which both its launch and its body
// name: launch<Shared>(...) and shared_memory<Shared>().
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

// C++20's std::type_identity. It keeps `launch` from deducing types from its arguments, so that each is converted to
// the type of the kernel's parameter.
template <class T>
struct TypeIdentity {
  using Type = T;
};

// The grid has one dimension, because the other two end at 65,535.
template <class Shared = NoSharedMemory, class... Parameters>
void launch(const Call& call, void (*kernel)(Parameters...), int64_t blocks, int threads,
            typename TypeIdentity<Parameters>::Type... arguments) {
  static_assert(sizeof(Shared) <= 48 * 1024, "A kernel must opt in to more than 48 KB of shared memory.");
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
