// The inner loop of a matrix product, for factors whose rows lie anywhere, and the packing of its small factor.
#pragma once

#include "dtypes.h"

namespace tae::TAE_INSTRUCTION_SET {

constexpr Index line_bytes = 64;

// Asks for `bytes` bytes to be brought into a cache. As in __builtin_prefetch, a `level` of 3 means L1, and 2 means L2.
template <int to_write = 0, int level = 3>
TAE_INLINE void prefetch_bytes(const void* address, Index bytes) {
  TAE_UNROLL
  for (Index at = 0; at < bytes; at += line_bytes)
    __builtin_prefetch(static_cast<const char*>(address) + at, to_write, level);
}

// Two 16-bit integers in one lane. The product of two pairs is the sum of both halves' products, in 32 bits.
using Pair = std::int32_t;

template <class V>
TAE_INLINE V multiply_add(V sum, V x, V y) { return sum + x * y; }

// These are written in assembly because GCC 12 copies or spills the sums around the intrinsics. It also lets one
// AVX-512 build serve processors with and without VNNI: bindings.cpp allows integers only on those that have it.
#if defined(__AVX512F__)
constexpr bool has_integer_products = true;
TAE_INLINE Vec<Pair> multiply_add(Vec<Pair> sum, Vec<Pair> x, Vec<Pair> y) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
  return sum;
}
#elif defined(__AVX2__)
constexpr bool has_integer_products = true;
TAE_INLINE Vec<Pair> multiply_add(Vec<Pair> sum, Vec<Pair> x, Vec<Pair> y) {
  Vec<Pair> product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=x"(product) : "x"(x), "x"(y));
  return sum;
}
#else
constexpr bool has_integer_products = false;
#endif

// A *tile* is a piece of a product that stays in registers, `rows` high and `vectors` vectors wide. It computes
// sums[r] = sum_k left[r][k * step] * right[k], for k below `depth`. T is float, double or Pair.
template <class T, int rows, int vectors>
struct Tile {
  Vec<T> sums[rows][vectors];

  // `right` is [depth, vectors].
  TAE_INLINE Tile(const T* const* left, Index step, const Vec<T>* right, Index depth) {
    clear();
    add(left, step, right, 0, depth);
  }

  // For each cache line's worth of k this calls meanwhile(k), which can prefetch later factors.
  template <class Meanwhile>
  TAE_INLINE Tile(const T* const* left, Index step, const Vec<T>* right, Index depth, const Meanwhile& meanwhile) {
    constexpr Index line = line_bytes / sizeof(T);
    clear();
    for (Index k = 0; k < depth; k += line) {
      meanwhile(k);
      add(left, step, right, k, min(k + line, depth));
    }
  }

  // Calls use(row, column, sum) for each vector.
  template <class Use>
  TAE_INLINE void each(const Use& use) const {
    TAE_UNROLL
    for (int row = 0; row < rows; ++row) {
      TAE_UNROLL
      for (int i = 0; i < vectors; ++i) use(row, i * lanes<T>, sums[row][i]);
    }
  }

 private:
  // With `= {}` in place of this, GCC would keep the sums in memory.
  TAE_INLINE void clear() {
    TAE_UNROLL
    for (int row = 0; row < rows; ++row) {
      TAE_UNROLL
      for (int i = 0; i < vectors; ++i) sums[row][i] = Vec<T>{};
    }
  }

  TAE_INLINE void add(const T* const* left, Index step, const Vec<T>* right, Index begin, Index end) {
    right += begin * vectors;
    for (Index k = begin; k < end; ++k, right += vectors) {
      TAE_UNROLL
      for (int row = 0; row < rows; ++row) {
        const Vec<T> factor = splat(left[row][k * step]);
        TAE_UNROLL
        for (int i = 0; i < vectors; ++i) sums[row][i] = multiply_add(sums[row][i], factor, right[i]);
      }
    }
  }
};

// A tile has as many rows as leave a quarter of the registers for the factors, and at most 8.
template <int vectors>
constexpr int tile_rows = vector_registers * 3 / 4 / vectors < 8 ? vector_registers * 3 / 4 / vectors : 8;

// Cuts [first, end) into tiles of `rows` rows and then a few smaller ones, and calls body(first, rows) on each.
template <int rows, class Body>
TAE_INLINE void by_tiles(Index first, Index end, const Body& body) {
  for (; first + rows <= end; first += rows) body(first, std::integral_constant<int, rows>());
  if constexpr (rows > 1) by_tiles<(rows > 4 ? 4 : rows / 2)>(first, end, body);
}

// A row's columns are shared out in *bands* of four cache lines, and multiplied in *strips* as wide as a tile.
constexpr int band_vectors = 256 / vector_bytes;
constexpr int strip_vectors = vector_registers / 8;
template <class T>
constexpr Index band_columns = band_vectors * lanes<T>;
template <class T>
constexpr Index strip_columns = strip_vectors * lanes<T>;

// Copies one band of `count` rows to `packed`, as [strips, count, strip_vectors]. The band starts at column `first`,
// and row_at(row) gives the address of a row of `width` numbers.
template <class T, class Row>
TAE_INLINE void pack_band(const Row& row_at, Index count, Index first, Index width, Vec<T>* packed) {
  const auto pack = [&](Index columns) __attribute__((always_inline)) {
    for (Index row = 0; row < count; ++row) {
      const auto* source = row_at(row) + first;
      TAE_UNROLL
      for (int i = 0; i < band_vectors; ++i) {
        const Index at = min(i * lanes<T>, columns);
        packed[(i / strip_vectors * count + row) * strip_vectors + i % strip_vectors] = load(source + at, columns - at);
      }
    }
  };
  first + band_columns<T> <= width ? pack(band_columns<T>) : pack(width - first);
}

}  // namespace tae::TAE_INSTRUCTION_SET
