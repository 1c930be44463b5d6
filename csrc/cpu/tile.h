// The inner loop of a matrix product, for factors whose rows lie anywhere. torch's would need them padded and gathered.
#pragma once

#include "simd.h"

namespace tae::TAE_INSTRUCTION_SET {

// A piece of a product that stays in registers: sums[r] = sum_k left[r][k * step] * right[k], for k below `depth`.
template <class T, int rows, int vectors>
struct Tile {
  Vec<T> sums[rows][vectors] = {};

  // `right` is [depth, vectors]. It calls meanwhile(k), in which later factors can be fetched.
  template <class Meanwhile>
  TAE_INLINE Tile(const T* const* left, Index step, const Vec<T>* right, Index depth, const Meanwhile& meanwhile) {
    for (Index k = 0; k < depth; ++k, right += vectors) {
      meanwhile(k);
      TAE_UNROLL
      for (int row = 0; row < rows; ++row) {
        const Vec<T> factor = splat(left[row][k * step]);
        TAE_UNROLL
        for (int i = 0; i < vectors; ++i) sums[row][i] += factor * right[i];
      }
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

}  // namespace tae::TAE_INSTRUCTION_SET
