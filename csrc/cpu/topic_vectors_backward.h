// The backward of topic_vectors.h. With g_ij = dc_i . h_j:
//   de_ij = alpha_ij (g_ij - E_i g)      dh_j = dk_j W3 + sum_i alpha_ij dc_i
#pragma once

#include "topic_vectors.h"
#include "transpose.h"

namespace tae::TAE_INSTRUCTION_SET {

// Writes de for every token. A tile has `vectors` vectors of topics.
template <class S, int vectors, class T = Wide<S>>
class SoftmaxBackward {
  static constexpr Index span = 512;   // A piece of work has at most so many tokens.
  static constexpr Index depth = 256;  // With so many columns at a time, the transposed dc stay in cache.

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
          const Index begin = batch.starts[document] + piece * span;
          for (Index column = 0; column < width; column += depth)
            for (Index topic = 0; topic < topics; topic += vectors * lanes<T>) {
              transpose(document, topic, column, transposed[thread]);
              multiply_states(document, begin, topic, column, transposed[thread]);
            }
        },
        ceil_div(topics, lanes<T>),
        [&](Index document, Index piece, int) { subtract_expected(document, piece * lanes<T>); });
  }

 private:
  // Transposes dc for a tile's topics and for `depth` columns from `column` on, to [depth, vectors].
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

  // Adds the part of g that `depth` columns from `column` on give, for the span that starts at token `begin`. `right`
  // is what `transpose` wrote. Meanwhile it prefetches the rows and the dc that follow.
  void multiply_states(Index document, Index begin, Index topic, Index column, const Vec<T>* right) const {
    const Index end = min(begin + span, batch.starts[document + 1]), columns = min(depth, width - column);
    const Index next_topic = document * topics + min(topic + vectors * lanes<T>, topics);
    const char* coming = element(call.grad_vectors, batch.dtype, next_topic * width);
    const char* const enough = coming + vectors * lanes<T> * width * sizeof(S);
    by_tiles<tile_rows<vectors>>(begin, end, [&](Index first, auto size) __attribute__((always_inline)) {
      constexpr int rows = size;
      const T* states[rows];
      const S* later[rows];
      [[maybe_unused]] T widened[rows][depth];
      for (int row = 0; row < rows; ++row) {
        const S* state = state_of<S>(batch, first + row) + column;
        later[row] = state_of<S>(batch, min(first + rows + row, batch.tokens - 1)) + column;
        if constexpr (std::is_same_v<S, T>) states[row] = state;
        else copy_row(state, batch.dtype, widened[row], Dtype::float32, columns), states[row] = widened[row];
      }
      const Tile<T, rows, vectors> tile(states, 1, right, columns, [&](Index at) {
        TAE_UNROLL
        for (int row = 0; row < rows; ++row) __builtin_prefetch(later[row] + at);
        if (coming < enough) prefetch_bytes<0, 2>(coming, 4 * line_bytes), coming += 4 * line_bytes;
      });
      tile.each([&](int row, Index lane, Vec<T> sum) __attribute__((always_inline)) {
        const Index at = min(topic + lane, topics);
        T* const g = grad_scores + (first + row) * topics + at;
        store(g, column ? sum + load(g, topics - at) : sum, topics - at);
      });
    });
  }

  // Turns g into de for the vector of topics at `at`. E g may nearly equal every g, or the one with all the
  // attention. So what its rounding leaves over is found in a second pass, and subtracted too.
  void subtract_expected(Index document, Index at) const {
    const Index begin = batch.starts[document], end = batch.starts[document + 1], count = topics - at;
    const T* const attention = static_cast<const T*>(call.attention);
    const auto alpha = [&](Index token) { return load(attention + token * topics + at, count); };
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

// Writes sum_i alpha_ij dc_i, summed over a slot's tokens, to the slots' rows of `grad_values`.
//
// A piece of work is one band of some slots, so each row is summed by one thread, in reading order. The sums lie in the
// thread's own memory: in the rows themselves, threads would keep fetching each other's neighbouring bands.
template <class S, class T = Wide<S>>
class VectorScatter {
  static constexpr Index span = 512;  // So many tokens are listed at a time, on the stack.

  const Batch& batch;
  const VectorGradients& call;
  const Index topics = batch.topics, width = batch.width, bands = ceil_div(width, band_columns<T>);
  const int threads = threads_for(batch, batch.tokens);
  // With an index each part passes over every document, so parts are few. Without one they are small, to stay in cache.
  const Index parts_for_threads = ceil_div(bands % threads ? 2 * threads : threads, bands);
  const Index parts = batch.slot_of ? parts_for_threads : max(parts_for_threads, batch.slots / 1024);
  const Scratch<T> packed{threads, topics * band_vectors}, totals{threads, most_slots() * band_vectors};

 public:
  VectorScatter(const Batch& batch, const VectorGradients& call) : batch(batch), call(call) {}

  void run() const {
    parallel_runs(threads, parts * bands, [&](Index from, Index to, int thread) {
      for (Index piece = from; piece < to; ++piece)
        write_band(first_slot(piece / bands), first_slot(piece / bands + 1), piece % bands * band_columns<T>, thread);
    });
  }

 private:
  // Parts have about equally many tokens.
  Index first_slot(Index part) const {
    const Index use = batch.tokens * part / parts;
    return use == batch.tokens ? batch.slots : slot_of(batch, batch.uses[use].token);
  }
  Index most_slots() const {
    Index most = 0;
    for (Index part = 0; part < parts; ++part) most = max(most, first_slot(part + 1) - first_slot(part));
    return most;
  }

  void write_band(Index low, Index high, Index band, int thread) const {
    std::memset(totals[thread], 0, (high - low) * band_vectors * vector_bytes);
    for (Index token = batch.slot_of ? 0 : low, last = batch.slot_of ? batch.tokens : high; token < last;) {
      const Index document = document_of(batch, token), end = min(min(token + span, last), batch.starts[document + 1]);
      Index own[span], count = 0;
      for (; token < end; ++token)
        own[count] = token, count += (low <= slot_of(batch, token)) & (slot_of(batch, token) < high);
      if (count) add_tokens(document, own, count, low, band, thread);
    }
    for (Index slot = low; slot < high; ++slot) {
      S* const target = static_cast<S*>(call.grad_values) + row_of(batch, slot) * width + band;
      const Vec<T>* const total = totals[thread] + (slot - low) * band_vectors;
      prefetch_bytes<1>(target + 8 * width, band_columns<T> * sizeof(S));
      along<T>(min(band_columns<T>, width - band),
               [=](Index at, Index count) { store(target + at, total[at / lanes<T>], count); });
    }
  }

  void add_tokens(Index document, const Index* tokens, Index count, Index low, Index band, int thread) const {
    const S* const grad_vectors = static_cast<const S*>(call.grad_vectors) + document * topics * width;
    pack_band<T>([&](Index topic) { return grad_vectors + topic * width; }, topics, band, width, packed[thread]);
    Index fetched = 0;  // This counts the prefetched rows of the next document's dc.
    for (Index strip = 0; strip < band_vectors && band + strip * lanes<T> < width; strip += strip_vectors) {
      by_tiles<tile_rows<strip_vectors>>(0, count, [&](Index first, auto size) __attribute__((always_inline)) {
        constexpr int rows = size;
        const T* alpha[rows];
        Vec<T>* total[rows];
        TAE_UNROLL
        for (int row = 0; row < rows; ++row) {
          alpha[row] = static_cast<const T*>(call.attention) + tokens[first + row] * topics;
          total[row] = totals[thread] + (slot_of(batch, tokens[first + row]) - low) * band_vectors + strip;
          prefetch_bytes<1>(total[row], strip_vectors * vector_bytes);
        }
        const Tile<T, rows, strip_vectors> tile(alpha, 1, packed[thread] + strip * topics, topics, [&](Index topic) {
          TAE_UNROLL
          for (int row = 0; row < rows; ++row) prefetch_bytes<0, 2>(alpha[row] + 24 * topics + topic, line_bytes);
          for (const Index last = min(fetched + 2, topics); fetched < last; ++fetched)
            prefetch_bytes<0, 2>(grad_vectors + (topics + fetched) * width + band, band_columns<T> * sizeof(S));
        });
        tile.each([&](int row, Index at, Vec<T> sum) __attribute__((always_inline)) {
          total[row][at / lanes<T>] += sum;
        });
      });
    }
  }
};

// Adds a wide block of what comes through the keys to the slots' rows of `grad_values`.
template <class S, class T = Wide<S>>
void add_rows(const Batch& batch, const Block& through_keys, S* grad_values) {
  const Index begin = through_keys.begin, end = through_keys.end, width = batch.width;
  parallel_for(threads_for(batch, end - begin), begin, end, [&](Index slot) {
    const T* const source = static_cast<const T*>(through_keys.block) + (slot - begin) * width;
    S* const target = grad_values + row_of(batch, slot) * width;
    along<T>(width, [=](Index at, Index count) {
      store(target + at, load(target + at, count) + load(source + at, count), count);
    });
  });
}

}  // namespace tae::TAE_INSTRUCTION_SET
