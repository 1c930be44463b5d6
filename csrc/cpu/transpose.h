// Transposes a square of numbers that is held in vectors, one row in each.
#pragma once

#include "simd.h"

namespace tae::TAE_INSTRUCTION_SET {

// Dealing the lanes of a square out to even and odd rotates the bits of their numbers by one. After as many deals as a
// row's number has bits, rows and columns have changed places.
template <class T, Index done = 1>
TAE_INLINE void transpose_square(Vec<T>* square) {
  if constexpr (done < lanes<T>) {
    constexpr Index half = lanes<T> / 2;
    constexpr auto every_lane = std::make_index_sequence<lanes<T>>();
    Vec<T> dealt[lanes<T>];
    TAE_UNROLL
    for (Index i = 0; i < half; ++i) {
      dealt[i] = alternate<T, 0>(square[2 * i], square[2 * i + 1], every_lane);
      dealt[half + i] = alternate<T, 1>(square[2 * i], square[2 * i + 1], every_lane);
    }
    TAE_UNROLL
    for (Index i = 0; i < lanes<T>; ++i) square[i] = dealt[i];
    transpose_square<T, 2 * done>(square);
  }
}

}  // namespace tae::TAE_INSTRUCTION_SET
