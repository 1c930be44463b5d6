// The three products of the key projection, for a small weight. A library's product first copies both factors into a
// layout of its own, which takes much of its time when one is so narrow. These read the large factor where it lies.
#pragma once

#include "tile.h"
#include "tokens.h"

namespace tae::TAE_INSTRUCTION_SET {

// A tile has `vectors` vectors of columns.
template <class T, int vectors>
void multiply(const Batch& batch, const Product& call) {
  constexpr Index columns = vectors * lanes<T>, block = 8 * tile_rows<vectors>;  // of rows, which stay in cache
  const Index depth = call.depth, strips = ceil_div(call.columns, columns);
  const Scratch<T> packed(strips, depth * vectors);
  for (Index strip = 0; strip < strips; ++strip)
    for (Index k = 0; k < depth; ++k)
      for (int i = 0; i < vectors; ++i) {
        const Index at = min(strip * columns + i * lanes<T>, call.columns);
        const T* const right = static_cast<const T*>(call.right) + k * call.columns;
        packed[strip][k * vectors + i] = load(right + at, call.columns - at);
      }
  parallel_for(threads_for(batch, call.rows), 0, ceil_div(call.rows, block), [&](Index index) {
    const Index end = min((index + 1) * block, call.rows);
    for (Index strip = 0; strip < strips; ++strip) {
      by_tiles<tile_rows<vectors>>(index * block, end, [&](Index first, auto size) __attribute__((always_inline)) {
        constexpr int rows = size;
        const T* left[rows];
        T* const result = static_cast<T*>(call.result) + first * call.columns;
        for (int row = 0; row < rows; ++row) {
          left[row] = static_cast<const T*>(call.left) + (first + row) * depth;
          fetch<1>(result + row * call.columns + strip * columns, vectors * vector_bytes);
        }
        const Tile<T, rows, vectors> tile(left, 1, packed[strip], depth, [&](Index k) {
          TAE_UNROLL
          for (int row = 0; row < rows; ++row) __builtin_prefetch(left[row] + rows * depth + k);
        });
        tile.each([&](int row, Index lane, Vec<T> sum) __attribute__((always_inline)) {
          const Index at = min(strip * columns + lane, call.columns), count = call.columns - at;
          T* const target = result + row * call.columns + at;
          store(target, call.add ? sum + load(target, count) : sum, count);
        });
      });
    }
  });
}

template <class T>
void multiply(const Batch& batch, const Product& call) {
  call.columns < strip_columns<T> ? multiply<T, 2>(batch, call) : multiply<T, strip_vectors>(batch, call);
}

// Each part of the rows is summed alone, and the parts in order.
template <class T>
void outer(const Batch& batch, const Product& call) {
  constexpr Index span = 96;  // rows at a time
  const Index depth = call.depth, width = call.columns, row_vectors = ceil_div(width, band_columns<T>) * band_vectors;
  const Index spans = ceil_div(call.rows, span), parts = min(batch.threads * runs_per_thread / 2, ceil_div(spans, 4));
  const Scratch<T> sums(parts, depth * row_vectors), packed(batch.threads, span * band_vectors);
  const auto add_span = [&](Index first, Index band, Vec<T>* strip, Vec<T>* total) {
    const Index count = min(span, call.rows - first);
    const auto right = [&](Index row) { return static_cast<const T*>(call.right) + (first + row) * width; };
    pack_band<T>(right, count, band, width, strip);
    const T* next = band + band_columns<T> < width ? right(0) + band + band_columns<T> : right(count);
    const Index each = ceil_div(span * tile_rows<strip_vectors> * strip_vectors, depth * band_vectors);
    for (Index column = band; column < min(band + band_columns<T>, width); column += strip_columns<T>) {
      by_tiles<tile_rows<strip_vectors>>(0, depth, [&](Index k, auto size) __attribute__((always_inline)) {
        constexpr int rows = size;
        const T* left[rows];
        for (int row = 0; row < rows; ++row) left[row] = static_cast<const T*>(call.left) + first * depth + k + row;
        for (Index row = 0; row < each; ++row, next += width) fetch<0, 2>(next, band_vectors * vector_bytes);
        const Tile<T, rows, strip_vectors> tile(left, depth, strip, count, [](Index) {});
        tile.each([&](int row, Index lane, Vec<T> sum) __attribute__((always_inline)) {
          total[(k + row) * row_vectors + (column + lane) / lanes<T>] += sum;
        });
      });
      strip += count * strip_vectors;
    }
  };
  parallel_runs(batch.threads, parts, [&](Index from, Index to, int thread) {
    for (Index part = from; part < to; ++part) {
      sums.clear(part);
      for (Index index = spans * part / parts; index < spans * (part + 1) / parts; ++index)
        for (Index band = 0; band < width; band += band_columns<T>)
          add_span(index * span, band, packed[thread], sums[part]);
    }
  });
  parallel_for(threads_for(batch, call.rows), 0, depth, [&](Index k) {
    T* const result = static_cast<T*>(call.result) + k * width;
    along<T>(width, [&](Index at, Index count) {
      Vec<T> total{};
      for (Index part = 0; part < parts; ++part) total += sums[part][k * row_vectors + at / lanes<T>];
      store(result + at, call.add ? total + load(result + at, count) : total, count);
    });
  });
}

}  // namespace tae::TAE_INSTRUCTION_SET
