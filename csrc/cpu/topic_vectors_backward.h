// The backward of topic_vectors.h. With g_ij = dc_i . h_j:
//   de_ij = alpha_ij (g_ij - E_i g)      dh_j = dk_j W3 + sum_i alpha_ij dc_i
#pragma once

#include "topic_vectors.h"
#include "transpose.h"

namespace tae::TAE_INSTRUCTION_SET {

// Writes de for every token. A tile has `vectors` vectors of topics.
template <class S, int vectors, class T = Wide<S>>
class SoftmaxBackward {
  static constexpr Index span = 512;   // tokens in a piece of work
  static constexpr Index depth = 256;  // columns at a time, so that the transposed dc stay in the cache

  const Batch& batch;
  const VectorGradients& call;
  const Index topics = batch.topics, width = batch.width;
  T* const grad_scores = static_cast<T*>(call.grad_scores);
  const Scratch<T> transposed{batch.threads, depth * vectors};

 public:
  SoftmaxBackward(const Batch& batch, const VectorGradients& call) : batch(batch), call(call) {}

  void run() const {
    in_two_steps(
        batch, [&](Index document) { return ceil_div(length_of(batch, document), span); },
        [&](Index document, Index piece, int thread) {
          const Index begin = batch.starts[document] + piece * span, end = min(begin + span, batch.starts[document + 1]);
          for (Index column = 0; column < width; column += depth)
            for (Index topic = 0; topic < topics; topic += vectors * lanes<T>) {
              transpose(document, topic, column, transposed[thread]);
              align(begin, end, topic, column, transposed[thread]);
            }
        },
        ceil_div(topics, lanes<T>), [&](Index document, Index piece, int) { centre(document, piece * lanes<T>); });
  }

 private:
  // A tile's topics of dc in `depth` columns, as [depth, vectors].
  void transpose(Index document, Index topic, Index column, Vec<T>* target) const {
    const S* const source = static_cast<const S*>(call.grad_vectors) + document * topics * width;
    for (int i = 0; i < vectors; ++i) {
      for (Index at = column; at < min(column + depth, width); at += lanes<T>) {
        Vec<T> square[lanes<T>];
        TAE_UNROLL
        for (Index row = 0; row < lanes<T>; ++row)
          square[row] = load(source + min(topic + i * lanes<T> + row, topics - 1) * width + at, width - at);
        transpose_square<T>(square);
        TAE_UNROLL
        for (Index row = 0; row < lanes<T>; ++row) target[(at - column + row) * vectors + i] = square[row];
      }
    }
  }

  // Those columns' part of g, for tokens [begin, end).
  void align(Index begin, Index end, Index topic, Index column, const Vec<T>* right) const {
    const Index columns = min(depth, width - column);
    by_tiles<tile_rows<vectors>>(begin, end, [&](Index first, auto size) __attribute__((always_inline)) {
      constexpr int rows = size;
      const T* states[rows];
      [[maybe_unused]] T widened[rows][depth];
      for (int row = 0; row < rows; ++row) {
        const S* state = state_of<S>(batch, first + row) + column;
        if constexpr (std::is_same_v<S, T>) states[row] = state;
        else copy_row(state, batch.dtype, widened[row], Dtype::float32, columns), states[row] = widened[row];
      }
      const Tile<T, rows, vectors> tile(states, 1, right, columns, [](Index) {});
      TAE_UNROLL
      for (int row = 0; row < rows; ++row) {
        TAE_UNROLL
        for (int i = 0; i < vectors; ++i) {
          const Index at = min(topic + i * lanes<T>, topics);
          T* const g = grad_scores + (first + row) * topics + at;
          store(g, column ? tile.sums[row][i] + load(g, topics - at) : tile.sums[row][i], topics - at);
        }
      }
    });
  }

  // From g to de, for the vector of topics from `at` on. E g may nearly equal every g, or the one with all the
  // attention. So what its rounding leaves over is found in a second pass, and subtracted too.
  void centre(Index document, Index at) const {
    const Index begin = batch.starts[document], end = batch.starts[document + 1], count = topics - at;
    const auto alpha = [&](Index token) { return load(static_cast<const T*>(call.attention) + token * topics + at, count); };
    const auto g = [&](Index token) { return load(grad_scores + token * topics + at, count); };
    Vec<T> expected{}, remainder{};
    for (Index token = begin; token < end; ++token) expected += alpha(token) * g(token);
    for (Index first = begin; first < end; first += span) {
      Vec<T> part{};
      for (Index token = first; token < min(first + span, end); ++token) part += alpha(token) * (g(token) - expected);
      remainder += part;
    }
    for (Index token = begin; token < end; ++token)
      store(grad_scores + token * topics + at, alpha(token) * (g(token) - expected - remainder), count);
  }
};

template <class S>
void softmax_backward(const Batch& batch, const VectorGradients& call) {
  if (batch.topics <= lanes<Wide<S>>) SoftmaxBackward<S, 1>(batch, call).run();
  else SoftmaxBackward<S, 2>(batch, call).run();
}

// A slot gets the sum of de over its tokens, and a token's bias the sum over the topics.
template <class T>
void sum_by_slot(const Batch& batch, const VectorGradients& call, const Block& to) {
  const Index topics = batch.topics;
  const Use* const last = first_use(batch, to.end);
  const auto row_of = [&](const Use* use) { return static_cast<const T*>(call.grad_scores) + use->token * topics; };
  parallel_for(threads_for(batch, batch.tokens), to.begin, to.end, [&](Index slot) {
    T* const total = static_cast<T*>(to.block) + (slot - to.begin) * topics;
    for (const Use *first = first_use(batch, slot), *use = first, *end = first_use(batch, slot + 1); use < end; ++use) {
      const T *own = row_of(use), *later = row_of(last - use > 8 ? use + 8 : use);
      Vec<T> over_topics{};
      along<T>(topics, [&](Index at, Index count) __attribute__((always_inline)) {
        __builtin_prefetch(later + at);
        const Vec<T> gradient = load(own + at, count);
        store(total + at, use == first ? gradient : gradient + load(total + at, count), count);
        over_topics += gradient;
      });
      if (call.grad_bias) call.grad_bias[use->token] = sum<T>(over_topics);
    }
  });
}

// Adds sum_i alpha_ij dc_i to a wide block of what comes through the keys, and writes the sum to `grad_values`.
// `tokens` are the block's, by document and then by slot. A piece of work is one band of some slots, so each row is
// summed by one thread, in the order of the documents.
template <class S, class T = Wide<S>>
void scatter_vectors(const Batch& batch, const VectorGradients& call, const Block& through_keys, const Use* tokens,
                     S* grad_values) {
  const Index topics = batch.topics, width = batch.width, bands = ceil_div(width, band_columns<T>);
  const Use* const by_slot = first_use(batch, through_keys.begin);
  const Index count = first_use(batch, through_keys.end) - by_slot;
  const int threads = threads_for(batch, count);
  const Index parts = threads == 1 ? 1 : ceil_div(bands % threads ? 4 * threads : threads, bands);
  const auto first_slot = [&](Index part) {
    return part == parts ? through_keys.end : slot_of(batch, by_slot[count * part / parts].token);
  };
  const auto total_of = [&](Index slot) { return static_cast<T*>(through_keys.block) + (slot - through_keys.begin) * width; };
  const Scratch<T> packed(batch.threads, topics * band_vectors);

  const auto add_document = [&](const Use* own, Index length, Index band, Vec<T>* strip) {
    const S* const grad_vectors = static_cast<const S*>(call.grad_vectors) + own->document * topics * width;
    pack_band<T>([&](Index topic) { return grad_vectors + topic * width; }, topics, band, width, strip);
    for (Index column = band; column < min(band + band_columns<T>, width); column += strip_columns<T>) {
      by_tiles<tile_rows<strip_vectors>>(0, length, [&](Index first, auto size) __attribute__((always_inline)) {
        constexpr int rows = size;
        const T* alpha[rows];
        T* totals[rows];
        for (int row = 0; row < rows; ++row) {
          alpha[row] = static_cast<const T*>(call.attention) + own[first + row].token * topics;
          totals[row] = total_of(slot_of(batch, own[first + row].token));
          for (Index at = 0; at < strip_columns<T>; at += 64 / sizeof(T)) __builtin_prefetch(totals[row] + column + at, 1);
        }
        const Tile<T, rows, strip_vectors> tile(alpha, 1, strip, topics, [](Index) {});
        TAE_UNROLL
        for (int row = 0; row < rows; ++row)
          along_strip<T>(column, width, [&](int i, Index at, Index count) __attribute__((always_inline)) {
            store(totals[row] + at, load(totals[row] + at, count) + tile.sums[row][i], count);
          });
      });
      strip += topics * strip_vectors;
    }
  };

  parallel_runs(threads, parts * bands, [&](Index from, Index to, int thread) {
    for (Index piece = from; piece < to; ++piece) {
      const Index band = piece % bands * band_columns<T>, low = first_slot(piece / bands), high = first_slot(piece / bands + 1);
      const auto is_own = [&](Index at) { return low <= slot_of(batch, tokens[at].token) && slot_of(batch, tokens[at].token) < high; };
      for (Index first = 0, end; first < count; first = end) {
        end = first + 1;
        if (!is_own(first)) continue;
        while (end < count && tokens[end].document == tokens[first].document && is_own(end)) ++end;
        add_document(tokens + first, end - first, band, packed[thread]);
      }
      for (Index slot = low; slot < high; ++slot) {
        S* const target = grad_values + row_of(batch, slot) * width + band;
        const T* const source = total_of(slot) + band;
        if (static_cast<const void*>(source) != target)
          along<T>(min(band_columns<T>, width - band), [&](Index at, Index count) { store(target + at, load(source + at, count), count); });
      }
    }
  });
}

}  // namespace tae::TAE_INSTRUCTION_SET
