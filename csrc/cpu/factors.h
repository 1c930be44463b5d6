// The factors of the key projection's products: rows that are read where they lie, and a factor that is packed once.
#pragma once

#include "panel.h"
#include "transpose.h"

namespace tae::TAE_INSTRUCTION_SET {

// A matrix whose rows are read where they lie: the states, the keys' gradient or the weight. T is the type of the sums.
template <class T>
struct Rows {
  const void* data;
  Dtype dtype;
  const Index* row_of;  // Where each row lies in `data`, or null if they come in order.
  Index count, width;

  static constexpr Dtype wide = sizeof(T) == 8 ? Dtype::float64 : Dtype::float32;

  static Rows states(const Batch& batch, const Projection& call) {
    const Index count = call.end - call.begin;
    if (batch.row_of) return {batch.values, batch.dtype, batch.row_of + call.begin, count, batch.width};
    return {element(batch.values, batch.dtype, call.begin * batch.width), batch.dtype, nullptr, count, batch.width};
  }
  static Rows keys(const Projection& call) { return {call.keys, wide, nullptr, call.end - call.begin, call.columns}; }

  TAE_INLINE const char* address(Index row) const { return element(data, dtype, (row_of ? row_of[row] : row) * width); }

  // The vectors of room that `widened` needs.
  Index room() const { return dtype == wide ? 0 : ceil_div(width, lanes<T>); }
  // The row itself, or for the half types a copy of it in `room`.
  const T* widened(Index row, T* room) const {
    if (dtype == wide) return reinterpret_cast<const T*>(address(row));
    copy_row(address(row), dtype, room, wide, width);
    return room;
  }
};

// Brings a rectangle of a matrix into the second-level cache, a few rows at a time.
template <class T>
class Prefetcher {
  const Rows<T>& matrix;
  const Index end_row, rows, first_byte, end_byte;
  Index row;

 public:
  // The rectangle may reach past the matrix's last row.
  Prefetcher(const Rows<T>& matrix, Index first_row, Index rows, Index first_column, Index columns)
      : matrix(matrix),
        end_row(min(first_row + rows, matrix.count)),
        rows(rows),
        first_byte(first_column * element_bytes(matrix.dtype)),
        end_byte((first_column + columns) * element_bytes(matrix.dtype)),
        row(first_row) {}

  // Fetches so much that `calls` calls fetch the whole.
  void advance(Index calls) {
    for (const Index end = min(row + ceil_div(rows, calls), end_row); row < end; ++row) {
      const char* const start = matrix.address(row);
      for (Index byte = first_byte; byte < end_byte; byte += line_bytes) __builtin_prefetch(start + byte, 0, 2);
    }
  }
};

// A whole right factor of [depth, columns], as panels of nearly equal depth.
template <class T>
class PackedFactor {
 public:
  const Index depth;
  const Index panel_depth;  // It is a whole number of vectors, and only the last panel is shallower.
  const Index count = ceil_div(depth, panel_depth);  // The number of panels.
  const Index vectors;                               // The number of vectors in a row.

 private:
  const Panels<T> panels;

 public:
  PackedFactor(Index depth, Index columns)
      : depth(depth),
        panel_depth(ceil_div(depth, ceil_div(depth, max_panel_depth) * lanes<T>) * lanes<T>),
        vectors(ceil_div(columns, lanes<T>)),
        panels(count, panel_depth, columns) {}

  Panel<T> operator[](Index index) const { return panels.at(index, min(panel_depth, depth - index * panel_depth)); }

  // Calls fill(index, vector) for each vector of columns of each panel.
  template <class Fill>
  void for_each_vector(int threads, const Fill& fill) const {
    parallel_for(threads, 0, count * vectors, [&](Index piece) { fill(piece / vectors, piece % vectors); });
  }
};

// Packs the transpose of a matrix as a right factor. `rows` are at most a vector's worth of its rows, and become
// this vector of columns in every panel.
template <class T>
void pack_transposed(const T* const* rows, Index count, Index vector, const PackedFactor<T>& packed) {
  for (Index index = 0; index < packed.count; ++index) {
    const Panel<T> panel = packed[index];
    const Index offset = index * packed.panel_depth, stride = panel.stride(vector);
    Vec<T>* const target = panel.top(vector);
    transpose_rows<T>(
        count, panel.depth, [=](Index row, Index at, Index size) { return load(rows[row] + offset + at, size); },
        [=](Index k, Vec<T> entries) { target[k * stride] = entries; });
  }
}

// Writes or adds the product of a block of rows and a packed factor to the block's results, in floats.
template <class T>
void multiply_rows(RowBlock<T> block, const PackedFactor<T>& weight, bool add, Prefetcher<T>& upcoming) {
  for (Index index = 0; index < weight.count; ++index) {
    for (Index row = 0; index && row < block.count; ++row) block.left[row] += weight.panel_depth;
    const Index tiles = tiles_in(weight[index]) * weight.count;
    multiply_block<1>(block, weight[index], add || index, [&] { upcoming.advance(tiles); });
  }
}

// A weight in integers, and each thread's room for a block of rows in integers.
//
// One large feature with small weights would take all of a row's bits. So the two factors are *balanced* first: the
// right factor, which in the forward is the transposed weight, has its row k divided by that row's norm,
// and the left factor's column k is multiplied by it.
class IntegerProduct {
  static constexpr Index step_vectors = block_rows / lanes<float>;

  const PackedFactor<Pair> weight;
  const Index row_vectors = ceil_div(pairs_in(weight.panel_depth), lanes<Pair>);
  const Scratch<float> norms, inverse_norms;
  const Scratch<Pair> rounded_rows;  // [threads * panels, block_rows * row_vectors]
  const Scratch<float> row_steps;    // [threads * panels, step_vectors]

 public:
  // norms_from(k) gives the norms of a vector's worth of the weight's rows from row k on. columns_of(first, vector)
  // gives a function whose value at k is the weight's row first + k in that vector of columns.
  template <class Norms, class Columns>
  IntegerProduct(int threads, Index depth, Index columns, const Norms& norms_from, const Columns& columns_of)
      : weight(depth, columns),
        norms(1, ceil_div(depth, lanes<float>) + 1),
        inverse_norms(1, ceil_div(depth, lanes<float>)),
        rounded_rows(threads * weight.count, block_rows * row_vectors),
        row_steps(threads * weight.count, step_vectors) {
    norms.clear(0);
    parallel_for(threads, 0, ceil_div(depth, lanes<float>), [&](Index vector) {
      norms[0][vector] = norms_from(vector * lanes<float>);
      inverse_norms[0][vector] = inverse_or_zero(norms[0][vector]);
    });
    weight.for_each_vector(threads, [&](Index index, Index vector) {
      const auto entry = columns_of(index * weight.panel_depth, vector);
      const float* const inverse = inverse_norms.scalars(0) + index * weight.panel_depth;
      weight[index].pack(vector, [=](Index k) { return entry(k) * inverse[k]; });
    });
  }

  Index panels() const { return weight.count; }
  Panel<Pair> panel(Index index) const { return weight[index]; }
  // The steps of the rows that this thread rounded last, in one panel's part of them.
  float* steps(int thread, Index index) const { return row_steps.scalars(thread * weight.count + index); }

  void round(const RowBlock<float>& block, int thread) const {
    for (Index index = 0; index < weight.count; ++index) {
      const Index own = thread * weight.count + index, offset = index * weight.panel_depth;
      const float* const balance = norms.scalars(0) + offset;
      for (Index first = 0; first < block.count; first += lanes<float>) {
        const float* const* const rows = block.left + first;
        const auto entries = [=](Index row, Index at, Index count) __attribute__((always_inline)) {
          return load(rows[row] + offset + at, count) * load(balance + at, lanes<float>);
        };
        const Index count = min(lanes<float>, block.count - first);
        row_steps[own][first / lanes<float>] =
            round_rows(count, weight[index].depth, entries, rounded_rows[own] + first * row_vectors, row_vectors);
      }
    }
  }

  // Multiplies those rows of the block that `round` was last given for which is_chosen(row) holds.
  template <class IsChosen>
  void multiply(const RowBlock<float>& block, const IsChosen& is_chosen, bool add, int thread,
                Prefetcher<float>& upcoming) const {
    for (Index index = 0; index < weight.count; ++index) {
      const Pair* const pairs = rounded_rows.scalars(thread * weight.count + index);
      RowBlock<Pair> chosen;
      for (Index row = 0; row < block.count; ++row)
        if (is_chosen(row))
          chosen.add(pairs + row * row_vectors * lanes<Pair>, block.result[row], steps(thread, index)[row]);
      multiply_rounded(chosen, index, add || index, upcoming);
    }
  }

 private:
  void multiply_rounded(const RowBlock<Pair>& block, Index index, bool add, Prefetcher<float>& upcoming) const {
    const Index tiles = tiles_in(weight[index]) * weight.count;
    multiply_block<1>(block, weight[index], add, [&] { upcoming.advance(tiles); });
  }
};

}  // namespace tae::TAE_INSTRUCTION_SET
