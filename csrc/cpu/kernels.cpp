// One instruction set's table of kernels, in the order of `Kernels` in kernels.h. Each entry turns the dtype that it
// is given at run time into a template's argument.
#include "kernels.h"

#include "key_products.h"
#include "pool.h"
#include "pool_backward.h"
#include "score.h"
#include "score_backward.h"
#include "topic_vectors.h"
#include "topic_vectors_backward.h"
#include "weight_gradient.h"

namespace tae::TAE_INSTRUCTION_SET {
namespace {

// Keys are projected in float64, float32 or bfloat16, so no kernel is compiled for keys in float16.
template <class Body>
void with_key_dtype(const Chunk& chunk, Body body) {
  with_dtype(chunk.key_dtype, [&](auto value) {
    if constexpr (!std::is_same_v<decltype(value), Float16>) body(value);
  });
}

}  // namespace

const Kernels kernels = {
    gather,
    [](const Batch& batch, const Chunk& chunk, Index first, Index last, const Encoding& encoding) {
      const auto encode = [&](const Scorer& scorer) {
        with_dtype(batch.dtype, [&](auto value) {
          Pooling<decltype(value)>(batch, first, last, encoding).run(scorer, chunk);
        });
      };
      with_key_dtype(chunk, [&](auto value) {
        using S = decltype(value);
        with_scorer<S>(batch, chunk, static_cast<Wide<S>*>(encoding.scores), encode);
      });
    },
    [](const Batch& batch, const Gate& gate, const GateGradients& gradients, const Upstream& upstream) {
      with_dtype(batch.dtype, [&](auto value) { gate_backward<decltype(value)>(batch, gate, gradients, upstream); });
    },
    [](const Batch& batch, const Upstream& upstream, const Block& block) {
      with_dtype(batch.dtype, [&](auto value) { pool_backward<Wide<decltype(value)>>(batch, upstream, block); });
    },
    [](const Batch& batch, const Chunk& chunk, const ScoreGradients& gradients) {
      with_key_dtype(chunk, [&](auto value) { score_backward<decltype(value)>(batch, chunk, gradients); });
    },
    [](const Batch& batch, const Upstream& upstream, const Block& block, void* grad_values) {
      with_dtype(batch.dtype, [&](auto value) {
        scatter(batch, upstream, block, static_cast<decltype(value)*>(grad_values));
      });
    },
    clear_unused,
    [](const Batch& batch, const Chunk& chunk, void* scores) {
      with_key_dtype(chunk, [&](auto value) {
        using S = decltype(value);
        with_scorer<S>(batch, chunk, static_cast<Wide<S>*>(scores),
                       [&](const Scorer& scorer) { scorer.in_parallel(batch, chunk); });
      });
    },
    [](const Batch& batch, const TopicVectors& call) {
      with_dtype(batch.dtype, [&](auto value) { VectorPooling<decltype(value)>(batch, call).run(); });
    },
    [](const Batch& batch, const VectorGradients& call) {
      with_dtype(batch.dtype, [&](auto value) {
        softmax_backward<decltype(value)>(batch, call);
        if (call.grad_values) VectorScatter<decltype(value)>(batch, call).run();
      });
    },
    [](const Batch& batch, const VectorGradients& call, const Block& block) {
      with_dtype(batch.dtype, [&](auto value) { sum_by_slot<Wide<decltype(value)>>(batch, call, block); });
    },
    [](const Batch& batch, const Block& block, void* grad_values) {
      with_dtype(batch.dtype, [&](auto value) { add_rows(batch, block, static_cast<decltype(value)*>(grad_values)); });
    },
    [](const Batch& batch, const Projection& call) {
      return batch.dtype == Dtype::float64 ? project<double>(batch, call) : project<float>(batch, call);
    },
    [](const Batch& batch, const Projection& call, const StateGradients& to) {
      with_dtype(batch.dtype, [&](auto value) { project_backward<Wide<decltype(value)>>(batch, call, to); });
    },
    [](const Batch& batch, const Projection& call) {
      with_dtype(batch.dtype, [&](auto value) { add_weight_gradient<Wide<decltype(value)>>(batch, call); });
    },
};

}  // namespace tae::TAE_INSTRUCTION_SET
