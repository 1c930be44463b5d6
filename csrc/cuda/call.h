// The interface between Python and the CUDA kernels. docs/kernels.md has the algebra and a glossary.
//
// A batch has B documents with T tokens in all, padding included. Each token uses one of the R rows of the values, and
// a row has D features. A *real* token is one that is not padding. The layer has N topics and the attention size A, and
// its gate has C channels and a bottleneck of G units.
//
// Python fills in a `Call` field by field, under the names that the kernels use. Every array is contiguous, and is null
// where it is absent or not wanted. Every function queues its kernels on the call's stream, on the current device, and
// returns without waiting.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "../dtype.h"

namespace tae {

using std::int64_t;

// Which tokens each document has, and which row each token uses. It mirrors `tae_fast.tokens.Tokens`.
struct Layout {
  int64_t num_documents;
  int64_t num_tokens;
  int64_t num_rows;
  int64_t padded_length;   // Without offsets, every document has this many tokens.
  const void* offsets;     // [B + 1]: each document's first token
  const void* index;       // [T]: each token's row. Without it, token t uses row t.
  bool offsets_are_int64;  // Otherwise they are int32.
  bool index_is_int64;
  const bool* real;  // [T]: false at padding
  // Only a backward has the inverse of the index: row r is used by the tokens order[starts[r] : starts[r + 1]].
  const int64_t* order;   // [T]
  const int64_t* starts;  // [R + 1]
};

// The layout together with the layer's sizes.
struct Shape : Layout {
  int width;  // D
  int num_topics;
  int attention_dim;
  int gate_dim;
  bool per_topic;
  bool feature_gate;
  // `keys` and `grad_keys` hold one chunk of the rows, because per-topic keys are too many to hold at once.
  int64_t chunk_begin;
  int64_t chunk_rows;
  int scoring_parts;  // `partials` has this many rows.
};

// T is the call's dtype. Float is the dtype of sums, which is double for float64 and float for the others.
template <class T, class Float>
struct Arrays {
  const T* values;          // [R, D]
  const T* queries;         // [N, A]
  const T* score_weight;    // [A], or [N, A] per topic
  const T* gate_down;       // [G, C]
  const T* gate_up;         // [C, G]
  const T* keys;            // [chunk_rows, A], or [chunk_rows, N, A] per topic
  Float* scores;            // [R, N]. Without an index it may be the same array as `attention`.
  Float* attention;         // [T, N]
  const Float* score_bias;  // [T]
  Float* summary;           // [B, C]: the gate's input
  T* output;                // [B, D]
  T* vectors;               // [B, N, D]: the topic vectors

  // Each gradient has the shape of the array that it is named after.
  const T *grad_output, *grad_vectors;
  const Float* grad_summary;
  Float *grad_attention, *grad_scores, *grad_score_bias;
  T *grad_values, *grad_keys, *grad_queries, *grad_score_weight, *grad_gate_down, *grad_gate_up;

  T* grad_tokens;    // [T, D]: the values' gradient for each token, even where several tokens use one row
  T* masked_values;  // [R, D]: a copy of the values with zeros in the rows that no real token uses
  Float* partials;   // [scoring_parts, size of the queries + size of the score weight]: sums for their gradients
  void* scratch;     // It has as many bytes as the matching `_scratch_bytes` function asks for.
};

struct Call : Shape, Arrays<void, void> {
  Dtype dtype;
  void* stream;
};

// Tries to load the kernels on the current device. Returns the name and the description of the CUDA status.
std::pair<std::string, std::string> probe();

// Stops at a device-side assert if the offsets or the index are bad. Every other function trusts them.
void check_layout(const Call& call);

// Fills the chunk's `scores` from its `keys`, and leaves padding unwritten. All scores of a topic may be off by one
// constant, which the softmax removes.
void score(const Call& call);

// From `scores` and `score_bias`, fills `attention`, `summary` and `output`.
int64_t pool_scratch_bytes(const Call& call);
void pool(const Call& call);

// From `grad_output`, `grad_attention` and `grad_summary`, fills the gradients of the gate's two weights,
// `grad_score_bias`, `masked_values` and `grad_scores`. The last may hold anything in rows that no real token uses.
// The scratch must be kept for `add_pooling_gradient`.
int64_t pool_backward_scratch_bytes(const Call& call);
void pool_backward(const Call& call);

// The value for `scoring_parts`, given the first chunk's `chunk_rows`.
int count_scoring_parts(const Call& call);

// Fills the chunk's `grad_keys`, with zeros in rows that no real token uses. With per-topic weights that must be the
// same array as `keys`. The first chunk starts the sums in `partials`, and later chunks add to them.
void score_backward(const Call& call);

// From `partials`, fills `grad_queries` and `grad_score_weight`.
void sum_partials(const Call& call);

// Adds to `grad_values` what comes through the weighted sum and the gate, and zeroes the rows that no real token uses.
void add_pooling_gradient(const Call& call);

// From `attention`, fills `vectors`.
int64_t topic_vectors_scratch_bytes(const Call& call);
void topic_vectors(const Call& call);

// From `grad_vectors`, fills `grad_attention` at real tokens, and `grad_tokens`. Without an index, `grad_tokens` is the
// values' gradient. With one, it is then summed by row into `grad_values`.
int64_t topic_vectors_backward_scratch_bytes(const Call& call);
void topic_vectors_backward(const Call& call);

}  // namespace tae
