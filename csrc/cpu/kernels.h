// What the bindings and the kernels share: plain data and one table of functions for each instruction set.
//
// Nothing here or in the kernels may instantiate a function outside the instruction set's own namespace, which rules
// out the standard containers: the linker keeps one copy of each, and that could be the AVX-512 one.
//
// An array marked "wide" has the accumulation dtype: float64 for a float64 batch, and float32 for the rest. The symbols
// (h_j, alpha, s, z and so on) are those of docs/kernels.md.
#pragma once

#include <cstdint>

#include "../dtype.h"

namespace tae {

using Index = std::int64_t;

// A segment is some consecutive tokens of one document. It is the unit of work in pooling.
struct Segment {
  static constexpr Index capacity = 64;
  Index document, begin, end;
};

// One token's use of a row, and the document that the token belongs to.
struct Use {
  Index token, document;
};

// The tokens of one document that use one row. A single token with this bias and weight draws the same attention as
// they do together.
struct Repeats {
  double bias;    // The highest of their score biases.
  double weight;  // The sum of exp(own bias - bias). Without score biases it is their number.
};

// The kernels see neither padding nor unused rows. They number the real tokens from 0 in reading order, and a token's
// *position* is its number when padding is counted. The rows that those tokens use are numbered from 0 in memory
// order, and such a number is a *slot*. Without an index, token t has slot t.
struct Batch {
  Dtype dtype;
  const void* values;  // [rows, width]
  Index rows, width, documents, topics;
  int threads;

  Index tokens, slots;
  const Index* position_of;  // [tokens]; null without padding
  const Index* slot_of;      // [tokens]; null without an index
  const Index* row_of;       // [slots]; null if every row is used
  const Index* starts;       // [documents + 1]: each document's first token
  const Segment* segments;
  const Index* first_segment;  // [documents + 1]: each document's first segment
  // Only the topic vectors use this. Their tokens are merged `Repeats`, and have no positions.
  const Repeats* repeats;  // [tokens]
  // Only the backward uses these two.
  const Use* uses;         // [tokens], by slot and then by token
  const Index* first_use;  // [slots + 1]: where each slot's uses start; null without an index
};

// The keys of slots [begin, end), for all topics with shared weights, or for a range of them with per-topic weights.
struct Chunk {
  Dtype key_dtype;
  void* keys;  // [end - begin, attention_dim], or [end - begin, topics * attention_dim] per topic
  Index begin, end, first_topic, topics, attention_dim;
  bool per_topic;
  const void* queries;       // wide, [batch.topics, attention_dim]
  const void* score_weight;  // wide, [attention_dim], or [batch.topics, attention_dim] per topic
  // A forward fills this in, and a backward reads it in place of `keys`. It may be null. With shared weights it is
  // `Saved.kept`. With per-topic weights it is tanh(q + k) in `key_dtype`, [end - begin, batch.topics * attention_dim].
  void* kept;
};

// The gate's weights. C is the width for the feature gate, and the number of topics for the topic gate.
struct Gate {
  const void* gate_down;  // wide, [gate_dim, C]
  const void* gate_up;    // wide, [C, gate_dim]
  Index gate_dim;
  bool feature_gate;
};

// What pooling takes beside the scores, and where the forward's results go.
struct Encoding : Gate {
  const void* score_bias;  // wide, [positions], or null
  void* scores;     // wide, [slots, topics] with an index. Otherwise it is `attention`, and pooling overwrites it.
  void* attention;  // wide, [positions, topics]
  void* summary;    // wide, [documents, C]
  void* output;     // [documents, width]
};

// The start of a backward: what it is given, and the factors from which torch multiplies out the gate's two gradients.
struct GateGradients {
  const void* summary;       // wide, [documents, C]
  const void* grad_summary;  // wide, [documents, C]: the loss's own gradient in the summary, or null
  void* grad_logits;         // wide, [documents, C]
  void* bottleneck;          // wide, [documents, gate_dim]
  void* grad_bottleneck;     // wide, [documents, gate_dim]
  const void* grad_output;   // [documents, width]
};

// The gradient of the loss as it reaches the pooling, all wide. docs/kernels.md derives each term.
struct Upstream {
  const void* attention;       // [positions, topics]: alpha
  const void* grad_attention;  // [positions, topics]: the loss's own gradient in alpha, or null
  void* grad_score_bias;       // [positions], zeros to which `pool_backward` adds, or null
  bool feature_gate;
  // `gate_backward` fills in the rest.
  void* grad_pooled;  // [documents, width]: the gradient of the weighted sum of a document's states
  void* token_terms;  // [tokens, 2]: the gradient of the token's share, p_j = grad_pooled . h_j, and h_j's mean m_j
  // [documents, 3, 2, topics]: the averages of p, m and `grad_attention` under each topic's attention. Each is held as
  // a rounded value and the remainder of that rounding.
  void* expected;
  void* gate;          // [documents, C]: s
  void* grad_summary;  // [documents, C]: dz
};

// The gradients that pass through the scores of a chunk. The keys' gradient overwrites `Chunk::keys`.
struct ScoreGradients {
  void* grad_scores;        // wide, [end - begin, batch.topics]. With shared weights it may be overwritten.
  void* grad_queries;       // wide, and added to
  void* grad_score_weight;  // wide, and added to
};

// Slots [begin, end), and a matrix with a row for each.
struct Block {
  Index begin, end;
  void* block;
  Dtype block_dtype;  // It is the batch's dtype, or the wide one.
};

// The arguments of the topic vectors' forward, which runs once every slot is scored.
struct TopicVectors {
  const void* scores;  // wide, [slots, topics]. Without an index it may be `attention`.
  void* attention;     // wide, [tokens, topics]
  void* vectors;       // [documents, topics, width]
};

// The arguments of the topic vectors' backward.
struct VectorGradients {
  const void* attention;     // wide, [tokens, topics]
  const void* grad_vectors;  // [documents, topics, width]
  void* grad_scores;         // wide, [tokens, topics]: `topic_vectors_backward` writes it
  void* grad_values;         // [rows, width], or null: it writes this too, without the keys' part
  double* grad_bias;         // [tokens], or null: `sum_by_slot` writes it
};

// What the key projection and its two gradients share: slots [begin, end), and `columns` rows of the key weight.
struct Projection {
  Index begin, end, columns;
  void* keys;     // wide, [end - begin, columns]: the keys in the forward, and their gradient in the backward
  void* weight;   // wide, [columns, width]: the weight, or its gradient for `add_weight_gradient`
  bool integers;  // whether the factors may be rounded to 16-bit integers
};

// Where the gradient that reaches the states through their keys goes.
struct StateGradients {
  void* grad_states;  // wide, [end - begin, width]
  bool add;           // whether to add to what it holds, instead of overwriting that
};

struct Kernels {
  // Copies the slots' rows of the values into the block.
  void (*gather)(const Batch&, const Block&);
  // Scores the chunk, and pools documents [first, last), whose scores it completes. It may overwrite the keys.
  void (*encode)(const Batch&, const Chunk&, Index first, Index last, const Encoding&);
  // Takes the gradient through the gate, and fills in `Upstream` for the kernels that follow.
  void (*gate_backward)(const Batch&, const Gate&, const GateGradients&, const Upstream&);
  // Writes the scores' gradient to a wide block.
  void (*pool_backward)(const Batch&, const Upstream&, const Block&);
  // Takes the scores' gradient through the tanh, to the keys, the queries and the score weight.
  void (*score_backward)(const Batch&, const Chunk&, const ScoreGradients&);
  // Adds what comes through the pooling to a wide block of what comes through the keys, and writes the sum to the
  // slots' rows of `grad_values`. The block may be those very rows.
  void (*scatter)(const Batch&, const Upstream&, const Block&, void* grad_values);
  // Zeroes the rows that have no slot, in an array that has `row_bytes` for each row of the values.
  void (*clear_unused)(const Batch&, void* array, Index row_bytes);

  // For the topic vectors, these take the places of `encode`, `gate_backward`, `pool_backward` and `scatter`.
  void (*score)(const Batch&, const Chunk&, void* scores);
  void (*topic_vectors)(const Batch&, const TopicVectors&);
  void (*topic_vectors_backward)(const Batch&, const VectorGradients&);
  void (*sum_by_slot)(const Batch&, const VectorGradients&, const Block&);
  void (*add_rows)(const Batch&, const Block&, void* grad_values);

  // Writes keys = states x weight^T, and returns how many rows it multiplied as integers.
  Index (*project)(const Batch&, const Projection&);
  // Writes or adds grad_keys x weight.
  void (*project_backward)(const Batch&, const Projection&, const StateGradients&);
  // Adds grad_keys^T x states to the weight's gradient.
  void (*add_weight_gradient)(const Batch&, const Projection&);
};

namespace baseline { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }

}  // namespace tae
