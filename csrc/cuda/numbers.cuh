// The four dtypes, and the type in which each is computed.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>

namespace tae {

using std::int64_t;

// The accumulation type of T, in which all arithmetic is done. Functions call it `Float` for short.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

__device__ __forceinline__ double upcast(double x) { return x; }
__device__ __forceinline__ float upcast(float x) { return x; }
__device__ __forceinline__ float upcast(__nv_bfloat16 x) { return __bfloat162float(x); }
__device__ __forceinline__ float upcast(__half x) { return __half2float(x); }

// Rounds to the nearest T.
template <class T>
__device__ __forceinline__ T downcast(Acc<T> x) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(x);
  } else if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(x);
  } else {
    return x;
  }
}

// These overloads keep a float from being computed as a double, under nvcc and a host compiler alike.
__device__ __forceinline__ double exponential(double x) { return exp(x); }
__device__ __forceinline__ float exponential(float x) { return expf(x); }
__device__ __forceinline__ double absolute(double x) { return fabs(x); }
__device__ __forceinline__ float absolute(float x) { return fabsf(x); }
__device__ __forceinline__ double copy_sign(double x, double sign) { return copysign(x, sign); }
__device__ __forceinline__ float copy_sign(float x, float sign) { return copysignf(x, sign); }

// The start of a running maximum. Minus infinity would give NaN when subtracted from itself.
template <class Float>
__device__ __forceinline__ Float lowest_finite() {
  return static_cast<Float>(std::is_same_v<Float, double> ? -DBL_MAX : -FLT_MAX);
}

__host__ __device__ constexpr int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }

}  // namespace tae
