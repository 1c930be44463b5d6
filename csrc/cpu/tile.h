// The inner loop of a matrix product, for factors whose rows lie anywhere, and the packing of its small factor.
#pragma once

#include "dtypes.h"

namespace tae::TAE_INSTRUCTION_SET {

constexpr Index line_bytes = 64;

// `level` 3 is the nearest cache.
template <int to_write = 0, int level = 3>
TAE_INLINE void fetch(const void* address, Index bytes) {
  TAE_UNROLL
  for (Index at = 0; at < bytes; at += line_bytes)
    __builtin_prefetch(static_cast<const char*>(address) + at, to_write, level);
}

// A piece of a product that stays in registers: sums[r] = sum_k left[r][k * step] * right[k], for k below `depth`.
template <class T, int rows, int vectors>
struct Tile {
  Vec<T> sums[rows][vectors];

  // `right` is [depth, vectors]. For each cache line's worth of k it calls meanwhile(k), which can fetch later factors.
  template <class Meanwhile>
  TAE_INLINE Tile(const T* const* left, Index step, const Vec<T>* right, Index depth, const Meanwhile& meanwhile) {
    TAE_UNROLL
    for (int row = 0; row < rows; ++row) {  // with `= {}`, GCC would keep the sums in memory
      TAE_UNROLL
      for (int i = 0; i < vectors; ++i) sums[row][i] = Vec<T>{};
    }
    for (Index k = 0; k < depth;) {
      meanwhile(k);
      for (const Index end = min<Index>(k + line_bytes / sizeof(T), depth); k < end; ++k, right += vectors) {
        TAE_UNROLL
        for (int row = 0; row < rows; ++row) {
          const Vec<T> factor = splat(left[row][k * step]);
          TAE_UNROLL
          for (int i = 0; i < vectors; ++i) sums[row][i] += factor * right[i];
        }
      }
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
};

// As many rows as leave a quarter of the registers for the factors.
template <int vectors>
constexpr int tile_rows = vector_registers * 3 / 4 / vectors < 8 ? vector_registers * 3 / 4 / vectors : 8;

// Cuts [first, end) into tiles of `rows` rows and then a few smaller ones, and calls body(first, rows) on each.
template <int rows, class Body>
TAE_INLINE void by_tiles(Index first, Index end, const Body& body) {
  for (; first + rows <= end; first += rows) body(first, std::integral_constant<int, rows>());
  if constexpr (rows > 1) by_tiles<(rows > 4 ? 4 : rows / 2)>(first, end, body);
}

// A row's columns are shared out in *bands* of four cache lines, and multiplied in *strips* as wide as a tile.
constexpr int band_vectors = 256 / vector_bytes, strip_vectors = vector_registers / 8;
template <class T>
constexpr Index band_columns = band_vectors * lanes<T>;
template <class T>
constexpr Index strip_columns = strip_vectors * lanes<T>;

// Copies the band from column `first` on of `count` rows to `packed`, as [strips, count, strip_vectors].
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
