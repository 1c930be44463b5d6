// exp, and what TAE builds from it. Each function is good to a few units in the last place, and NaN gives NaN.
#pragma once

#include "simd.h"

namespace tae::TAE_INSTRUCTION_SET {

// Within plus or minus this limit, exp gives a normal number.
template <class T>
constexpr T exp_limit = sizeof(T) == 8 ? 700 : 87;

// These are the coefficients of a polynomial for 2^x on [-1/2, 1/2]. In double they are Taylor's, and in float
// they are fitted for the least relative error.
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

// The range reduction of exp(factor * x) = scale * 2^fraction, where scale is a power of two and |fraction| <= 1/2.
template <class T>
struct Reduced {
  Vec<T> scale, fraction;

  TAE_INLINE Reduced(Vec<T> x, double factor) {
    constexpr int mantissa = sizeof(T) == 8 ? 52 : 23, bias = sizeof(T) == 8 ? 1023 : 127;
    constexpr T rounder = T(3ull << (mantissa - 1)) + bias;  // Adding it leaves a biased integer in the low bits.
    const T to_base_two = T(factor * 1.44269504088896340736);
    const Vec<T> rounded = x * to_base_two + rounder;
    scale = Vec<T>(Bits<T>(rounded) << mantissa);
    fraction = x * to_base_two - (rounded - rounder);
  }

  TAE_INLINE Vec<T> value() const { return (power_slope<T>(fraction) * fraction + 1) * scale; }
  TAE_INLINE Vec<T> minus_one() const { return power_slope<T>(fraction) * (fraction * scale) + (scale - 1); }
};

// exp(factor * x), which must lie within exp(+-exp_limit).
template <class T>
TAE_INLINE Vec<T> exp_in_range(Vec<T> x, double factor = 1) { return Reduced<T>(x, factor).value(); }

// The search for a softmax's highest score starts here. It cannot start at minus infinity, because a score may be that
// too, and their difference would be NaN.
template <class T>
constexpr T lowest = sizeof(T) == 8 ? T(-__DBL_MAX__) : T(-__FLT_MAX__);

// exp(x) for x <= 0, with 0 in place of subnormal results.
template <class T>
TAE_INLINE Vec<T> exp_of_negative(Vec<T> x) { return x < -exp_limit<T> ? Vec<T>{} : exp_in_range<T>(x); }

template <class T>
TAE_INLINE Vec<T> sigmoid(Vec<T> x) {
  const Vec<T> small = exp_of_negative<T>(-abs<T>(x));
  return (x > 0 ? splat(T(1)) : small) / (1 + small);
}

// tanh is computed from exp(2|x|) - 1, which stays accurate near 0. A negative exponent would round twice near -1.
template <class T>
TAE_INLINE Vec<T> tanh(Vec<T> x) {
  const Vec<T> expm1_2x = Reduced<T>(min(abs<T>(x), splat(T(20))), 2).minus_one();
  return Vec<T>(Bits<T>(expm1_2x / (expm1_2x + 2)) | (Bits<T>(x) & Bits<T>(splat(T(-0.0)))));
}

}  // namespace tae::TAE_INSTRUCTION_SET
