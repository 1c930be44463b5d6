#pragma once

#include <cuda_runtime.h>

struct __half {
  std::uint16_t bits;
};

inline float __half2float(__half x) {
  const int exponent = x.bits >> 10 & 31, fraction = x.bits & 1023;
  float size = exponent ? std::ldexp(1024.0f + fraction, exponent - 25) : fraction * 0x1p-24f;
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return x.bits >> 15 ? -size : size;
}

inline __half __float2half_rn(float x) {
  if (std::isnan(x)) return {0x7fff};
  const float size = std::fabs(x);
  int bits = 0x7c00;
  if (size < 65520) {  // rounding up may carry into the exponent, which is right
    const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
    bits = ((exponent + 14) << 10) + static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  }
  return {static_cast<std::uint16_t>(bits | std::signbit(x) << 15)};
}
