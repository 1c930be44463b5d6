// The arithmetic by which a trained Vanilla-TAE predicts. tae_fast/classify/scoring/plain.py is the same in NumPy.
//
// These functions are compiled once for each instruction set, so the rules at the head of ../kernels.h hold here too.
#pragma once

#include "../kernels.h"

namespace tae {

// Arrays that the kernels own are padded to a multiple of the widest vector, so that no loop over them needs a tail.
constexpr Index widest = 16;
constexpr Index padded(Index count) { return (count + widest - 1) / widest * widest; }

// A matrix with rows of the network's width, in the dtype in which it was stored.
struct Table {
  const void* rows;
  bool is_float16;  // Otherwise it is float32.
};

// D is the width of a word's vector, N the number of topics, and A the attention size.
struct Network {
  Index width, topics, attention_dim, gate_dim, labels;
  Index groups;  // Label l reads the features of group l % groups. The topic head has N groups, the summed head one.
  bool per_topic, topic_head, feature_gate;
  Table embedding, head;
  const float* queries;       // [N, A]
  const float* key_weight;    // [A, D], or [N, A, D] with `per_topic`
  const float* score_weight;  // [A], or [N, A] with `per_topic`
  const float* gate_down;     // [gate_dim, D or N]
  const float* gate_up;       // [D or N, gate_dim]
  const float* mean;          // [groups, D]. It is null if the network does not normalise its features.
  float epsilon;              // The normalisation adds its square to the features' mean square.
  const float* bias;          // [labels]
};

// A word's *state* is all that the network computes from the word alone: its vector, then its score for each topic.
// Both parts are padded with zeros.
constexpr Index state_size(const Network& network) { return padded(network.width) + padded(network.topics); }

// A word's vector is the sum of such terms.
struct WeightedRow {
  Index row;  // in the embedding
  float weight;
};

// One distinct word of a text.
struct Token {
  const float* state;
  float score_bias;
};

// What pooling makes of a text's tokens. The caller allocates each array.
struct Pooled {
  float* attention;  // [tokens, padded N]
  float* shares;     // [tokens]: with the summed head, each token's weight in the one pooled vector
  float* gate;       // [padded D + padded N]: the gate's values come first
  float* scales;     // [groups]: the factor by which the normalisation multiplied each group
  float* features;   // [groups, padded D]
  float* scratch;    // [padded gate_dim]
};

// The weights of `widest` labels of one group are kept in 4 bits too, as a *block*: w is about spacing * (code - 7.5).
struct BlockScales {
  float spacing[widest];
  float error[widest];  // the norm of what the rounding lost
  float norm[widest];
  float bias[widest];
};

// One uint32 packs eight codes of a label. A block has this many of them for each of its labels.
constexpr Index packed_codes(Index width) { return (width + 31) / 32 * 4; }

struct RoundedHead {
  Index blocks;
  std::uint32_t* codes;  // [blocks, packed_codes, widest]
  BlockScales* scales;   // [blocks]
};

// Blocks take turns among the groups, as labels do. The result may lie past the last label, in a block that is not full.
constexpr Index label_at(Index block, Index lane, Index groups) {
  return (block / groups * widest + lane) * groups + block % groups;
}

// The inverse of `label_at`, as block * widest + lane.
constexpr Index place_of(std::uint32_t label, std::uint32_t groups) {
  return (label / groups / widest * groups + label % groups) * widest + label / groups % widest;
}

// One group's features in 8 bits: x is about spacing * code.
struct FeatureScales {
  float spacing;
  float sum;    // of the codes
  float error;  // the norm of what the rounding lost
  float norm;   // of the rounded features
};

// Several texts share one pass over the rounded head. The caller allocates each array.
struct Bounding {
  Index texts;
  const float* features;  // [texts, groups, padded D]
  std::int8_t* codes;     // [texts, groups, 8 * packed_codes]
  FeatureScales* scales;  // [texts, groups]
  float* bounds;          // [texts, blocks, widest]: no logit exceeds its bound
};

struct ScoringKernels {
  // `keys` is scratch for the padded number of rows of `key_weight`.
  void (*compute_state)(const Network&, const WeightedRow* rows, Index count, float* keys, float* state);
  void (*pool)(const Network&, const Token* tokens, Index count, const Pooled&);
  // Writes what each token adds to one label's logit. `label_weights` is scratch for a padded D.
  void (*contribute)(const Network&, const Token* tokens, Index count, const Pooled&, Index label, float* label_weights,
                     float* contributions);
  float (*logit)(const Network&, const float* features, Index label);
  void (*round_head)(const Network&, const RoundedHead&);
  void (*bound_logits)(const Network&, const RoundedHead&, const Bounding&);
  // The first place from `begin` on whose value is not below `least`, or `end` if there is none.
  Index (*find_reaching)(const float* values, Index begin, Index end, float least);
};

namespace baseline { extern const ScoringKernels scoring_kernels; }
namespace avx2 { extern const ScoringKernels scoring_kernels; }
namespace avx512 { extern const ScoringKernels scoring_kernels; }
namespace neon { extern const ScoringKernels scoring_kernels; }

}  // namespace tae
