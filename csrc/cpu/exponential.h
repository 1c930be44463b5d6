// exp, and what TAE builds from it. Each function is good to a few units in the last place, and NaN gives NaN.
#pragma once

#include "simd.h"

namespace tae::TAE_INSTRUCTION_SET {

// exp(+-exp_limit) are normal numbers.
template <class T>
constexpr T exp_limit = sizeof(T) == 8 ? 700 : 87;

// The coefficients of 2^x on [-1/2, 1/2]. In double they are Taylor's, and in float those of least relative error.
constexpr float fitted_series[] = {1, 0.6931472, 0.24022649, 0.055503674, 0.00961831, 0.0013387384, 0.00015382534};
template <class T, int degree>
constexpr T power_series = power_series<double, degree - 1> * 0.693147180559945309417 / degree;
template <>
constexpr double power_series<double, 0> = 1;
template <int degree>
constexpr float power_series<float, degree> = fitted_series[degree];

// (2^x - 1) / x for |x| <= 1/2, by Horner's rule.
template <class T, int degree = 1>
TAE_INLINE Vec<T> power_slope(Vec<T> x) {
  if constexpr (degree == (sizeof(T) == 8 ? 12 : 6)) return splat(power_series<T, degree>);
  else return power_slope<T, degree + 1>(x) * x + power_series<T, degree>;
}

// exp(factor * x) = scale * 2^fraction, where scale is a power of two and |fraction| <= 1/2.
template <class T>
struct Reduced {
  Vec<T> scale, fraction;

  TAE_INLINE Reduced(Vec<T> x, double factor) {
    constexpr int mantissa = sizeof(T) == 8 ? 52 : 23, bias = sizeof(T) == 8 ? 1023 : 127;
    constexpr T rounder = T(3ull << (mantissa - 1)) + bias;  // adding it leaves a biased integer in the low bits
    const T to_base_two = T(factor * 1.44269504088896340736);
    const Vec<T> rounded = x * to_base_two + rounder;
    scale = Vec<T>(Bits<T>(rounded) << mantissa);
    fraction = x * to_base_two - (rounded - rounder);
  }

  TAE_INLINE Vec<T> value() const { return (power_slope<T>(fraction) * fraction + 1) * scale; }
  TAE_INLINE Vec<T> less_one() const { return power_slope<T>(fraction) * (fraction * scale) + (scale - 1); }
};

// exp(factor * x), which must lie within exp(+-exp_limit).
template <class T>
TAE_INLINE Vec<T> exp_in_range(Vec<T> x, double factor = 1) { return Reduced<T>(x, factor).value(); }

// The search for a softmax's peak starts here, and not at minus infinity, which a score may be too.
template <class T>
constexpr T lowest = sizeof(T) == 8 ? T(-__DBL_MAX__) : T(-__FLT_MAX__);

// exp(x) for x <= 0.
template <class T>
TAE_INLINE Vec<T> decay(Vec<T> x) { return x < -exp_limit<T> ? Vec<T>{} : exp_in_range<T>(x); }

template <class T>
TAE_INLINE Vec<T> sigmoid(Vec<T> x) {
  const Vec<T> small = decay<T>(-abs<T>(x));
  return (x > 0 ? splat(T(1)) : small) / (1 + small);
}

// Through exp(2x) - 1, so that it stays accurate near 0; and for |x|, since near -1 that would round twice.
template <class T>
TAE_INLINE Vec<T> tanh(Vec<T> x) {
  const Vec<T> excess = Reduced<T>(min(abs<T>(x), splat(T(20))), 2).less_one();
  return Vec<T>(Bits<T>(excess / (excess + 2)) | (Bits<T>(x) & Bits<T>(splat(T(-0.0)))));
}

}  // namespace tae::TAE_INSTRUCTION_SET
