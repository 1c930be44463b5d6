// The pieces of tanh(q + k), where q is an element of a query and k one of a key.
//
// The *plain* form takes an exponential and a division for each term. The *factored* form of score.cu and
// score_backward.cu takes one exponential for each query and each key, and none for a pair.
//
// The usual 1 - 2 / (1 + exp(2x)) has an absolute error of one epsilon however small x is, so near 0 every function
// here takes a series in its place. A NaN passes through all of them.
#pragma once

#include "intrinsics.cuh"
#include "numbers.cuh"

namespace tae {

constexpr float kTwoLog2E = 2.88539008177792681f;  // exp(2x) is 2 to the power of x times this.

__device__ __forceinline__ double reciprocal(double x) { return 1 / x; }
__device__ __forceinline__ float reciprocal(float x) { return approximate_reciprocal(x); }
__device__ __forceinline__ double exp_2x(double x) { return exp(2 * x); }
__device__ __forceinline__ float exp_2x(float x) { return approximate_exp2(x * kTwoLog2E); }

template <class T>
constexpr bool kIs16Bit = sizeof(T) == 2;

// For 16-bit inputs a short series is used up to this |x|. It errs by 5e-5, a tenth of float16's own rounding.
constexpr float kShortSeriesLimit = 0x1p-7f;

// exp(2x) - 1, given `power` = exp(2x), as accurately as inputs of type T need it.
template <class T>
__device__ __forceinline__ Acc<T> expm1_2x(Acc<T> x, Acc<T> power) {
  if constexpr (std::is_same_v<T, double>) {
    return expm1(2 * x);
  } else if constexpr (kIs16Bit<T>) {
    return absolute(x) < kShortSeriesLimit ? x * (2 + 2 * x) : power - 1;
  } else {  // This is Taylor's series. For |x| < 1/4 its next term is under two epsilons of its sum.
    const float tail = 2.0f / 3 + x * (4.0f / 15 + x * (4.0f / 45 + x * (8.0f / 315)));
    const float series = x * (2 + x * (2 + x * (4.0f / 3 + x * tail)));
    return absolute(x) < 0.25f ? series : power - 1;
  }
}

// exp(2x) written as a / b, where the larger of a and b is 1, so that nothing overflows.
template <class T>
struct Exp2xRatio {
  Acc<T> a, b;
  Acc<T> a_minus_b;
  Acc<T> a_times_b;  // This is also the smaller of a and b.

  __device__ explicit Exp2xRatio(Acc<T> x) : a_times_b(exp_2x(-absolute(x))) {
    a = x < 0 ? a_times_b : 1;
    b = x < 0 ? 1 : a_times_b;
    a_minus_b = copy_sign(expm1_2x<T>(-absolute(x), a_times_b), x);
  }
};

// tanh(x) and its derivative in the plain form, for any x.
template <class T>
struct PlainTanh {
  Acc<T> value;
  Acc<T> slope;  // 1 - tanh^2

  __device__ explicit PlainTanh(Acc<T> x) {
    if constexpr (kIs16Bit<T>) {
      const float usual = 1 - 2 * reciprocal(1 + exp_2x(x));  // An exponential that overflows gives exactly 1.
      value = absolute(x) < kShortSeriesLimit ? x : usual;
      slope = 1 - usual * usual;
    } else {
      const Exp2xRatio<T> ratio(x);
      const Acc<T> inverse = reciprocal(1 + ratio.a_times_b);  // This is 1 / (a + b).
      value = ratio.a_minus_b * inverse;
      slope = 4 * ratio.a_times_b * inverse * inverse;
    }
  }
};

// Up to this |q|, the factored form's products stay within the range of a float.
constexpr int kMaxFactoredQuery = 16;

template <class Float>
__device__ __forceinline__ bool too_large_to_factor(Float query) {
  return absolute(query) > kMaxFactoredQuery;
}

}  // namespace tae
