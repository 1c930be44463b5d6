// Equations (1) and (3), for a caller who wants the topic vectors c_i = sum_j alpha_ij h_j and not the gate.
//
// The tokens of a document that use the same row have been merged, so that row is multiplied only once.
#pragma once

#include "exponential.h"
#include "tile.h"
#include "tokens.h"

namespace tae::TAE_INSTRUCTION_SET {

// Runs first(document, piece, thread) on each of a document's pieces(document), and then `second` on each of its
// `second_pieces`. One thread takes a short document whole, while it is in its cache. A long one is shared out.
template <class Pieces, class First, class Second>
void in_two_steps(const Batch& batch, const Pieces& pieces, const First& first, Index second_pieces,
                  const Second& second) {
  const Index short_length = max(2 * Segment::capacity, batch.tokens / (4 * batch.threads));
  const auto is_long = [&](Index document) { return length_of(batch, document) > short_length; };
  parallel_runs(threads_for(batch, batch.tokens), batch.documents, [&](Index begin, Index end, int thread) {
    for (Index document = begin; document < end; ++document) {
      if (is_long(document)) continue;
      for (Index piece = 0; piece < pieces(document); ++piece) first(document, piece, thread);
      for (Index piece = 0; piece < second_pieces; ++piece) second(document, piece, thread);
    }
  });
  for (Index document = 0; document < batch.documents; ++document) {
    const auto share_out = [&](Index count, const auto& step) {
      parallel_runs(batch.threads, count, [&](Index begin, Index end, int thread) {
        for (Index piece = begin; piece < end; ++piece) step(document, piece, thread);
      });
    };
    if (is_long(document)) share_out(pieces(document), first), share_out(second_pieces, second);
  }
}

template <class S, class T = Wide<S>>
class VectorPooling {
  static constexpr Index span = 128;  // Summing so many tokens at a time keeps long documents accurate.

  const Batch& batch;
  const TopicVectors& call;
  const Index topics = batch.topics, width = batch.width;
  T* const attention = static_cast<T*>(call.attention);
  const Scratch<T> states{batch.threads, span * band_vectors}, totals{batch.threads, topics * band_vectors};

 public:
  VectorPooling(const Batch& batch, const TopicVectors& call) : batch(batch), call(call) {}

  void run() const {
    in_two_steps(
        batch, [&](Index) { return ceil_div(topics, lanes<T>); },
        [&](Index document, Index piece, int) { attend(document, piece * lanes<T>); }, ceil_div(width, band_columns<T>),
        [&](Index document, Index band, int thread) { pool(document, band * band_columns<T>, thread); });
  }

 private:
  // Takes the softmax over the document's tokens, for the vector of topics that starts at `at`.
  void attend(Index document, Index at) const {
    const Index begin = batch.starts[document], end = batch.starts[document + 1], count = topics - at;
    const T* const scores = static_cast<const T*>(call.scores) + at;
    T* const alpha = attention + at;
    Vec<T> max_score = splat(lowest<T>), sum_exp{};
    for (Index token = begin; token < end; ++token) {
      const Vec<T> score = load(scores + slot_of(batch, token) * topics, count) + T(batch.repeats[token].bias);
      store(alpha + token * topics, score, count);
      max_score = max(max_score, score);
    }
    for (Index first = begin; first < end; first += span) {
      Vec<T> part{};
      for (Index token = first; token < min(first + span, end); ++token) {
        const Vec<T> score = load(alpha + token * topics, count);
        const Vec<T> power = exp_of_negative<T>(score - max_score) * T(batch.repeats[token].weight);
        store(alpha + token * topics, power, count);
        part += power;
      }
      sum_exp += part;
    }
    const Vec<T> scale = 1 / max(sum_exp, splat(T(1)));  // It is below 1 only if no token is attended to.
    for (Index token = begin; token < end; ++token)
      store(alpha + token * topics, load(alpha + token * topics, count) * scale, count);
  }

  // Writes the band of the document's topic vectors that starts at column `band`.
  void pool(Index document, Index band, int thread) const {
    const Index begin = batch.starts[document], end = batch.starts[document + 1];
    S* const vectors = static_cast<S*>(call.vectors) + document * topics * width;
    for (Index first = begin; first == begin || first < end; first += span) {
      const Index tokens = min(span, end - first);
      const auto state = [&](Index token) { return state_of<S>(batch, first + token); };
      pack_band<T>(state, tokens, band, width, states[thread]);

      // The tiles prefetch what is packed next: the next span, or else the next band, or else the next document.
      const bool is_last = first + span >= end, next_band = is_last && band + band_columns<T> < width;
      const Index next_column = !is_last ? band : next_band ? band + band_columns<T> : 0;
      Index next = next_band ? begin : first + tokens;
      const Index next_end = min(next + span, next_band ? end : batch.tokens);
      const Index each = ceil_div(span * tile_rows<strip_vectors> * strip_vectors, topics * band_vectors);

      const Vec<T>* strip = states[thread];
      Vec<T>* total = totals[thread];
      for (Index column = band; column < min(band + band_columns<T>, width); column += strip_columns<T>) {
        by_tiles<tile_rows<strip_vectors>>(0, topics, [&](Index topic, auto size) __attribute__((always_inline)) {
          constexpr int rows = size;
          const T* alpha[rows];
          for (int row = 0; row < rows; ++row) {
            alpha[row] = attention + first * topics + topic + row;
            prefetch_bytes<1>(vectors + (topic + row) * width + column, strip_columns<T> * sizeof(S));
          }
          for (const Index last = min(next + each, next_end); next < last; ++next)
            prefetch_bytes<0, 2>(state_of<S>(batch, next) + next_column, band_columns<T> * sizeof(S));
          const Tile<T, rows, strip_vectors> tile(alpha, topics, strip, tokens);
          if (tokens == end - begin && column + strip_columns<T> <= width) {
            tile.each([&](int row, Index at, Vec<T> sum) __attribute__((always_inline)) {
              store(vectors + (topic + row) * width + column + at, sum, lanes<T>);
            });
          } else {
            tile.each([&](int row, Index at, Vec<T> sum) __attribute__((always_inline)) {
              Vec<T>& own = total[row * strip_vectors + at / lanes<T>];
              own = first == begin ? sum : own + sum;
            });
            for (int row = 0; is_last && row < rows; ++row)
              along<T>(min(strip_columns<T>, width - column), [&](Index at, Index count) {
                store(vectors + (topic + row) * width + column + at, total[row * strip_vectors + at / lanes<T>], count);
              });
          }
          total += rows * strip_vectors;
        });
        strip += tokens * strip_vectors;
      }
    }
  }
};

}  // namespace tae::TAE_INSTRUCTION_SET
