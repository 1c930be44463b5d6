// Transposes matrices in squares that are held in vectors, one row in each.
#pragma once

#include "tokens.h"

namespace tae::TAE_INSTRUCTION_SET {

// Each round sorts the square's numbers into those at even and those at odd places, which rotates the bits of every
// place by one. After as many rounds as a row's index has bits, rows and columns have changed places.
template <class T, Index done = 1>
TAE_INLINE void transpose_square(Vec<T>* square) {
  if constexpr (done < lanes<T>) {
    constexpr Index half = lanes<T> / 2;
    constexpr auto every_lane = std::make_index_sequence<lanes<T>>();
    Vec<T> sorted[lanes<T>];
    TAE_UNROLL
    for (Index i = 0; i < half; ++i) {
      sorted[i] = alternate<T, 0>(square[2 * i], square[2 * i + 1], every_lane);
      sorted[half + i] = alternate<T, 1>(square[2 * i], square[2 * i + 1], every_lane);
    }
    TAE_UNROLL
    for (Index i = 0; i < lanes<T>; ++i) square[i] = sorted[i];
    transpose_square<T, 2 * done>(square);
  }
}

// Transposes a vector's worth of rows. source(row, at, count) loads `count` entries from column `at` on, and is called
// only for the first `rows` rows. put(column, entries) is given each of the `columns` columns, padded with zeros.
template <class T, class Source, class Put>
TAE_INLINE void transpose_rows(Index rows, Index columns, const Source& source, const Put& put) {
  along<T>(columns, [&](Index at, Index count) __attribute__((always_inline)) {
    Vec<T> square[lanes<T>];
    TAE_UNROLL
    for (Index row = 0; row < lanes<T>; ++row) square[row] = row < rows ? source(row, at, count) : Vec<T>{};
    transpose_square<T>(square);
    TAE_UNROLL
    for (Index column = 0; column < lanes<T>; ++column)
      if (column < count) put(at + column, square[column]);
  });
}

}  // namespace tae::TAE_INSTRUCTION_SET
