// The part of CUDA that csrc/cuda uses, for a host compiler. scheduler.cpp runs the threads.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;  // grids and blocks have one dimension
  explicit dim3(unsigned x = 0) : x(x) {}
};
extern dim3 threadIdx, blockIdx;

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
const char* cudaGetErrorString(cudaError_t error);
inline const char* cudaGetErrorName(cudaError_t error) { return error ? "cudaErrorLaunchFailure" : "cudaSuccess"; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }

namespace emulation {

cudaError_t run_grid(unsigned blocks, unsigned threads, std::size_t shared_bytes, void (*body)(void*), void* closure);
void fail(const char* message);  // the launch returns an error with the first such message
void* shared_memory();

// `line` tells one call from another: all who meet must come from the same.
void block_barrier(int line);
void warp_barrier(unsigned lanes, int line);
const std::uint64_t* warp_exchange(unsigned lanes, std::uint64_t value, int line);  // every lane's value

template <class... Parameters, std::size_t... Index>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<Index...>) {
  kernel(*static_cast<Parameters*>(arguments[Index])...);
}

// As the special-function unit: subnormals are flushed, and a result is off by as many ulp as PTX allows, in a quarter
// of all cases. A power of two stays exact.
inline float flush(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }
inline float blur(float x, int ulps) {
  std::uint32_t bits;
  std::memcpy(&bits, &x, 4);
  const int errors[8] = {0, ulps, 0, -1, 0, 1, -ulps, 0};
  if (std::isnormal(x) && bits << 9) bits += errors[bits * 2654435761u >> 29];
  std::memcpy(&x, &bits, 4);
  return flush(x);
}

}  // namespace emulation

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t) {
  auto body = [=] { emulation::call(kernel, arguments, std::index_sequence_for<Parameters...>()); };
  return emulation::run_grid(
      grid.x, block.x, shared_bytes, [](void* closure) { (*static_cast<decltype(body)*>(closure))(); }, &body);
}

inline void __syncthreads(int line = __builtin_LINE()) { emulation::block_barrier(line); }
inline void __syncwarp(unsigned lanes = ~0u, int line = __builtin_LINE()) { emulation::warp_barrier(lanes, line); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }

inline unsigned __ballot_sync(unsigned lanes, bool vote, int line = __builtin_LINE()) {
  const std::uint64_t* votes = emulation::warp_exchange(lanes, vote, line);
  unsigned result = 0;
  for (int lane = 0; lane < 32; ++lane) result |= static_cast<unsigned>(votes[lane]) << lane;
  return result;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance, int line = __builtin_LINE()) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = emulation::warp_exchange(lanes, bits, line)[(threadIdx.x % 32) ^ distance];
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

// The names of csrc/cuda/intrinsics.cuh.
inline float approximate_reciprocal(float x) { return emulation::blur(1 / emulation::flush(x), 1); }
inline float approximate_exp2(float x) { return emulation::blur(std::exp2(emulation::flush(x)), 2); }
inline void* dynamic_shared_memory() { return emulation::shared_memory(); }
#define TAE_DEVICE_ASSERT(condition, message) ((condition) ? void() : emulation::fail("device-side assert: " message))
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define TAE_POISON(address, bytes) __asan_poison_memory_region(reinterpret_cast<void*>(address), bytes)
#else
#define TAE_POISON(address, bytes)
#endif
