// From a text's distinct words to the features that the label head reads. The equations' numbers are the paper's.
#pragma once

#include "../exponential.h"
#include "rows.h"

namespace tae::TAE_INSTRUCTION_SET {
namespace {

// Sums the word's vector, and scores it for each topic by equation (2).
void compute_state(const Network& network, const WeightedRow* rows, Index count, float* keys, float* state) {
  const Index width = network.width, size = network.attention_dim;
  std::memset(state, 0, state_size(network) * sizeof(float));
  for (const WeightedRow* term = rows; term < rows + count; ++term)
    with_row(network.embedding, term->row, width, [&](const auto* row) {
      for (Index i = 0; i < width; i += step) put(state + i, get(state + i) + term->weight * load(row + i, width - i));
    });
  multiply(network.key_weight, network.per_topic ? network.topics * size : size, width, state, keys);
  for (Index topic = 0; topic < network.topics; ++topic) {
    const Index own = network.per_topic ? topic * size : 0;
    Floats terms{};
    for (Index i = 0; i < size; i += step) {
      const Floats argument = load(network.queries + topic * size + i, size - i) + load(keys + own + i, size - i);
      terms += load(network.score_weight + own + i, size - i) * tanh<float>(argument);
    }
    state[padded(width) + topic] = sum<float>(terms);
  }
}

// Equation (1): for each topic, a softmax over the tokens.
void attend(const Network& network, const Token* tokens, Index count, float* attention) {
  const Index stride = padded(network.topics);
  for (Index topic = 0; topic < stride; topic += step) {
    const auto score = [&](Index t) { return get(tokens[t].state + padded(network.width) + topic) + tokens[t].score_bias; };
    Floats peak = splat(lowest<float>), mass{};
    for (Index t = 0; t < count; ++t) peak = max(peak, score(t));
    for (Index t = 0; t < count; ++t) {
      const Floats shifted = score(t) - peak;
      // Smaller weights are lost in the sum anyway, and their products would be subnormal numbers, which are slow.
      const Floats power = shifted < -50 ? Floats{} : exp_in_range<float>(shifted);
      put(attention + t * stride + topic, power);
      mass += power;
    }
    const Floats inverse = 1 / mass;
    for (Index t = 0; t < count; ++t) put(attention + t * stride + topic, get(attention + t * stride + topic) * inverse);
  }
}

// Equation (3), for `rows` topics and `vectors` vectors of the width from `column` on. The sums stay in registers.
template <Index rows, Index vectors>
TAE_INLINE void sum_tile(const Token* tokens, Index count, const float* weights, Index stride, Index column, Index width,
                         float* sums) {
  Floats tile[rows][vectors]{};
  for (Index t = 0; t < count; ++t) {
    TAE_UNROLL
    for (Index v = 0; v < vectors; ++v) {
      const Floats x = get(tokens[t].state + column + v * step);
      TAE_UNROLL
      for (Index row = 0; row < rows; ++row) tile[row][v] += weights[t * stride + row] * x;
    }
  }
  for (Index row = 0; row < rows; ++row)
    for (Index v = 0; v < vectors; ++v) put(sums + row * width + column + v * step, tile[row][v]);
}

// `weights` is [tokens, stride], of which `rows` columns are used. `sums` is [rows, width], for a padded width.
template <Index rows>
void sum_vectors(const Token* tokens, Index count, const float* weights, Index stride, Index width, float* sums) {
  constexpr Index vectors = vector_registers / 8;
  Index column = 0;
  for (; column + vectors * step <= width; column += vectors * step)
    sum_tile<rows, vectors>(tokens, count, weights, stride, column, width, sums);
  for (; column < width; column += step) sum_tile<rows, 1>(tokens, count, weights, stride, column, width, sums);
}

// Equation (5). `gate` holds the `size` numbers of the summary before the call, and the gate's values after it.
void excite(const Network& network, Index size, float* gate, float* hidden) {
  multiply(network.gate_down, network.gate_dim, size, gate, hidden);
  for (Index i = 0; i < network.gate_dim; ++i) hidden[i] = max(hidden[i], 0.0f);
  multiply(network.gate_up, size, network.gate_dim, hidden, gate);
  for (Index i = 0; i < size; i += step) put(gate + i, sigmoid<float>(get(gate + i)));
}

// Equations (3) to (7). Both gates are linear in the topics' vectors, so one weight for each token stands for all topics.
void sum_topics(const Network& network, const Token* tokens, Index count, const Pooled& pooled) {
  const Index width = network.width, topics = network.topics, stride = padded(topics);
  for (Index topic = 0; topic < topics; ++topic) pooled.gate[topic] = network.feature_gate ? 1 : 0;
  if (!network.feature_gate) {
    for (Index t = 0; t < count; ++t) {
      Floats total{};
      for (Index i = 0; i < width; i += step) total += get(tokens[t].state + i);
      const float mean = sum<float>(total) / width;
      for (Index topic = 0; topic < topics; ++topic) pooled.gate[topic] += pooled.attention[t * stride + topic] * mean;
    }
    excite(network, topics, pooled.gate, pooled.scratch);
  }
  for (Index t = 0; t < count; ++t) pooled.shares[t] = dot(pooled.attention + t * stride, pooled.gate, topics);
  sum_vectors<1>(tokens, count, pooled.shares, 1, padded(width), pooled.features);
  if (network.feature_gate) {
    for (Index i = 0; i < width; ++i) pooled.gate[i] = pooled.features[i] / topics;
    excite(network, width, pooled.gate, pooled.scratch);
    for (Index i = 0; i < width; ++i) pooled.features[i] *= pooled.gate[i];
  }
}

void pool(const Network& network, const Token* tokens, Index count, const Pooled& pooled) {
  const Index width = network.width, room = padded(width), stride = padded(network.topics);
  attend(network, tokens, count, pooled.attention);
  if (network.topic_head) {
    Index topic = 0;
    for (; topic + 4 <= network.topics; topic += 4)
      sum_vectors<4>(tokens, count, pooled.attention + topic, stride, room, pooled.features + topic * room);
    for (; topic < network.topics; ++topic)
      sum_vectors<1>(tokens, count, pooled.attention + topic, stride, room, pooled.features + topic * room);
  } else {
    sum_topics(network, tokens, count, pooled);
  }
  for (Index group = 0; network.mean && group < network.groups; ++group) {
    float* features = pooled.features + group * room;
    const float scale = 1 / __builtin_sqrtf(dot(features, features, width) / width + network.epsilon * network.epsilon);
    for (Index i = 0; i < width; i += step)
      put(features + i, get(features + i) * scale - load(network.mean + group * width + i, width - i));
    pooled.scales[group] = scale;
  }
}

// A logit is linear in the words' vectors once the gate and the scale are known. The normalisation's mean is taken from
// the tokens by their shares, so that the contributions add up to the logit less the label's bias.
void contribute(const Network& network, const Token* tokens, Index count, const Pooled& pooled, Index label,
                float* label_weights, float* contributions) {
  const Index width = network.width, group = label % network.groups;
  const Index stride = network.topic_head ? padded(network.topics) : 1;
  const float* shares = network.topic_head ? pooled.attention + group : pooled.shares;
  with_row(network.head, label, width, [&](const auto* row) {
    for (Index i = 0; i < width; i += step) put(label_weights + i, load(row + i, width - i));
  });
  float scale = 1, mean_logit = 0;
  if (network.mean) {
    float total = 0;
    for (Index t = 0; t < count; ++t) total += shares[t * stride];
    scale = pooled.scales[group];
    mean_logit = dot(label_weights, network.mean + group * width, width) / max(total, 1e-30f);
  }
  if (!network.topic_head && network.feature_gate)
    for (Index i = 0; i < width; ++i) label_weights[i] *= pooled.gate[i];
  for (Index t = 0; t < count; ++t)
    contributions[t] = shares[t * stride] * (scale * dot(label_weights, tokens[t].state, width) - mean_logit);
}

}  // namespace
}  // namespace tae::TAE_INSTRUCTION_SET
