// Transposing a float32 matrix, which torch does an element at a time.
#pragma once

#include "dtypes.h"
#include "threads.h"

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

inline void transpose(const Transposition& call) {
  constexpr Index side = lanes<float>, band = 8 * side;  // a band of rows stays in cache while its columns are read
  parallel_for(call.threads, 0, ceil_div(call.rows, band), [call](Index index) {
    const Index end = min((index + 1) * band, call.rows);
    for (Index column = 0; column < call.columns; column += side) {
      for (Index row = index * band; row < end; row += side) {
        Vec<float> square[side];
        TAE_UNROLL
        for (Index i = 0; i < side; ++i)
          square[i] = load(call.source + min(row + i, end - 1) * call.columns + column, call.columns - column);
        transpose_square<float>(square);
        TAE_UNROLL
        for (Index i = 0; i < side; ++i)
          if (column + i < call.columns) store(call.target + (column + i) * call.rows + row, square[i], end - row);
      }
    }
  });
}

}  // namespace tae::TAE_INSTRUCTION_SET
