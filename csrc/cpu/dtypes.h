// Loads and stores of the four dtypes. Arithmetic is always in float or double.
#pragma once

#include "simd.h"

namespace tae::TAE_INSTRUCTION_SET {

struct BFloat16 { std::uint16_t bits; };
struct Float16 { std::uint16_t bits; };

// Throughout the kernels, S is the type in which numbers are stored, and T = Wide<S> the one in which they are summed.
template <class S>
using Wide = std::conditional_t<std::is_same_v<S, double>, double, float>;

constexpr Index element_bytes(Dtype dtype) { return dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : 2; }

// Calls `body` with a value of the dtype's C++ type.
template <class Body>
void with_dtype(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::float64: return body(double{});
    case Dtype::float32: return body(float{});
    case Dtype::bfloat16: return body(BFloat16{});
    case Dtype::float16: return body(Float16{});
  }
}

using Words = Bits<float>;
using HalfWords = VectorOf<std::uint16_t, vector_bytes / 2>::type;
constexpr std::uint32_t half_rebias = (127 - 15) << 23;  // This turns float16's exponent into float's.

// Widens each 16-bit lane to 32 bits.
TAE_INLINE Words extend(HalfWords x) {
#if defined(__AVX512F__)  // GCC would convert each half of the vector on its own.
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

// `widen` turns the bits of a half type into floats, and `narrow` does the reverse. The last argument names the type.
TAE_INLINE Vec<float> widen(Words x, BFloat16) { return Vec<float>(x << 16); }

TAE_INLINE Vec<float> widen(Words x, Float16) {
  const Words magnitude = x & 0x7fff, normal = (magnitude << 13) + half_rebias;
  // The last place of 0.5 is worth 2^-24, as is that of a subnormal float16.
  const Words subnormal = Words(Vec<float>(Words(splat(0.5f)) | magnitude) - 0.5f);
  const Words value = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000;
  return Vec<float>(value | (x & 0x8000) << 16);
}

// Drops the low bits, rounding to nearest and ties to even.
template <int bits>
TAE_INLINE Words round_off(Words x) { return (x + ((1u << (bits - 1)) - 1) + (x >> bits & 1)) >> bits; }

TAE_INLINE Words narrow(Vec<float> x, BFloat16) { return x == x ? round_off<16>(Words(x)) : Words{} + 0x7fc0; }

TAE_INLINE Words narrow(Vec<float> x, Float16) {
  const Vec<float> magnitude = min(abs<float>(x), splat(65536.0f));  // 65536 comes out as infinity.
  const Words subnormal = Words(magnitude + 0.5f) & 0x7ff, normal = round_off<13>(Words(magnitude) - half_rebias);
  return x == x ? (magnitude < 0x1p-14f ? subnormal : normal) | (Words(x) >> 16 & 0x8000) : Words{} + 0x7e00;
}

template <class S>
TAE_INLINE Vec<float> from_halves(HalfWords x, S) { return widen(extend(x), S{}); }
template <class S>
TAE_INLINE HalfWords to_halves(Vec<float> x, S) { return __builtin_convertvector(narrow(x, S{}), HalfWords); }

// x86 has instructions for float16, which keep its subnormal numbers even while those of float32 are flushed.
#if defined(__AVX512F__)
TAE_INLINE Vec<float> from_halves(HalfWords x, Float16) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
TAE_INLINE HalfWords to_halves(Vec<float> x, Float16) {
  return HalfWords(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__F16C__)
TAE_INLINE Vec<float> from_halves(HalfWords x, Float16) { return _mm256_cvtph_ps(__m128i(x)); }
TAE_INLINE HalfWords to_halves(Vec<float> x, Float16) {
  return HalfWords(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#endif

// Rounds x as storing it in type S would.
template <class S>
TAE_INLINE Vec<Wide<S>> rounded(Vec<Wide<S>> x) {
  if constexpr (sizeof(S) == 2) return from_halves(to_halves(x, S{}), S{});
  else return x;
}

// `load` and `store` convert between S and its wide type. Only the first `count` lanes touch memory.
template <class S>
TAE_INLINE Vec<Wide<S>> load(const S* source, Index count) {
  if constexpr (sizeof(S) == 2) return from_halves(read<HalfWords>(source, count), S{});
  else return read<Vec<S>>(source, count);
}

template <class S>
TAE_INLINE void store(S* target, Vec<Wide<S>> x, Index count) {
  if constexpr (sizeof(S) == 2) write(target, to_halves(x, S{}), count);
  else write(target, x, count);
}

}  // namespace tae::TAE_INSTRUCTION_SET
