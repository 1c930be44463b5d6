// Vectors of the instruction set's width, through the compiler's vector extensions.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define TAE_INLINE inline __attribute__((always_inline))
#define TAE_UNROLL _Pragma("GCC unroll 16")

namespace tae::TAE_INSTRUCTION_SET {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64, vector_registers = 32;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32, vector_registers = 16;
#elif defined(__aarch64__)
constexpr int vector_bytes = 16, vector_registers = 32;
#else
constexpr int vector_bytes = 16, vector_registers = 16;
#endif

template <class T, int bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(bytes)));
};
template <class T>
using Vec = typename VectorOf<T, vector_bytes>::type;
// A vector of unsigned integers that are as wide as T.
template <class T>
using Bits = Vec<std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>>;
template <class T>
constexpr Index lanes = vector_bytes / sizeof(T);

template <class T>
TAE_INLINE T min(T x, T y) { return y < x ? y : x; }  // A NaN in x is returned.
template <class T>
TAE_INLINE T max(T x, T y) { return x < y ? y : x; }  // A NaN in x is returned.
#if defined(__AVX2__)  // GCC would compare and blend, which takes two instructions.
#if defined(__AVX512F__)
TAE_INLINE Vec<float> min(Vec<float> x, Vec<float> y) { return _mm512_maskz_min_ps(0xffff, y, x); }
TAE_INLINE Vec<float> max(Vec<float> x, Vec<float> y) { return _mm512_maskz_max_ps(0xffff, y, x); }
#else
TAE_INLINE Vec<float> min(Vec<float> x, Vec<float> y) { return _mm256_min_ps(y, x); }
TAE_INLINE Vec<float> max(Vec<float> x, Vec<float> y) { return _mm256_max_ps(y, x); }
#endif
#endif

constexpr Index ceil_div(Index x, Index y) { return (x + y - 1) / y; }

// A vector with x in every lane.
template <class T>
TAE_INLINE Vec<T> splat(T x) { return x - Vec<T>{}; }

template <class T>
TAE_INLINE Vec<T> abs(Vec<T> x) { return Vec<T>(Bits<T>(x) & ~Bits<T>(splat(T(-0.0)))); }

// Reads the first `count` lanes, and no memory beyond them. The other lanes are 0. `count` may be any number.
template <class V, class T>
TAE_INLINE V read(const T* source, Index count) {
  V x{};
  if (__builtin_expect(count >= Index(sizeof(V) / sizeof(T)), 1)) {
    std::memcpy(&x, source, sizeof(V));
  } else if (count > 0) {
#if defined(__AVX512F__)
    const std::uint64_t bytes = (std::uint64_t(1) << count * sizeof(T)) - 1;
    if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(bytes, source));
    else return V(_mm256_maskz_loadu_epi8(bytes, source));
#elif defined(__AVX2__)
    if constexpr (sizeof(T) >= 4) {
      const auto words = Vec<int>{0, 1, 2, 3, 4, 5, 6, 7} < int(count * sizeof(T) / 4);
      return V(_mm256_maskload_ps(reinterpret_cast<const float*>(source), __m256i(words)));
    }
#endif
    V part{};
    std::memcpy(&part, source, count * sizeof(T));
    return part;
  }
  return x;
}

// Writes the first `count` lanes, and no memory beyond them. `count` may be any number.
template <class V, class T>
TAE_INLINE void write(T* target, V x, Index count) {
  if (__builtin_expect(count >= Index(sizeof(V) / sizeof(T)), 1)) {
    std::memcpy(static_cast<void*>(target), &x, sizeof(V));
  } else if (count > 0) {
#if defined(__AVX512F__)
    const std::uint64_t bytes = (std::uint64_t(1) << count * sizeof(T)) - 1;
    if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(target, bytes, __m512i(x));
    else return _mm256_mask_storeu_epi8(target, bytes, __m256i(x));
#elif defined(__AVX2__)
    if constexpr (sizeof(T) >= 4) {
      const auto words = Vec<int>{0, 1, 2, 3, 4, 5, 6, 7} < int(count * sizeof(T) / 4);
      return _mm256_maskstore_ps(reinterpret_cast<float*>(target), __m256i(words), __m256(x));
    }
#endif
    const V part = x;
    std::memcpy(static_cast<void*>(target), &part, count * sizeof(T));
  }
}

// Takes every second lane, from lane `first` on, of x and y laid end to end.
template <class T, int first, std::size_t... lane>
TAE_INLINE Vec<T> alternate(Vec<T> x, Vec<T> y, std::index_sequence<lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, y, (2 * lane + first)...);
#else
  return __builtin_shuffle(x, y, Bits<T>{(2 * lane + first)...});
#endif
}

// Lane i of the result combines all lanes of rows[i]. That takes three instructions a row, whatever the width.
template <class T, Index count = lanes<T>, class Combine>
TAE_INLINE Vec<T> reduce_each(const Vec<T>* rows, const Combine& combine) {
  if constexpr (count == 1) {
    return rows[0];
  } else {
    constexpr auto every_lane = std::make_index_sequence<lanes<T>>();
    const Vec<T> x = reduce_each<T, count / 2>(rows, combine), y = reduce_each<T, count / 2>(rows + count / 2, combine);
    return combine(alternate<T, 0>(x, y, every_lane), alternate<T, 1>(x, y, every_lane));
  }
}

// Lane i of the result is the sum of all lanes of rows[i].
template <class T>
TAE_INLINE Vec<T> sum_each(const Vec<T>* rows) {
  return reduce_each<T>(rows, [](Vec<T> x, Vec<T> y) { return x + y; });
}

// The sum of all lanes.
template <class T, int bytes = vector_bytes>
TAE_INLINE T sum(typename VectorOf<T, bytes>::type x) {
  if constexpr (bytes == 2 * sizeof(T)) {
    return x[0] + x[1];
  } else {
    typename VectorOf<T, bytes / 2>::type halves[2];
    std::memcpy(halves, &x, bytes);
    return sum<T, bytes / 2>(halves[0] + halves[1]);
  }
}

// Whether every lane is below the limit, and so none is NaN.
template <class T>
TAE_INLINE bool all_below(Vec<T> x, T limit) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_cmp_ps_mask(x, splat(limit), _CMP_NLT_UQ) == 0;
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_movemask_ps(__m256(x < limit)) == 0xff;
#endif
  return sum<T>(x < limit ? Vec<T>{} : splat(T(1))) == 0;
}

}  // namespace tae::TAE_INSTRUCTION_SET
