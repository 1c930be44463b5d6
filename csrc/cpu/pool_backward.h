// The backward of the gate, the softmax and the weighted sum. s is the gate and z its input, as in docs/kernels.md.
// For the softmax and the sum, the feature gate is the topic gate's case of s = 1 and dz = 0.
#pragma once

#include "gate.h"

namespace tae::TAE_INSTRUCTION_SET {

// The quantities whose average under a topic's attention is needed, in the order of `Upstream::expected`.
enum Expected { of_grad_share, of_mean, of_grad_attention, expectations };

// Fills `upstream.token_terms` and `upstream.expected`.
//
// The expectations are subtracted from values that may be nearly equal to them, as when all tokens share a large
// component or one has all the attention. So they are summed in double, divided by the sum of the attention as that
// was rounded, and handed on with what rounding them leaves over.
template <class S, class T = Wide<S>>
void find_expected_values(const Batch& batch, const Upstream& upstream) {
  const Index topics = batch.topics, width = batch.width, segments = batch.first_segment[batch.documents];
  // A segment's sums are those of alpha times each quantity, followed by those of alpha alone, which start here.
  const Index alpha_sums = expectations * topics;
  const Scratch<double> partial(segments, ceil_div(alpha_sums + topics, lanes<double>));
  parallel_for(threads_for(batch, batch.tokens), 0, segments, [&](Index segment) {
    const auto [document, begin, end] = batch.segments[segment];
    const T* grad_pooled = static_cast<const T*>(upstream.grad_pooled) + document * width;
    T* const token_terms = static_cast<T*>(upstream.token_terms);
    for (Index token = begin; token < end; ++token) {
      const S* state = state_of<S>(batch, token);
      Vec<T> products[4] = {}, totals[4] = {};
      along_by_fours<T>(width, [&](int chain, Index at, Index count) __attribute__((always_inline)) {
        const Vec<T> x = load(state + at, count);
        products[chain] += x * load(grad_pooled + at, count), totals[chain] += x;
      });
      token_terms[2 * token] = sum_of_four<T>(products), token_terms[2 * token + 1] = sum_of_four<T>(totals) / T(width);
    }
    partial.clear(segment);
    double* const sums = partial.scalars(segment);
    for (Index token = begin; token < end; ++token) {
      const Index row = position_of(batch, token) * topics;
      const T* attention = static_cast<const T*>(upstream.attention) + row;
      const double grad_share = token_terms[2 * token], mean = token_terms[2 * token + 1];
#pragma omp simd
      for (Index topic = 0; topic < topics; ++topic) {
        const double alpha = attention[topic];
        sums[of_grad_share * topics + topic] += alpha * grad_share;
        sums[of_mean * topics + topic] += alpha * mean;
        sums[alpha_sums + topic] += alpha;
      }
      if (!upstream.grad_attention) continue;
      const T* grad_attention = static_cast<const T*>(upstream.grad_attention) + row;
#pragma omp simd
      for (Index topic = 0; topic < topics; ++topic)
        sums[of_grad_attention * topics + topic] +=
            double(attention[topic]) * (attention[topic] == 0 ? 0 : grad_attention[topic]);
    }
  });
  parallel_for(threads_for(batch, batch.tokens), 0, batch.documents, [&](Index document) {
    const Index begin = batch.first_segment[document], end = batch.first_segment[document + 1];
    double* const sums = partial.scalars(begin);
    for (Index segment = begin + 1; segment < end; ++segment)
      for (Index at = 0; at < alpha_sums + topics; ++at) sums[at] += partial.scalars(segment)[at];
    for (Index quantity = 0; quantity < expectations; ++quantity) {
      T* const expected = static_cast<T*>(upstream.expected) + (document * expectations + quantity) * 2 * topics;
      for (Index topic = 0; topic < topics; ++topic) {
        const bool attends = begin < end && sums[alpha_sums + topic] != 0;
        const double value = attends ? sums[quantity * topics + topic] / sums[alpha_sums + topic] : 0;
        expected[topic] = T(value), expected[topics + topic] = T(value - T(value));
      }
    }
  });
}

// The two gates need opposite orders. The topic gate's gradient is one of the expected values, so it comes after them.
// The feature gate's gives `grad_pooled`, from which they are computed, so it comes first.
template <class S, class T = Wide<S>>
void gate_backward(const Batch& batch, const Gate& gate, const GateGradients& gradients, const Upstream& upstream) {
  const Index topics = batch.topics, width = batch.width;
  const int threads = threads_for(batch, batch.tokens);
  const auto row = [](void* matrix, Index index, Index size) { return static_cast<T*>(matrix) + index * size; };
  parallel_for(threads, 0, batch.documents, [&](Index document) {
    const S* const grad_output = static_cast<const S*>(gradients.grad_output) + document * width;
    T* const grad_pooled = row(upstream.grad_pooled, document, width);
    along<T>(width, [=](Index at, Index count) { store(grad_pooled + at, load(grad_output + at, count), count); });
    if (!gate.feature_gate) return;
    const T* const summary = static_cast<const T*>(gradients.summary) + document * width;
    T* const grad_gate = row(gradients.grad_logits, document, width);
    for (Index at = 0; at < width; ++at) grad_gate[at] = grad_pooled[at] * summary[at] * T(topics);
    gate_network_backward<T>(gate, gradients, upstream, width, document);
    const T* const gate_values = row(upstream.gate, document, width);
    const T* const grad_summary = row(upstream.grad_summary, document, width);
    for (Index at = 0; at < width; ++at)
      grad_pooled[at] = grad_pooled[at] * gate_values[at] + grad_summary[at] / T(topics);
  });
  find_expected_values<S>(batch, upstream);
  if (gate.feature_gate) return;
  parallel_for(threads, 0, batch.documents, [&](Index document) {
    const T* const grad_gate = row(upstream.expected, (document * expectations + of_grad_share) * 2, topics);
    std::memcpy(row(gradients.grad_logits, document, topics), grad_gate, topics * sizeof(T));
    gate_network_backward<T>(gate, gradients, upstream, topics, document);
  });
}

// de_ij = alpha_ij (s_i (p_j - E_i p) + dz_i (m_j - E_i m) + G_ij - E_i G), where G is `grad_attention`.
// G counts as 0 where alpha is 0, since an entropy's is infinite there. A slot gets the sum over its tokens, and a
// token's bias the sum over the topics.
template <class T>
void pool_backward(const Batch& batch, const Upstream& upstream, const Block& to) {
  const Index topics = batch.topics;
  parallel_for(threads_for(batch, batch.tokens), to.begin, to.end, [&](Index slot) {
    along<T>(topics, [&](Index at, Index count) __attribute__((always_inline)) {
      const auto of = [&](const void* matrix, Index row) __attribute__((always_inline)) {
        return load(static_cast<const T*>(matrix) + row * topics + at, count);
      };
      Vec<T> total{};
      for (const Use *use = first_use(batch, slot), *last = first_use(batch, slot + 1); use < last; ++use) {
        const Index document = use->document, position = position_of(batch, use->token);
        const auto less_expected = [&](auto value, Expected quantity) __attribute__((always_inline)) {
          const Index row = (document * expectations + quantity) * 2;
          return value - of(upstream.expected, row) - of(upstream.expected, row + 1);
        };
        const T* token_terms = static_cast<const T*>(upstream.token_terms) + 2 * use->token;
        Vec<T> centred = less_expected(token_terms[0], of_grad_share);
        if (!upstream.feature_gate)
          centred = centred * of(upstream.gate, document) +
                   of(upstream.grad_summary, document) * less_expected(token_terms[1], of_mean);
        const Vec<T> alpha = of(upstream.attention, position);
        if (upstream.grad_attention)
          centred += less_expected(alpha == 0 ? Vec<T>{} : of(upstream.grad_attention, position), of_grad_attention);
        total += alpha * centred;
        if (upstream.grad_score_bias) static_cast<T*>(upstream.grad_score_bias)[position] += sum<T>(alpha * centred);
      }
      store(static_cast<T*>(to.block) + (slot - to.begin) * topics + at, total, count);
    });
  });
}

// dh_j = dk_j W3 + (sum_i s_i alpha_ij) grad_pooled + (sum_i dz_i alpha_ij) / D, summed over a slot's tokens.
template <class S, class T = Wide<S>>
void scatter(const Batch& batch, const Upstream& upstream, const Block& through_keys, S* grad_values) {
  const Index topics = batch.topics, width = batch.width;
  parallel_for(threads_for(batch, batch.tokens), through_keys.begin, through_keys.end, [&](Index slot) {
    T* const total = static_cast<T*>(through_keys.block) + (slot - through_keys.begin) * width;
    for (const Use *use = first_use(batch, slot), *last = first_use(batch, slot + 1); use < last;) {
      // A word's tokens in one document share `grad_pooled`, so their shares are added first.
      const Index document = use->document;
      Vec<T> shares{}, offsets{};
      for (; use < last && use->document == document; ++use) {
        const T* attention = static_cast<const T*>(upstream.attention) + position_of(batch, use->token) * topics;
        along<T>(topics, [&](Index at, Index count) __attribute__((always_inline)) {
          const auto of = [&](void* matrix) { return load(static_cast<T*>(matrix) + document * topics + at, count); };
          const Vec<T> alpha = load(attention + at, count);
          if (!upstream.feature_gate) shares += alpha * of(upstream.gate), offsets += alpha * of(upstream.grad_summary);
          else shares += alpha;
        });
      }
      const T share = sum<T>(shares), offset = sum<T>(offsets) / T(width);
      const T* grad_pooled = static_cast<const T*>(upstream.grad_pooled) + document * width;
      const auto add_into = [=](auto* target) __attribute__((always_inline)) {
        along<T>(width, [=](Index at, Index count) __attribute__((always_inline)) {
          store(target + at, load(total + at, count) + (share * load(grad_pooled + at, count) + offset), count);
        });
      };
      use < last ? add_into(total) : add_into(grad_values + row_of(batch, slot) * width);
    }
  });
}

}  // namespace tae::TAE_INSTRUCTION_SET
