// The topic vectors c_i = sum_j alpha_ij h_j, and their backward. These are matrix products, but over documents of any
// length whose rows lie anywhere, which torch's would need padded and gathered.
#pragma once

#include "tokens.h"

namespace tae::TAE_INSTRUCTION_SET {

constexpr int strip_vectors = vector_registers / 8;  // columns are taken in strips of this many vectors

// The vectors of a row from column `first` on. Those past its end read as 0.
template <class S, class T = Wide<S>>
TAE_INLINE void load_strip(const S* row, Index first, Index width, Vec<T>* strip) {
  TAE_UNROLL
  for (int i = 0; i < strip_vectors; ++i) {
    const Index at = min(first + i * lanes<T>, width);
    strip[i] = load(row + at, width - at);
  }
}

template <class S, class T = Wide<S>>
TAE_INLINE void store_strip(S* row, Index first, Index width, const Vec<T>* strip) {
  for (Index at = first; at < min(first + strip_vectors * lanes<T>, width); at += lanes<T>)
    store(row + at, *strip++, width - at);
}

// A piece of work is one strip of one document. Each segment is summed alone, which keeps long documents accurate.
template <class S, class T = Wide<S>>
void topic_vectors(const Batch& batch, const TopicVectors& call) {
  constexpr int group = 4;  // of topics
  const Index topics = batch.topics, width = batch.width, strips = ceil_div(width, strip_vectors * lanes<T>);
  const Scratch<T> totals(batch.threads, ceil_div(topics, group) * group * strip_vectors);
  parallel_runs(batch.threads, batch.documents * strips, [&](Index from, Index to, int thread) {
    for (Index piece = from; piece < to; ++piece) {
      const Index document = piece / strips, first = piece % strips * strip_vectors * lanes<T>;
      totals.clear(thread);
      for (Index segment = batch.first_segment[document]; segment < batch.first_segment[document + 1]; ++segment) {
        const Index begin = batch.segments[segment].begin, tokens = batch.segments[segment].end - begin;
        Vec<T> states[Segment::capacity][strip_vectors];
        for (Index token = 0; token < tokens; ++token)
          load_strip(state_of<S>(batch, begin + token), first, width, states[token]);
        for (Index topic = 0; topic < topics; topic += group) {
          Vec<T> sums[group * strip_vectors] = {};
          for (Index token = 0; token < tokens; ++token) {
            const T* attention = static_cast<const T*>(call.attention) + position_of(batch, begin + token) * topics;
            TAE_UNROLL
            for (int i = 0; i < group * strip_vectors; ++i)
              sums[i] += attention[min(topic + i / strip_vectors, topics - 1)] * states[token][i % strip_vectors];
          }
          TAE_UNROLL
          for (int i = 0; i < group * strip_vectors; ++i) totals[thread][topic * strip_vectors + i] += sums[i];
        }
      }
      for (Index topic = 0; topic < topics; ++topic)
        store_strip(static_cast<S*>(call.vectors) + (document * topics + topic) * width, first, width,
                    totals[thread] + topic * strip_vectors);
    }
  });
}

// dalpha_ij = dc_i . h_j, and dh_j = sum_i alpha_ij dc_i, summed over a slot's tokens.
template <class S, class T = Wide<S>>
void topic_vectors_backward(const Batch& batch, const TopicVectors& call) {
  const Index topics = batch.topics, width = batch.width;
  const S* const grad_vectors = static_cast<const S*>(call.vectors);
  parallel_for(batch.threads, 0, batch.first_segment[batch.documents], [&](Index segment) {
    const auto [document, begin, end] = batch.segments[segment];
    for (Index topic = 0; topic < topics; topic += lanes<T>) {
      const S* rows[lanes<T>];
      for (Index i = 0; i < lanes<T>; ++i)
        rows[i] = grad_vectors + (document * topics + min(topic + i, topics - 1)) * width;
      for (Index token = begin; token < end; ++token) {
        const S* state = state_of<S>(batch, token);
        Vec<T> products[lanes<T>] = {};
        along<T>(width, [&](Index at, Index count) __attribute__((always_inline)) {
          const Vec<T> x = load(state + at, count);
          TAE_UNROLL
          for (Index i = 0; i < lanes<T>; ++i) products[i] += x * load(rows[i] + at, count);
        });
        T* target = static_cast<T*>(call.grad_attention) + position_of(batch, token) * topics + topic;
        store(target, sum_each<T>(products), topics - topic);
      }
    }
  });
  if (!call.grad_values) return;
  parallel_for(batch.threads, 0, batch.slots, [&](Index slot) {
    for (Index first = 0; first < width; first += strip_vectors * lanes<T>) {
      Vec<T> totals[strip_vectors] = {};
      for (const Use *use = first_use(batch, slot), *last = first_use(batch, slot + 1); use < last; ++use) {
        const T* attention = static_cast<const T*>(call.attention) + position_of(batch, use->token) * topics;
        Vec<T> sums[strip_vectors] = {}, strip[strip_vectors];
        for (Index topic = 0; topic < topics; ++topic) {
          load_strip(grad_vectors + (use->document * topics + topic) * width, first, width, strip);
          TAE_UNROLL
          for (int i = 0; i < strip_vectors; ++i) sums[i] += attention[topic] * strip[i];
        }
        for (int i = 0; i < strip_vectors; ++i) totals[i] += sums[i];
      }
      store_strip(static_cast<S*>(call.grad_values) + row_of(batch, slot) * width, first, width, totals);
    }
  });
}

}  // namespace tae::TAE_INSTRUCTION_SET
