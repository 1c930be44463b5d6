// Runs every CPU kernel on fixed numbers and prints all that they write, so that two architectures can be compared
// where only one of them has torch. It is linked with one build of csrc/cpu/kernels.cpp.
#include <cstdio>
#include <vector>

#include "layout.h"

using namespace tae;
const Kernels& kernels = TAE_INSTRUCTION_SET::kernels;

// Values in [-size, size], or for a half type the bits of some of about 1.
template <class T>
std::vector<T> noise(Index count, double size = 1, unsigned one = 0) {
  static std::uint32_t state = 1;
  std::vector<T> values(count);
  for (T& value : values) {
    state = state * 1664525 + 1013904223;
    value = one ? T((state >> 16 & 0x807f) | one) : T(size * (state / 2147483648.0 - 1));
  }
  return values;
}

// Each line starts with the bytes of its elements' dtype.
template <class T>
void print(std::size_t bytes, const std::vector<T>& values) {
  std::printf("%zu", bytes);
  for (T value : values) std::printf(" %.17g", double(value));
  std::printf("\n");
}

// One document, whose tokens use all rows but the last.
template <class S, class T>
void dump(Dtype dtype, unsigned one, bool per_topic, bool feature_gate, double query_size, Index size) {
  const Index tokens = 75, slots = 50, rows = slots + 1, width = 21, topics = 5, units = 3;
  const Index columns = per_topic ? topics * size : size, gated = feature_gate ? width : topics;
  const Dtype wide = sizeof(T) == 8 ? Dtype::float64 : Dtype::float32;
  using Wide = std::vector<T>;
  auto values = noise<S>(rows * width, 1, one), grad_output = noise<S>(width, 1, one);
  std::vector<S> output(width), vectors(topics * width), grad_values(values), direct(values);
  Wide keys = noise<T>(slots * columns, 1 + query_size), queries = noise<T>(topics * size, query_size);
  Wide score_weight = noise<T>(columns, 0.3), down = noise<T>(units * gated), up = noise<T>(units * gated);
  Wide through_keys = noise<T>(slots * width), attention(tokens * topics), summary(gated);
  Wide grad_attention = noise<T>(tokens * topics), merged(attention), by_token(attention);
  Wide kept(rows * columns);  // room enough in either dtype
  Wide scores(slots * topics), grad_scores(scores), grad_queries(topics * size), grad_score_weight(columns);
  Wide grad_logits(gated), bottleneck(units), grad_bottleneck(units), grad_pooled(width), token_terms(2 * tokens);
  Wide expected(3 * 2 * topics), opened(gated), grad_summary(gated), bias = noise<T>(tokens), grad_bias(tokens);

  const Index offsets[] = {0, tokens};
  std::vector<Index> index;
  for (Index token = 0; token < tokens; ++token) index.push_back(token * 7 % slots);
  const Tokens indexed{tokens, offsets, nullptr, index.data(), true, true};
  Layout layout({dtype, values.data(), rows, width, 1, topics, 1}, indexed);
  layout.list_uses();
  const Batch& batch = layout.batch;
  const Chunk chunk{wide, keys.data(), 0, slots, 0, topics, size, per_topic,
                    queries.data(), score_weight.data(), kept.data()};
  const Gate gate{down.data(), up.data(), units, feature_gate};
  const Upstream upstream{attention.data(), grad_attention.data(), grad_bias.data(), feature_gate,
                          grad_pooled.data(), token_terms.data(), expected.data(), opened.data(), grad_summary.data()};

  const Encoding encoding{gate, bias.data(), scores.data(), attention.data(), summary.data(), output.data()};
  kernels.encode(batch, chunk, 0, 1, encoding);
  const GateGradients of_gate{summary.data(), nullptr, grad_logits.data(), bottleneck.data(),
                              grad_bottleneck.data(), grad_output.data()};
  kernels.gate_backward(batch, gate, of_gate, upstream);
  kernels.pool_backward(batch, upstream, {0, slots, grad_scores.data(), wide});
  kernels.score_backward(batch, chunk, {grad_scores.data(), grad_queries.data(), grad_score_weight.data()});
  kernels.scatter(batch, upstream, {0, slots, through_keys.data(), wide}, grad_values.data());
  kernels.clear_unused(batch, grad_values.data(), width * sizeof(S));

  Layout merging({dtype, values.data(), rows, width, 1, topics, 1}, indexed);
  merging.merge_repeats(bias.data()), merging.list_uses();
  const VectorGradients of_vectors{merged.data(), values.data(), by_token.data(), direct.data(), nullptr};
  Wide by_slot(scores);
  kernels.topic_vectors(merging.batch, {scores.data(), merged.data(), vectors.data()});
  kernels.topic_vectors_backward(merging.batch, of_vectors);
  kernels.sum_by_slot(merging.batch, of_vectors, {0, slots, by_slot.data(), wide});
  kernels.add_rows(merging.batch, {0, slots, through_keys.data(), wide}, direct.data());

  Wide weight = noise<T>(size * width), projected(slots * size), grad_states(slots * width), grad_weight(weight);
  const Projection projection{0, slots, size, projected.data(), weight.data(), false};
  kernels.project(batch, projection);
  kernels.project_backward(batch, projection, {grad_states.data(), false});
  kernels.add_weight_gradient(batch, {0, slots, size, projected.data(), grad_weight.data(), false});

  for (const Wide& result : {attention, summary, grad_logits, grad_bottleneck, merged, grad_states, grad_weight})
    print(sizeof(T), result);
  // These depend on what was rounded to the batch's dtype.
  for (const Wide& result : {by_slot, keys, grad_queries, grad_score_weight, grad_bias}) print(sizeof(S), result);
  for (const auto& result : {output, vectors, grad_values, direct}) {
    Wide widened(result.size());
    const Index count = result.size() / width;
    kernels.gather({dtype, result.data(), count, width, 1, topics, 1}, {0, count, widened.data(), wide});
    print(sizeof(S), widened);
  }
}

int main() {
  for (bool per_topic : {false, true})
    for (double query_size : {1, 7, 14, 30, 400})
      for (Index size : {32, 35}) {
        dump<double, double>(Dtype::float64, 0, per_topic, size == 35, query_size, size);
        dump<float, float>(Dtype::float32, 0, per_topic, size == 35, query_size, size);
        dump<std::uint16_t, float>(Dtype::bfloat16, 0x3f00, per_topic, size == 35, query_size, size);
        dump<std::uint16_t, float>(Dtype::float16, 0x3b00, per_topic, size == 35, query_size, size);
      }
}
