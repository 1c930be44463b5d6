// The pieces of tanh(q + k). The usual 1 - 2 / (1 + exp(2x)) errs by an epsilon however small x is, so near 0 every
// form here takes a series in its place. A NaN passes through all of them.
#pragma once

#include "intrinsics.cuh"
#include "numbers.cuh"

namespace tae {

__device__ __forceinline__ double reciprocal(double x) { return 1 / x; }
__device__ __forceinline__ float reciprocal(float x) { return approximate_reciprocal(x); }
__device__ __forceinline__ double exp_twice(double x) { return exp(2 * x); }
__device__ __forceinline__ float exp_twice(float x) { return approximate_exp2(x * 2.88539008177792681f); }

// For the half types the series below stop early. They then err by 5e-5, a tenth of float16's own rounding.
template <class T>
constexpr bool kIsHalf = sizeof(T) == 2;
constexpr float kShortSeriesEnd = 0x1p-7f;

// exp(2x) - 1, given `power` = exp(2x). Near 0 it is Taylor's series, whose next term is under two epsilons of it.
template <class T>
__device__ __forceinline__ Wide<T> excess(Wide<T> x, Wide<T> power) {
  if constexpr (std::is_same_v<T, double>) {
    return expm1(2 * x);
  } else if constexpr (kIsHalf<T>) {
    return magnitude(x) < kShortSeriesEnd ? x * (2 + 2 * x) : power - 1;
  } else {
    const float tail = 2.0f / 3 + x * (4.0f / 15 + x * (4.0f / 45 + x * (8.0f / 315)));
    const float series = x * (2 + x * (2 + x * (4.0f / 3 + x * tail)));
    return magnitude(x) < 0.25f ? series : power - 1;
  }
}

// exp(2x) as above / below, where the larger of the two is 1, so that nothing overflows.
template <class T>
struct Fraction {
  Wide<T> above, below;
  Wide<T> difference;  // above - below
  Wide<T> product;     // above * below

  __device__ explicit Fraction(Wide<T> x) : product(exp_twice(-magnitude(x))) {
    above = x < 0 ? product : 1;
    below = x < 0 ? 1 : product;
    difference = with_sign(excess<T>(-magnitude(x), product), x);
  }
};

// The direct route, for any q + k: an exponential and a division for each term.
template <class T>
struct Tanh {
  Wide<T> value, slope;  // the slope is 1 - tanh^2

  __device__ explicit Tanh(Wide<T> sum) {
    if constexpr (kIsHalf<T>) {  // an overflow to infinity gives 1
      const float usual = 1 - 2 * reciprocal(1 + exp_twice(sum));
      value = magnitude(sum) < kShortSeriesEnd ? sum : usual;
      slope = 1 - usual * usual;
    } else {
      const Fraction<T> power(sum);
      const Wide<T> inverse = reciprocal(1 + power.product);
      value = power.difference * inverse;
      slope = 4 * power.product * inverse * inverse;
    }
  }
};

// The factored routes of score.cu and score_backward.cu take one exponential for each key and each query, and none for
// a pair. Their products stay within the range of a float for queries up to this size.
constexpr int kLargestQuery = 16;

template <class Real>
__device__ __forceinline__ bool too_large_to_factor(Real query) {
  return magnitude(query) > kLargestQuery;
}

}  // namespace tae
