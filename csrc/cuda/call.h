// What the bindings see of the kernels. docs/kernels.md has the glossary.
//
// B documents, T tokens, R rows, D features, N topics, attention size A, bottleneck G, and C channels of the gate.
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

// As `tae_fast.tokens.Tokens`.
struct Layout {
  int64_t documents, tokens, rows;
  int64_t length;                   // of every document, where there are no offsets
  const void *offsets, *index;      // [B + 1] and [T]
  bool long_offsets, long_index;    // whether they hold int64 or int32
  const bool* real;                 // [T]
  const int64_t *order, *starts;    // [T] and [R + 1]: the inverse of the index, which only a backward has
};

struct Shape : Layout {
  int width, topics, attention_dim, gate_dim;
  bool per_topic, feature_gate;
  int64_t first_row, chunk_rows;  // the chunk of rows to which `keys` and `grad_keys` belong
  int runs;                       // the rows of `partials`
};

// T is the call's dtype, and Real is double for float64 and float for the others.
template <class T, class Real>
struct Arrays {
  const T* values;                           // [R, D]
  const T *queries, *score_weight;           // [N, A]; and [A], or [N, A] per topic
  const T *gate_down, *gate_up;              // [G, C] and [C, G]
  const T* keys;                             // [chunk_rows, A], or [chunk_rows, N, A] per topic
  Real *scores, *attention;                  // [R, N] and [T, N], which may be one array if there is no index
  const Real* score_bias;                    // [T]
  Real* summary;                             // [B, C]
  T *output, *vectors;                       // [B, D] and [B, N, D]
  const T *grad_output, *grad_vectors;       // each gradient is shaped like its namesake
  const Real* grad_summary;
  Real *grad_attention, *grad_scores, *grad_score_bias;
  T *grad_values, *grad_keys, *grad_queries, *grad_score_weight, *grad_gate_down, *grad_gate_up;
  T* grad_tokens;                            // [T, D]: the gradient of each token's own copy of its row
  T* clean_values;                           // [R, D]: the values, with zeros in the rows that no real token uses
  Real* partials;                            // [runs, the sizes of the queries and the score weight together]
  void* scratch;                             // as many bytes as the function's `_scratch_bytes` asks for
};

struct Call : Shape, Arrays<void, void> {
  Dtype dtype;
  void* stream;
};

// The name and the description of the CUDA error that keeps the kernels off the current device, or of cudaSuccess.
std::pair<std::string, std::string> probe();

// Stops at a device-side assert if the offsets or the index are bad. All else trusts them.
void check_layout(const Call& call);

// Fills the chunk's `scores` from its `keys`, up to a constant for each topic. Padding is left unwritten.
void score(const Call& call);

// From `scores` and `score_bias`, fills `attention`, `summary` and `output`.
int64_t pool_scratch_bytes(const Call& call);
void pool(const Call& call);

// From `grad_output`, `grad_attention` and `grad_summary`, fills the gate's two gradients, `grad_score_bias`,
// `clean_values`, and `grad_scores`, which is junk in rows that no real token uses. The scratch must be kept for
// `add_pooling_gradient`.
int64_t pool_backward_scratch_bytes(const Call& call);
void pool_backward(const Call& call);

// Fills the chunk's `grad_keys`, with zeros in rows that no real token uses. With per-topic weights it must be the same
// array as `keys`. The chunk with `first_row` = 0 starts the sums in `partials`, and later chunks add to them.
int count_runs(const Call& call);  // for the first chunk
void score_backward(const Call& call);
void sum_runs(const Call& call);  // from `partials`, fills `grad_queries` and `grad_score_weight`

// Adds to `grad_values` what comes through the weighted sum and the gate, and zeroes the rows that no real token uses.
void add_pooling_gradient(const Call& call);

// From `attention`, fills `vectors`.
int64_t topic_vectors_scratch_bytes(const Call& call);
void topic_vectors(const Call& call);

// From `grad_vectors`, fills `grad_attention` at real tokens, and `grad_tokens`. Without an index that is the values'
// gradient. With one, it is then summed by row into `grad_values`.
int64_t topic_vectors_backward_scratch_bytes(const Call& call);
void topic_vectors_backward(const Call& call);

}  // namespace tae
