// The label head: exact logits, and upper bounds on them from a copy of the weights in 4 bits.
//
// With many labels, reading the head is most of a prediction. The copy has an eighth of float32's bytes. If w' and x'
// are the rounded weights and features, then w.x = w'.x' + (w - w').x' + w.(x - x'). The first term is a product of
// small integers, and the Cauchy-Schwarz inequality bounds each of the others by two norms.
#pragma once

#include "rows.h"

namespace tae::TAE_INSTRUCTION_SET {
namespace {

using Integers = Vec<std::int32_t>;
using Shorts = Vec<std::int16_t>;

constexpr float middle_code = 7.5f;
constexpr float spacing_over_rms = 0.34f;  // This spacing of 16 levels loses the least of normally distributed numbers.
constexpr float float_slack = 1e-4f;    // The bounds are widened by this share, which covers float32's own rounding.
constexpr float tiny = 1e-12f;          // Smaller scales are taken as this, so that their squares do not underflow.

float logit(const Network& network, const float* features, Index label) {
  const float* own = features + label % network.groups * padded(network.width);
  const auto product = [&](const auto* row) { return dot(row, own, network.width); };
  return with_row(network.head, label, network.width, product) + network.bias[label];
}

// Rounds to the nearest integer from `low` to `high`. NaN gives `low`.
TAE_INLINE Integers nearest(Floats x, float low, float high) {
  const Floats within = x > low ? min(x, splat(high)) : splat(low);
  return __builtin_convertvector(within - low + 0.5f, Integers) + std::int32_t(low);
}

TAE_INLINE void put_bytes(void* target, Integers x) {
  const auto bytes = __builtin_convertvector(x, VectorOf<std::int8_t, step>::type);
  std::memcpy(target, &bytes, step);
}

// Byte j of a label's k-th uint32 holds the codes of features 8k + j, in its low half, and 8k + 4 + j, in its high half.
template <class Stored>
void round_row(const Stored* row, Index width, Index lane, std::uint32_t* codes, BlockScales& scales) {
  Floats squares{}, lost{}, place;
  for (Index i = 0; i < step; ++i) place[i] = i;
  for (Index i = 0; i < width; i += step) squares += load(row + i, width - i) * load(row + i, width - i);
  const float norm = max(__builtin_sqrtf(sum<float>(squares)), tiny);
  const float spacing = spacing_over_rms * norm / __builtin_sqrtf(width), inverse = 1 / spacing;
  for (Index first = 0; first < width; first += widest) {
    std::uint8_t bytes[widest];
    for (Index i = first; i < first + widest; i += step) {
      const Floats weights = load(row + i, width - i);
      const Integers code = nearest(weights * inverse + middle_code, 0, 15);
      const Floats error = weights - spacing * (__builtin_convertvector(code, Floats) - middle_code);
      lost += place < float(width - i) ? error * error : Floats{};
      put_bytes(bytes + i - first, code);
    }
    std::uint32_t words[widest / 4];
    std::memcpy(words, bytes, widest);
    for (Index k = 0; k < widest / 8; ++k) codes[(first / 8 + k) * widest + lane] = words[2 * k] | words[2 * k + 1] << 4;
  }
  scales.spacing[lane] = spacing;
  scales.error[lane] = __builtin_sqrtf(sum<float>(lost)) + float_slack * norm;
  scales.norm[lane] = norm;
}

void round_head(const Network& network, const RoundedHead& head) {
  const Index block_words = packed_codes(network.width) * widest;
  for (Index block = 0; block < head.blocks; ++block) {
    std::uint32_t* codes = head.codes + block * block_words;
    BlockScales& scales = head.scales[block] = {};
    std::memset(codes, 0, block_words * sizeof(std::uint32_t));
    for (Index lane = 0; lane < widest; ++lane) {
      const Index label = label_at(block, lane, network.groups);
      scales.bias[lane] = -__builtin_inff();
      if (label >= network.labels) continue;
      scales.bias[lane] = network.bias[label] + float_slack * __builtin_fabsf(network.bias[label]);
      with_row(network.head, label, network.width, [&](const auto* row) { round_row(row, network.width, lane, codes, scales); });
    }
  }
}

// `features` are padded with zeros.
FeatureScales round_features(const float* features, Index width, std::int8_t* codes) {
  Floats largest{}, total{}, lost{}, squares{};
  for (Index i = 0; i < width; i += step) largest = max(largest, abs<float>(get(features + i)));
  float spacing = tiny;
  for (Index i = 0; i < step; ++i) spacing = max(spacing, largest[i] / 127);
  std::memset(codes, 0, 8 * packed_codes(width));
  for (Index i = 0; i < width; i += step) {
    const Integers code = nearest(get(features + i) * (1 / spacing), -127, 127);
    const Floats whole = __builtin_convertvector(code, Floats), error = get(features + i) - spacing * whole;
    total += whole, squares += whole * whole, lost += error * error;
    put_bytes(codes + i, code);
  }
  return {spacing, sum<float>(total), __builtin_sqrtf(sum<float>(lost)), spacing * __builtin_sqrtf(sum<float>(squares))};
}

// Multiplies the bytes of `codes`, which are below 16, by the signed bytes of `x`, and adds each two neighbours.
TAE_INLINE Shorts multiply_bytes(Words codes, Words x) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(x)));
#elif defined(__AVX2__)
  return Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
#else
  const Shorts low = Shorts(Vec<std::uint16_t>(x) << 8) >> 8;
  return (Shorts(codes) & 15) * low + (Shorts(codes) >> 8) * (Shorts(x) >> 8);
#endif
}

// The integer products of one text's features with one vector of a block's labels.
TAE_INLINE Floats multiply_codes(const std::uint32_t* codes, const std::int8_t* features, Index words) {
  const auto four_features = [&](Index first) {
    std::uint32_t x;
    std::memcpy(&x, features + first, sizeof(x));
    return splat(x);
  };
  Integers sums{};
  for (Index first = 0; first < words; first += 4) {
    Shorts part{};  // Each lane sums 16 products of at most 15 * 127, which fits in 16 bits.
    TAE_UNROLL
    for (Index k = first; k < first + 4; ++k) {
      const Words both = read<Words>(codes + k * widest, step);
      part += multiply_bytes(both & 0x0f0f0f0f, four_features(8 * k));
      part += multiply_bytes(both >> 4 & 0x0f0f0f0f, four_features(8 * k + 4));
    }
    sums += (Integers(Words(part) << 16) >> 16) + (Integers(part) >> 16);
  }
  return __builtin_convertvector(sums, Floats);
}

void bound_logits(const Network& network, const RoundedHead& head, const Bounding& call) {
  const Index groups = network.groups, words = packed_codes(network.width);
  for (Index row = 0; row < call.texts * groups; ++row)
    call.scales[row] = round_features(call.features + row * padded(network.width), network.width, call.codes + row * 8 * words);
  for (Index block = 0, group = 0; block < head.blocks; ++block, group = group + 1 < groups ? group + 1 : 0) {
    const BlockScales& labels = head.scales[block];
    for (Index text = 0; text < call.texts; ++text) {
      const Index row = text * groups + group;
      const FeatureScales& x = call.scales[row];
      for (Index lane = 0; lane < widest; lane += step) {
        const Floats product = multiply_codes(head.codes + block * words * widest + lane, call.codes + row * 8 * words, words);
        const Floats estimate = get(labels.spacing + lane) * x.spacing * (product - middle_code * x.sum);
        const Floats slack = get(labels.error + lane) * x.norm + get(labels.norm + lane) * x.error;
        put(call.bounds + (text * head.blocks + block) * widest + lane, estimate + slack + get(labels.bias + lane));
      }
    }
  }
}

Index find_reaching(const float* values, Index begin, Index end, float least) {
  while (begin + step <= end && all_below<float>(get(values + begin), least)) begin += step;
  while (begin < end && values[begin] < least) ++begin;
  return begin;
}

}  // namespace
}  // namespace tae::TAE_INSTRUCTION_SET
