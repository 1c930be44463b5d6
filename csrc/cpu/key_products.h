// The key projection and its two gradients, each in floats or in 16-bit integers.
//
// A library's product needs its factors gathered and in one dtype, and then copies them again into a layout of its own.
// These read the states where they lie.
#pragma once

#include "factors.h"
#include "transpose.h"

namespace tae::TAE_INSTRUCTION_SET {

// Whether a product whose results have this type can be taken in integers.
template <class T>
constexpr bool can_round = has_integer_products && std::is_same_v<T, float>;

// Up to this many slots, it is faster to pack the states than the weight.
constexpr Index max_few_slots = 64;
// Waking the other threads takes about as long as this many multiplications of vectors.
constexpr Index min_shared_products = 1 << 15;

// Shares out the rows in blocks, and calls body(block, thread, upcoming) on each. `results` is [rows, columns].
template <class T, class Body>
void for_each_block(int threads, const SlotRows<T>& rows, void* results, Index columns, const Body& body) {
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

// The keys of a few slots, as the transpose of weight x states^T. That packs the states in place of the larger weight,
// and lets threads share out the weight's rows. Each key is the same sum in the same order as in `project`.
template <class T>
void project_few(const Batch& batch, const Projection& call) {
  const SlotRows<T> states = SlotRows<T>::states(batch, call);
  const SlotRows<T> weight{call.weight, SlotRows<T>::wide, nullptr, call.columns, batch.width};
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
  parallel_runs(threads, min<Index>(threads, pieces), [&](Index from, Index to, int thread) {
    const Index shares = min<Index>(threads, pieces), own = thread * piece_rows;
    for (Index piece = pieces * from / shares; piece < pieces * to / shares; ++piece) {
      const Index first = piece * piece_rows;
      RowBlock<T> block;
      for (Index row = 0; row < min(piece_rows, weight.count - first); ++row)
        block.add(static_cast<const T*>(call.weight) + (first + row) * weight.width, transposed_keys.scalars(own + row));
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

// Whether rounding these numbers to TF32 would leave them as they are.
inline bool exact_in_tf32(const float* numbers, Index count) {
  for (Index at = 0; at < count; ++at) {
    std::uint32_t bits;
    std::memcpy(&bits, numbers + at, sizeof(bits));
    if (bits & 0x1fff) return false;
  }
  return true;
}

// The rounding error of the keys, which is known in advance from the steps.
//
// It is about the same in all of a row's keys, however small some of them are, whereas a float's error shrinks with the
// number. That would show where most keys saturate the tanh, so that only the small ones have a gradient, and where a
// key's terms cancel. So a row keeps its integer product only if the error is within one epsilon, both absolutely and
// relative to its mean key. Rows that are infinite or NaN fail that test too.
class KeyErrors {
  const IntegerProduct& product;
  const float epsilon;
  const Scratch<float> largest_steps{product.panels(), 1}, mean_steps{product.panels(), 1};  // of each panel's columns

  // The error of keys with these steps, from the rounding of one row, in epsilons.
  float error(const Scratch<float>& column_steps, int thread, Index row) const {
    float variance = 0;
    for (Index index = 0; index < product.panels(); ++index) {
      const float part = error_in_steps / epsilon * *column_steps.scalars(index) * product.steps(thread, index)[row];
      variance += part * part;
    }
    return __builtin_sqrtf(variance);
  }

 public:
  // TF32 has the epsilon of float16.
  KeyErrors(const IntegerProduct& product, Dtype dtype)
      : product(product), epsilon(dtype == Dtype::bfloat16 ? 0x1p-7f : 0x1p-10f) {
    for (Index index = 0; index < product.panels(); ++index) {
      const Panel<Pair> panel = product.panel(index);
      const float* const steps = reinterpret_cast<const float*>(panel.steps);
      float largest = 0;
      for (Index column = 0; column < panel.columns; ++column) largest = max(largest, steps[column]);
      *largest_steps.scalars(index) = largest;
      *mean_steps.scalars(index) = mean(steps, panel.columns);
    }
  }

  bool small_absolutely(int thread, Index row) const { return error(largest_steps, thread, row) <= 1; }

  bool small_beside(const float* keys, Index columns, int thread, Index row) const {
    Floats total{};
    along<float>(columns, [&](Index at, Index count) { total += abs<float>(load(keys + at, count)); });
    return error(mean_steps, thread, row) * columns <= sum<float>(total);
  }
};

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
  for_each_block(threads, SlotRows<T>::states(batch, call), call.keys, columns, project_block);
  return accepted;
}

template <class T>
Index project(const Batch& batch, const Projection& call) {
  const Index slots = call.end - call.begin;
  if (!call.integers && slots <= max_few_slots && slots < call.columns) return project_few<T>(batch, call), 0;
  const int threads = threads_for(batch, slots);
  const PackedFactor<T> weight(batch.width, call.columns);
  parallel_for(threads, 0, weight.vectors, [&](Index vector) {
    const T* rows[lanes<T>];
    const Index first = vector * lanes<T>, count = min(lanes<T>, call.columns - first);
    for (Index row = 0; row < count; ++row) rows[row] = static_cast<const T*>(call.weight) + (first + row) * batch.width;
    pack_transposed(rows, count, vector, weight);
  });
  if constexpr (can_round<T>) {
    if (call.integers) return project_in_integers(batch, call, weight, threads);
  }
  for_each_block(threads, SlotRows<T>::states(batch, call), call.keys, call.columns,
                 [&](const auto& block, int, auto& upcoming) { multiply_rows(block, weight, false, upcoming); });
  return 0;
}

// Nothing magnifies the error of the two gradients as tanh does that of the keys, so in them every row is rounded.
template <class T>
void project_backward(const Batch& batch, const Projection& call, const StateGradients& to) {
  const int threads = threads_for(batch, call.end - call.begin);
  const Index width = batch.width, depth = call.columns;
  const T* const weight = static_cast<const T*>(call.weight);
  const SlotRows<T> grad_keys = SlotRows<T>::keys(call);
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
      return for_each_block(threads, grad_keys, to.grad_states, width, [&](const auto& block, int thread, auto& upcoming) {
        product.round(block, thread);
        product.multiply(block, [](Index) { return true; }, to.add, thread, upcoming);
      });
    }
  }
  const PackedFactor<T> packed(depth, width);
  packed.for_each_vector(threads, [&](Index index, Index vector) {
    packed[index].pack(vector, columns_of(index * packed.panel_depth, vector));
  });
  for_each_block(threads, grad_keys, to.grad_states, width,
                 [&](const auto& block, int, auto& upcoming) { multiply_rows(block, packed, to.add, upcoming); });
}

// The weight's gradient is a sum over the slots. They are cut into *parts*, which threads sum apart and which are then
// added in order. A part goes through in *spans*, each of which is packed as one panel. F is the type of the factors.
template <class F, class T = Real<F>>
class WeightGradient {
  static constexpr Index max_span = is_pair<F> ? 256 : 128;  // A strip of a span then fits the first-level cache.
  static constexpr Index left_vectors = block_rows / lanes<T>;

  const Projection& call;
  const SlotRows<T> states, grad_keys = SlotRows<T>::keys(call);
  const int threads;
  const Index slots = states.count, width = states.width, width_vectors = ceil_div(width, lanes<T>);
  // Each part costs a pass over a whole gradient, so a thread gets a second one only if both are long.
  const Index parts = min(threads * min(ceil_div(slots, threads * 1024), runs_per_thread / 2), ceil_div(slots, 64));
  const Index span_limit = min(max_span, slots);
  const Scratch<T> sums{parts * call.columns, width_vectors}, room{threads * span_limit, states.room()};
  const Panels<F> right_panels{threads, span_limit, width};
  const Panels<F, left_vectors> left_panels{threads, span_limit, block_rows};

 public:
  WeightGradient(const Batch& batch, const Projection& call)
      : call(call), states(SlotRows<T>::states(batch, call)), threads(threads_for(batch, states.count)) {}

  void run() const {
    parallel_runs(threads, parts, [&](Index from, Index to, int thread) {
      for (Index part = from; part < to; ++part) {
        const Index begin = slots * part / parts, count = slots * (part + 1) / parts - begin;
        const Index spans = ceil_div(count, max_span);
        for (Index span = 0; span < spans; ++span)
          sum_span(begin + count * span / spans, begin + count * (span + 1) / spans, part, span > 0, thread);
      }
    });
    parallel_for(threads, 0, call.columns, [&](Index row) {
      T* const gradient = static_cast<T*>(call.weight) + row * width;
      along<T>(width, [&](Index at, Index count) {
        Vec<T> total{};
        for (Index part = 0; part < parts; ++part) total += sums[part * call.columns + row][at / lanes<T>];
        store(gradient + at, total + load(gradient + at, count), count);
      });
    });
  }

 private:
  // Writes or adds the sum over slots [begin, end) to the part's sums.
  void sum_span(Index begin, Index end, Index part, bool add, int thread) const {
    const Index depth = end - begin;
    const T* rows[max_span];
    for (Index k = 0; k < depth; ++k) rows[k] = states.widened(begin + k, room.scalars(thread * span_limit + k));

    // Integers are balanced: each state is divided by its norm, and its keys' gradient is multiplied by that.
    [[maybe_unused]] float norms[max_span], inverse_norms[max_span];
    if constexpr (is_pair<F>) {
      for (Index first = 0; first < depth; first += lanes<T>) {
        const auto entries = [&](Index row, Index at, Index count) { return load(rows[first + row] + at, count); };
        const Floats norm = measure_rows(min(lanes<T>, depth - first), width, entries).norm;
        store(norms + first, norm, lanes<T>), store(inverse_norms + first, inverse_or_zero(norm), lanes<T>);
      }
    }
    const auto balanced = [](Vec<T> entry, const float* factors, Index k) __attribute__((always_inline)) {
      if constexpr (is_pair<F>) return entry * factors[k];
      else return entry;
    };

    const Panel<F> right = right_panels.at(thread, depth);
    along<T>(width, [&](Index at, Index count) __attribute__((always_inline)) {
      right.pack(at / lanes<T>, [&](Index k) { return balanced(load(rows[k] + at, count), inverse_norms, k); });
    });

    // The left factor is the keys' gradient transposed, so a block's rows are the columns of a panel of that.
    const Panel<F, left_vectors> left = left_panels.at(thread, depth);
    const Index columns = call.columns;
    // The next span's states are fetched during the last few blocks only, so that they are still in cache afterwards.
    const Index prefetching_blocks = min<Index>(ceil_div(columns, block_rows), 6);
    Prefetcher<T> next_states(states, end, depth, 0, width);
    for (Index first = 0; first < columns; first += block_rows) {
      const Index last = min(first + block_rows, columns);
      const T* const source = static_cast<const T*>(call.keys) + begin * columns + first;
      along<T>(last - first, [&](Index at, Index count) __attribute__((always_inline)) {
        left.pack(at / lanes<T>, [&](Index k) { return balanced(load(source + k * columns + at, count), norms, k); });
      });
      RowBlock<F> block;
      for (Index row = 0; row < last - first; ++row)
        block.add(reinterpret_cast<const F*>(left.numbers) + row, sums.scalars(part * columns + first + row),
                  is_pair<F> ? reinterpret_cast<const float*>(left.steps)[row] : 1);
      Prefetcher<T> next_keys = last < columns ? Prefetcher<T>(grad_keys, begin, depth, last, block_rows)
                                               : Prefetcher<T>(grad_keys, end, depth, 0, min(block_rows, columns));
      const Index tiles = tiles_in(right);
      multiply_block<block_rows>(block, right, add, [&] {
        next_keys.advance(tiles);
        if (first + prefetching_blocks * block_rows >= columns) next_states.advance(tiles * prefetching_blocks);
      });
    }
  }
};

template <class T>
void add_weight_gradient(const Batch& batch, const Projection& call) {
  if constexpr (can_round<T>) {
    if (call.integers) return WeightGradient<Pair>(batch, call).run();
  }
  WeightGradient<T>(batch, call).run();
}

}  // namespace tae::TAE_INSTRUCTION_SET
