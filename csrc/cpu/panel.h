// The middle loops of a matrix product, the same for floats and for pairs of integers.
//
// A *panel* is some rows of the right factor, copied into the order in which the tiles of tile.h read them. A *row
// block* is a few dozen rows of the left factor, which stay in cache while a whole panel goes past them.
#pragma once

#include "integers.h"

namespace tae::TAE_INSTRUCTION_SET {

template <class T>
constexpr bool is_pair = std::is_same_v<T, Pair>;

// The type of a product's result, given the type of its factors.
template <class T>
using Real = std::conditional_t<is_pair<T>, float, T>;

// Whether a product whose results have this type can be taken in integers.
template <class T>
constexpr bool can_round = has_integer_products && std::is_same_v<T, float>;

// The number of values of type T that hold `depth` entries.
template <class T>
constexpr Index packed_depth(Index depth) { return is_pair<T> ? pairs_in(depth) : depth; }

// A matrix of [depth, columns], cut into strips of `strip` vectors of columns. Each strip is stored by rows.
template <class T, Index strip = strip_vectors>
struct Panel {
  Vec<T>* numbers;
  Floats* steps;  // For integers only: the step of each column.
  Index depth, columns;

  Index vectors() const { return ceil_div(columns, lanes<T>); }
  // Row k of a vector of columns is top(vector)[k * stride(vector)]. The last strip may be narrower than the others.
  Vec<T>* top(Index vector) const { return numbers + vector / strip * strip * packed_depth<T>(depth) + vector % strip; }
  Index stride(Index vector) const { return min(strip, vectors() - vector / strip * strip); }

  // Fills a vector of columns. entry(k) is their row k.
  template <class Entry>
  TAE_INLINE void pack(Index vector, const Entry& entry) const {
    Vec<T>* const target = top(vector);
    const Index rows = depth, distance = stride(vector);
    if constexpr (is_pair<T>) steps[vector] = round_columns(rows, entry, target, distance);
    else for (Index k = 0; k < rows; ++k) target[k * distance] = entry(k);
  }
};

// Memory for `count` panels of at most `depth` rows each.
template <class T, Index strip = strip_vectors>
class Panels {
  const Index columns;
  const Scratch<T> numbers;
  const Scratch<float> steps;

 public:
  Panels(Index count, Index depth, Index columns)
      : columns(columns),
        numbers(count, packed_depth<T>(depth) * ceil_div(columns, lanes<T>)),
        steps(count, ceil_div(columns, lanes<T>)) {}

  Panel<T, strip> at(Index index, Index depth) const { return {numbers[index], steps[index], depth, columns}; }
};

// Every height of tile divides this, and so does every number of lanes.
constexpr Index block_rows = 48;

// Rows of a left factor, which may lie anywhere, and where each one's row of the product goes.
template <class T>
struct RowBlock {
  Index count = 0;
  const T* left[block_rows];
  Real<T>* result[block_rows];
  float steps[block_rows];  // For integers only.

  void add(const T* row, Real<T>* its_result, float step = 1) {
    left[count] = row, result[count] = its_result, steps[count] = step;
    ++count;
  }
};

// About how many tiles the product of a full block and this panel takes.
template <class T>
Index tiles_in(const Panel<T>& panel) {
  return block_rows / tile_rows<strip_vectors> * ceil_div(panel.vectors(), strip_vectors);
}

// `multiply_block` for the strip of `vectors` vectors that starts with vector `first_vector`.
template <Index spacing, int vectors, class T, class Prefetch>
__attribute__((noinline)) void multiply_strip(const RowBlock<T>& block, const Panel<T>& panel, Index first_vector,
                                              bool add, const Prefetch& prefetch) {
  if constexpr (vectors > 1) {
    if (panel.stride(first_vector) < vectors)
      return multiply_strip<spacing, vectors - 1>(block, panel, first_vector, add, prefetch);
  }
  constexpr int rows = tile_rows<vectors>;
  const Index column = first_vector * lanes<T>, columns_left = panel.columns - column;
  for (Index first = 0; first < block.count; first += rows) {
    const Index real_rows = block.count - first;  // A tile that reaches past the block repeats its last row.
    const T* left[rows];
    TAE_UNROLL
    for (int row = 0; row < rows; ++row) {
      const Index index = first + min<Index>(row, real_rows - 1);
      left[row] = block.left[index];
      prefetch_bytes<1>(block.result[index] + column, vectors * vector_bytes);
    }
    prefetch();
    const Tile<T, rows, vectors> tile(left, spacing, panel.top(first_vector), packed_depth<T>(panel.depth));
    tile.each([&](int row, Index at, Vec<T> sum) __attribute__((always_inline)) {
      if (row >= real_rows) return;
      Vec<Real<T>> value = __builtin_convertvector(sum, Vec<Real<T>>);
      if constexpr (is_pair<T>) value = value * panel.steps[first_vector + at / lanes<T>] * block.steps[first + row];
      Real<T>* const target = block.result[first + row] + column + at;
      const Index count = at < (vectors - 1) * lanes<T> ? lanes<T> : columns_left - at;
      store(target, add ? value + load(target, count) : value, count);
    });
  }
}

// Writes or adds the product of the block and the panel to the block's results. Successive entries of a left row lie
// `spacing` values apart. `prefetch` is called before each of the `tiles_in(panel)` tiles of a full block.
template <Index spacing, class T, class Prefetch>
void multiply_block(const RowBlock<T>& block, const Panel<T>& panel, bool add, const Prefetch& prefetch) {
  for (Index vector = 0; vector < panel.vectors(); vector += strip_vectors)
    multiply_strip<spacing, strip_vectors>(block, panel, vector, add, prefetch);
}

}  // namespace tae::TAE_INSTRUCTION_SET
