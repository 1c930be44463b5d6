// The gradient of the key weight, grad_keys^T x states, in floats or in 16-bit integers.
#pragma once

#include "factors.h"

namespace tae::TAE_INSTRUCTION_SET {

// The weight's gradient is a sum over the slots. They are cut into *parts*, which threads sum apart and which are then
// added in order. A part goes through in *spans*, each of which is packed as one panel. F is the type of the factors.
template <class F, class T = Real<F>>
class WeightGradient {
  static constexpr Index max_span = is_pair<F> ? 256 : 128;  // A strip of a span then fits the first-level cache.
  static constexpr Index left_vectors = block_rows / lanes<T>;

  const Projection& call;
  const Rows<T> states, grad_keys = Rows<T>::keys(call);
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
      : call(call), states(Rows<T>::states(batch, call)), threads(threads_for(batch, states.count)) {}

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
