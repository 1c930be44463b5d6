// From the scores to the output: the softmax, the weighted sum and the gate. These are the paper's equations (1) and
// (3) to (7).
//
// Both gates are linear in the topic vectors, so those are never formed. The output is the sum of the tokens' rows,
// each weighted by one number, its *share*. A token's share is the sum of its attention over the topics, with each
// topic weighted by the topic gate if the layer has that gate.
//
// Kernels with a block for each tile of 32 tokens alternate with kernels that merge a document's tiles. So no block
// reads what another block of the same launch writes. layout.cuh explains the slots in which tiles are numbered.
#include "gate.cuh"
#include "launch.cuh"
#include "layout.cuh"
#include "scratch.cuh"

namespace tae {
namespace {

template <class Float>
struct PoolScratch {
  Float* tile_max_score;     // [slots, N]
  Float* tile_sum_exp;       // [slots, N]: the sum of exp(score - the tile's max_score) over the tile's tokens
  Float* tile_sum_exp_mean;  // [slots, N]: the same sum, with each term times the mean of that token's features
  Float* max_score;          // [B, N]
  Float* inverse_sum_exp;    // [B, N]
  Float* gate;               // [B, N], for the topic gate
  Float* bottleneck;         // [B, G]
  Float* tile_pooled;        // [slots, D]: the tile's weighted sum
  int64_t bytes;

  PoolScratch(const Shape& shape, void* buffer) {
    ScratchAllocator allocator(buffer);
    allocator.allocate(count_slots(shape) * shape.num_topics, tile_max_score, tile_sum_exp, tile_sum_exp_mean);
    allocator.allocate(shape.num_documents * shape.num_topics, max_score, inverse_sum_exp, gate);
    allocator.allocate(shape.num_documents * shape.gate_dim, bottleneck);
    allocator.allocate(count_slots(shape) * shape.width, tile_pooled);
    bytes = allocator.bytes();
  }
};

// Loads one topic's scores for a slice of tokens, and adds their biases.
template <class T>
__device__ __forceinline__ void load_scores(Acc<T> (&scores)[kSliceSize], const Problem<T>& p, const Tile& slice,
                                            int topic) {
  load_column(scores, p.scores, p.num_topics, SliceRows(p, slice), slice.real, topic);
  if (!p.score_bias) return;
  Acc<T> biases[kSliceSize];
  load_slice(biases, p.score_bias, slice);
#pragma unroll
  for (int token = 0; token < kSliceSize; ++token) scores[token] += biases[token];
}

// Computes each tile's partial softmax. There is a block for each slot.
template <class T>
__global__ void __launch_bounds__(kTileThreads) tile_softmax_kernel(Problem<T> p, PoolScratch<Acc<T>> scratch) {
  using Float = Acc<T>;
  auto& means = shared_memory<PerToken<Float>>();
  const Tile tile = block_tile(p, block_document(p));
  const Tile warp_slice = tile.warp_slice();
  if (!tile.in_bounds) return;  // The whole block returns together.

  if (!p.feature_gate) {  // Each warp takes the means of its slice's rows, which the topic gate needs.
    const SliceRows rows(p, warp_slice);
    Float sums[kSliceSize] = {};
    for (int feature = lane_index() * kVecSize; feature < p.width; feature += kWarpSize * kVecSize) {
      Float values[kSliceSize][kVecSize];
      load_vec4_rows(values, p.values, p.width, rows, warp_slice.real, feature, p.width);
#pragma unroll
      for (int token = 0; token < kSliceSize; ++token) {
        sums[token] += (values[token][0] + values[token][1]) + (values[token][2] + values[token][3]);
      }
    }
    const Float sum = warp_sum_of_8(sums);
    if (lane_index() < kSliceSize) means.at[warp_index() * kSliceSize + lane_index()] = sum / p.width;
    __syncthreads();  // All 32 means have been written.
  }

  // Each thread takes an online softmax for one topic, a slice at a time.
  for (int topic = threadIdx.x; topic < p.num_topics; topic += kTileThreads) {
    Float max_score = lowest_finite<Float>(), sum_exp = 0, sum_exp_mean = 0;
#pragma unroll 1
    for (int offset = 0; offset < kTileSize; offset += kSliceSize) {
      const Tile slice = tile.slice(offset);
      Float scores[kSliceSize];
      load_scores(scores, p, slice, topic);
      const Float old_max = max_score;
#pragma unroll
      for (int token = 0; token < kSliceSize; ++token) {
        if (slice.is_real(token) && scores[token] > max_score) max_score = scores[token];
      }
      const Float rescale = exponential(old_max - max_score);
      sum_exp *= rescale;
      sum_exp_mean *= rescale;
#pragma unroll
      for (int token = 0; token < kSliceSize; ++token) {
        // The maximum ignores a NaN score, but this term passes it on.
        const Float term = slice.is_real(token) ? exponential(scores[token] - max_score) : 0;
        sum_exp += term;
        if (!p.feature_gate) sum_exp_mean += term * means.at[offset + token];
      }
    }
    const int64_t element = int64_t{blockIdx.x} * p.num_topics + topic;
    scratch.tile_max_score[element] = max_score;
    scratch.tile_sum_exp[element] = sum_exp;
    scratch.tile_sum_exp_mean[element] = sum_exp_mean;
  }
}

// Merges the tiles' partial softmaxes, and computes the topic gate. There is a block for each document.
template <class T>
__global__ void __launch_bounds__(kReduceThreads) merge_softmax_kernel(Problem<T> p, PoolScratch<Acc<T>> scratch) {
  using Float = Acc<T>;
  auto& shared = shared_memory<ReduceShared<Float>>();
  const Document document(p, blockIdx.x);
  for (int first_topic = 0; first_topic < p.num_topics; first_topic += kWarpSize) {
    const int topic = first_topic + lane_index();
    const int64_t num_tiles = topic < p.num_topics ? document.num_tiles() : 0;
    const auto element_of = [&](int64_t tile) { return (document.first_slot + tile) * p.num_topics + topic; };
    const Float max_score = reduce_column(
        shared, num_tiles, lowest_finite<Float>(), [](Float left, Float right) { return left > right ? left : right; },
        [&](int64_t tile) { return scratch.tile_max_score[element_of(tile)]; });
    const auto rescaled_sum = [&](const Float* tile_sums) {
      return sum_column(shared, num_tiles, [&](int64_t tile) {
        return tile_sums[element_of(tile)] * exponential(scratch.tile_max_score[element_of(tile)] - max_score);
      });
    };
    const Float sum_exp = rescaled_sum(scratch.tile_sum_exp);
    const Float sum_exp_mean = p.feature_gate ? 0 : rescaled_sum(scratch.tile_sum_exp_mean);
    if (warp_index() == 0 && topic < p.num_topics) {
      const int64_t element = document.id * p.num_topics + topic;
      const Float inverse = sum_exp == 0 ? 0 : 1 / sum_exp;  // The sum is 0 only where no token can get attention.
      scratch.max_score[element] = max_score;
      scratch.inverse_sum_exp[element] = inverse;
      if (!p.feature_gate) p.summary[element] = sum_exp_mean * inverse;
    }
  }
  if (p.feature_gate) return;
  __syncthreads();  // Warp 0 has written the whole summary.
  compute_gate_logits(p, document.id, scratch.bottleneck + document.id * p.gate_dim, [&](int topic, Float logit) {
    scratch.gate[document.id * p.num_topics + topic] = sigmoid(logit);
  });
}

// Turns a tile's scores into attention, and sums its rows by their shares. There is a block for each slot.
// The scores and the attention may be one array, since the thread that reads an element is the one that writes it.
template <class T>
__global__ void __launch_bounds__(kTileThreads, min_resident_blocks<T>(6))
    tile_pool_kernel(Problem<T> p, PoolScratch<Acc<T>> scratch) {
  using Float = Acc<T>;
  auto& shares = shared_memory<PerToken<Float>>();
  const Document document = block_document(p);
  const Tile tile = block_tile(p, document);
  const Tile warp_slice = tile.warp_slice();
  if (!tile.in_bounds) return;  // The whole block returns together.

  // Each warp takes its slice of tokens, and each lane a topic.
  Float lane_shares[kSliceSize] = {};
  for (int topic = lane_index(); topic < p.num_topics; topic += kWarpSize) {
    const int64_t element = document.id * p.num_topics + topic;
    const Float max_score = scratch.max_score[element];
    const Float inverse_sum_exp = scratch.inverse_sum_exp[element];
    const Float gate = p.feature_gate ? 1 : scratch.gate[element];
    Float scores[kSliceSize], attention[kSliceSize];
    load_scores(scores, p, warp_slice, topic);
#pragma unroll
    for (int token = 0; token < kSliceSize; ++token) {
      attention[token] = warp_slice.is_real(token) ? exponential(scores[token] - max_score) * inverse_sum_exp : 0;
      lane_shares[token] += gate * attention[token];
    }
    store_column(attention, p.attention, p.num_topics, warp_slice, topic);
  }
  const Float share = warp_sum_of_8(lane_shares);
  if (lane_index() < kSliceSize) shares.at[warp_index() * kSliceSize + lane_index()] = share;
  __syncthreads();  // All 32 shares have been written.

  // Each thread sums four features over the whole tile.
  for (int feature = threadIdx.x * kVecSize; feature < p.width; feature += kTileThreads * kVecSize) {
    Vec4<Float> pooled = {};
#pragma unroll 1
    for (int offset = 0; offset < kTileSize; offset += kSliceSize) {
      const Tile slice = tile.slice(offset);
      Float values[kSliceSize][kVecSize];
      load_vec4_rows(values, p.values, p.width, SliceRows(p, slice), slice.real, feature, p.width);
#pragma unroll
      for (int token = 0; token < kSliceSize; ++token) {
#pragma unroll
        for (int c = 0; c < kVecSize; ++c) pooled.at[c] += shares.at[offset + token] * values[token][c];
      }
    }
    store_vec4(pooled, scratch.tile_pooled + int64_t{blockIdx.x} * p.width, feature, p.width);
  }
}

// Adds up the tiles' weighted sums. With the topic gate that is the output, and with the feature gate it gives the
// gate's input. There is a block for each 32 features of a document.
template <class T>
__global__ void __launch_bounds__(kReduceThreads) merge_pooled_kernel(Problem<T> p, PoolScratch<Acc<T>> scratch) {
  const unsigned blocks_per_document = ceil_div(p.width, kWarpSize);
  const Document document(p, blockIdx.x / blocks_per_document);
  const int feature = blockIdx.x % blocks_per_document * kWarpSize + lane_index();
  const Acc<T> pooled =
      sum_column(shared_memory<ReduceShared<Acc<T>>>(), feature < p.width ? document.num_tiles() : 0,
                 [&](int64_t tile) { return scratch.tile_pooled[(document.first_slot + tile) * p.width + feature]; });
  if (warp_index() != 0 || feature >= p.width) return;
  if (p.feature_gate) {
    p.summary[document.id * p.width + feature] = pooled / p.num_topics;
  } else {
    p.output[document.id * p.width + feature] = downcast<T>(pooled);
  }
}

// Applies the feature gate to the weighted sum, which is N times the summary. There is a block for each document.
template <class T>
__global__ void __launch_bounds__(kReduceThreads) feature_gate_kernel(Problem<T> p, PoolScratch<Acc<T>> scratch) {
  const int64_t document = blockIdx.x;
  compute_gate_logits(p, document, scratch.bottleneck + document * p.gate_dim, [&](int feature, Acc<T> logit) {
    const int64_t element = document * p.width + feature;
    p.output[element] = downcast<T>(p.summary[element] * p.num_topics * sigmoid(logit));
  });
}

}  // namespace

int64_t pool_scratch_bytes(const Call& call) { return scratch_bytes<PoolScratch>(call); }

void pool(const Call& call) {
  dispatch_dtype(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    using Float = Acc<T>;
    const PoolScratch<Float> scratch(p, p.scratch);
    launch<PerToken<Float>>(call, tile_softmax_kernel<T>, count_slots(p), kTileThreads, p, scratch);
    launch<ReduceShared<Float>>(call, merge_softmax_kernel<T>, p.num_documents, kReduceThreads, p, scratch);
    launch<PerToken<Float>>(call, tile_pool_kernel<T>, count_slots(p), kTileThreads, p, scratch);
    const int64_t merge_blocks = p.num_documents * ceil_div(p.width, kWarpSize);
    launch<ReduceShared<Float>>(call, merge_pooled_kernel<T>, merge_blocks, kReduceThreads, p, scratch);
    if (p.feature_gate) launch(call, feature_gate_kernel<T>, p.num_documents, kReduceThreads, p, scratch);
  });
}

}  // namespace tae
