// The key projection and its gradient for the states, each in floats or in 16-bit integers.
//
// A library's product needs its factors gathered and in one dtype, and then copies them again into a layout of its own.
// These read the states where they lie. The *states* are the rows of the layer's input, and a *slot* numbers a row that a
// real token uses.
#pragma once

#include "factors.h"
#include "key_errors.h"

namespace tae::TAE_INSTRUCTION_SET {

// Up to this many slots, it is faster to pack the states than the weight.
constexpr Index max_few_slots = 64;
// Waking the other threads takes about as long as this many multiplications of vectors.
constexpr Index min_shared_products = 1 << 15;

// Shares out the rows in blocks, and calls body(block, thread, upcoming) on each. `results` is [rows, columns].
template <class T, class Body>
void for_each_block(int threads, const Rows<T>& rows, void* results, Index columns, const Body& body) {
  const Scratch<T> room(threads * block_rows, rows.room());
  parallel_runs(threads, ceil_div(rows.count, block_rows), [&](Index from, Index to, int thread) {
    for (Index first = from * block_rows; first < to * block_rows; first += block_rows) {
      RowBlock<T> block;
      for (Index row = first; row < min(first + block_rows, rows.count); ++row)
        block.add(rows.widened(row, room.scalars(thread * block_rows + row - first)),
                  static_cast<T*>(results) + row * columns);
      Prefetcher<T> upcoming(rows, first + block_rows, block_rows, 0, rows.width);
      body(block, thread, upcoming);
    }
  });
}

// The keys of a few slots, as the transpose of weight x states^T. That packs the states in place of the larger weight,
// and lets threads share out the weight's rows. Each key is the same sum in the same order as in `project`.
template <class T>
void project_few(const Batch& batch, const Projection& call) {
  const Rows<T> states = Rows<T>::states(batch, call);
  const Rows<T> weight{call.weight, Rows<T>::wide, nullptr, call.columns, batch.width};
  const PackedFactor<T> packed(states.width, states.count);
  const Scratch<T> room(lanes<T>, states.room());
  for (Index first = 0; first < states.count; first += lanes<T>) {
    const T* rows[lanes<T>];
    const Index count = min(lanes<T>, states.count - first);
    for (Index row = 0; row < count; ++row) rows[row] = states.widened(first + row, room.scalars(row));
    pack_transposed(rows, count, first / lanes<T>, packed);
  }

  constexpr Index piece_rows = 32;  // Smaller pieces than whole blocks share out 256 rows evenly.
  const Index pieces = ceil_div(weight.count, piece_rows);
  const int threads = weight.count * weight.width * packed.vectors < min_shared_products ? 1 : batch.threads;
  const Scratch<T> transposed_keys(threads * piece_rows, packed.vectors);
  const Index shares = min<Index>(threads, pieces);  // One share for each thread costs the least to hand out.
  parallel_runs(threads, shares, [&](Index from, Index to, int thread) {
    const Index own = thread * piece_rows;
    for (Index piece = pieces * from / shares; piece < pieces * to / shares; ++piece) {
      const Index first = piece * piece_rows;
      RowBlock<T> block;
      for (Index row = 0; row < min(piece_rows, weight.count - first); ++row)
        block.add(static_cast<const T*>(call.weight) + (first + row) * weight.width,
                  transposed_keys.scalars(own + row));
      Prefetcher<T> upcoming(weight, first + piece_rows, piece_rows, 0, weight.width);
      multiply_rows(block, packed, false, upcoming);
      for (Index row = 0; row < block.count; row += lanes<T>) {
        T* const keys = static_cast<T*>(call.keys) + first + row;
        const Index count = block.count - row;
        transpose_rows<T>(
            count, states.count, [&](Index i, Index at, Index size) { return load(block.result[row + i] + at, size); },
            [&](Index slot, Vec<T> entries) { store(keys + slot * weight.count, entries, count); });
      }
    }
  });
}

// The keys in integers, except for the rows that `KeyErrors` rejects. Returns how many rows it accepted.
template <class T>
Index project_in_integers(const Batch& batch, const Projection& call, const PackedFactor<T>& exact, int threads) {
  const Index width = batch.width, columns = call.columns;
  const float* const weight = static_cast<const float*>(call.weight);
  const auto norms_from = [=](Index at) {
    return measure_columns(columns, [=](Index row) { return load(weight + row * width + at, width - at); }).norm;
  };
  const auto columns_of = [&](Index first, Index vector) {
    const Panel<T> panel = exact[first / exact.panel_depth];
    return [top = panel.top(vector), stride = panel.stride(vector)](Index k) { return top[k * stride]; };
  };
  const IntegerProduct product(threads, width, columns, norms_from, columns_of);
  const KeyErrors errors(product, batch.dtype);

  // Where TF32 would change neither factor, its product is exact, and only floats are as accurate.
  const bool exact_weight = batch.dtype == Dtype::float32 && exact_in_tf32(weight, columns * width);

  Index accepted = 0;
  const auto project_block = [&](const RowBlock<T>& block, int thread, Prefetcher<T>& upcoming) {
    product.round(block, thread);
    bool tried[block_rows];
    for (Index row = 0; row < block.count; ++row)
      tried[row] = errors.small_absolutely(thread, row) && !(exact_weight && exact_in_tf32(block.left[row], width));
    product.multiply(block, [&](Index row) { return tried[row]; }, false, thread, upcoming);
    RowBlock<T> rejected;
    for (Index row = 0; row < block.count; ++row)
      if (!tried[row] || !errors.small_beside(block.result[row], columns, thread, row))
        rejected.add(block.left[row], block.result[row]);
    if (rejected.count) multiply_rows(rejected, exact, false, upcoming);
    __atomic_fetch_add(&accepted, block.count - rejected.count, __ATOMIC_RELAXED);
  };
  for_each_block(threads, Rows<T>::states(batch, call), call.keys, columns, project_block);
  return accepted;
}

// Returns how many rows were multiplied as integers.
template <class T>
Index project(const Batch& batch, const Projection& call) {
  const Index slots = call.end - call.begin;
  if (!call.integers && slots <= max_few_slots && slots < call.columns) {
    project_few<T>(batch, call);
    return 0;
  }
  const int threads = threads_for(batch, slots);
  const PackedFactor<T> weight(batch.width, call.columns);
  parallel_for(threads, 0, weight.vectors, [&](Index vector) {
    const T* rows[lanes<T>];
    const Index first = vector * lanes<T>, count = min(lanes<T>, call.columns - first);
    for (Index row = 0; row < count; ++row)
      rows[row] = static_cast<const T*>(call.weight) + (first + row) * batch.width;
    pack_transposed(rows, count, vector, weight);
  });
  if constexpr (can_round<T>) {
    if (call.integers) return project_in_integers(batch, call, weight, threads);
  }
  for_each_block(threads, Rows<T>::states(batch, call), call.keys, call.columns,
                 [&](const auto& block, int, auto& upcoming) { multiply_rows(block, weight, false, upcoming); });
  return 0;
}

// tanh magnifies an error in the keys, so the forward checks each row. Nothing magnifies a gradient's error, so here
// every row is rounded.
template <class T>
void project_backward(const Batch& batch, const Projection& call, const StateGradients& to) {
  const int threads = threads_for(batch, call.end - call.begin);
  const Index width = batch.width, depth = call.columns;
  const T* const weight = static_cast<const T*>(call.weight);
  const Rows<T> grad_keys = Rows<T>::keys(call);
  const auto columns_of = [=](Index first, Index vector) {
    const Index at = vector * lanes<T>;
    return [=](Index k) { return load(weight + (first + k) * width + at, width - at); };
  };
  if constexpr (can_round<T>) {
    if (call.integers) {
      const auto norms_from = [=](Index first) {
        const auto entries = [=](Index row, Index at, Index count) {
          return load(weight + (first + row) * width + at, count);
        };
        return measure_rows(min(lanes<T>, depth - first), width, entries).norm;
      };
      const IntegerProduct product(threads, depth, width, norms_from, columns_of);
      const auto multiply = [&](const RowBlock<T>& block, int thread, Prefetcher<T>& upcoming) {
        product.round(block, thread);
        product.multiply(block, [](Index) { return true; }, to.add, thread, upcoming);
      };
      return for_each_block(threads, grad_keys, to.grad_states, width, multiply);
    }
  }
  const PackedFactor<T> packed(depth, width);
  packed.for_each_vector(threads, [&](Index index, Index vector) {
    packed[index].pack(vector, columns_of(index * packed.panel_depth, vector));
  });
  for_each_block(threads, grad_keys, to.grad_states, width,
                 [&](const auto& block, int, auto& upcoming) { multiply_rows(block, packed, to.add, upcoming); });
}

}  // namespace tae::TAE_INSTRUCTION_SET
