// The backward of pool.cu: from the output's gradient to that of the scores. docs/kernels.md derives it.
//
// The forward pools a document as the sum of share_j * h_j over its tokens. With alpha the attention, s the topic gate
// and dz the gradient of that gate's input, the gradient of a score is
//
//   de_ij = alpha_ij (s_i (p_j - E_i p) + dz_i (m_j - E_i m) + g_ij - E_i g)
//
//   p_j     the gradient of token j's share, which is grad_pooled . h_j; the code calls it `grad_share`
//   m_j     the mean of h_j
//   g_ij    the gradient that a loss sends straight to the attention; it is ignored where alpha is 0, as it may be NaN
//   E_i f   the expectation of f under topic i's attention, the sum of alpha_ij f_j
//
// The feature gate has s = 1 and dz = 0 here. It acts after the weighted sum, and so it changes grad_pooled instead.
//
// The differences cancel where the tokens have a large component in common, and where one token has nearly all the
// attention. So they are taken in double, and each expectation is divided by the sum of the rounded attention.
#include <algorithm>

#include "gate.cuh"
#include "row_sums.cuh"
#include "scratch.cuh"

namespace tae {
namespace {

// One topic's E_i p, E_i m and E_i g.
struct Expectations {
  double grad_share, mean, grad_attention;
};

// One topic's sums over a tile of alpha p_j, alpha m_j and alpha g_ij, and of alpha itself.
struct TileSums : Expectations {
  double attention;
};

template <class Float>
struct BackwardScratch : GateGradients<Float> {
  Float* grad_pooled;          // [B, D], for the feature gate
  Float* grad_shares;          // [T]: p_j
  Float* means;                // [T]: m_j
  TileSums* tile_sums;         // [slots, N]
  Expectations* expectations;  // [B, N]
  Float* token_grad_scores;    // [T, N], for indexed input, whose `grad_scores` are summed by row
  // A token's gradient through the pooling is share * grad_pooled + shift. The shift comes through the token's mean.
  Float* shares;        // [T]
  Float* shifts;        // [T]
  int* document_ids;    // [T]: each token's document
  Float* segment_sums;  // for `sum_by_row`, which sums first the scores' gradient and later the values'
  int64_t bytes;

  BackwardScratch(const Shape& shape, void* buffer) {
    ScratchAllocator allocator(buffer);
    allocator.allocate(shape.num_documents * shape.gate_dim, this->bottleneck, this->grad_bottleneck);
    allocator.allocate(shape.num_documents * count_channels(shape), this->gate, this->grad_logits, this->grad_summary);
    allocator.allocate(shape.feature_gate ? shape.num_documents * shape.width : 0, grad_pooled);
    allocator.allocate(shape.num_tokens, grad_shares, means, shares, shifts, document_ids);
    allocator.allocate(count_slots(shape) * shape.num_topics, tile_sums);
    allocator.allocate(shape.num_documents * shape.num_topics, expectations);
    allocator.allocate(shape.index ? shape.num_tokens * shape.num_topics : 0, token_grad_scores);
    allocator.allocate(count_segments(shape) * std::max(shape.num_topics, shape.width), segment_sums);
    bytes = allocator.bytes();
  }
};

// The gradient of each document's weighted sum, [B, D]. With the topic gate that is the output's gradient, and with the
// feature gate it is what `feature_gate_backward_kernel` has stored.
template <class T>
struct GradPooled {
  const T* grad_output;
  const Acc<T>* through_gate;

  __host__ __device__ GradPooled(const Problem<T>& p, const BackwardScratch<Acc<T>>& scratch)
      : grad_output(p.grad_output), through_gate(p.feature_gate ? scratch.grad_pooled : nullptr) {}

  __device__ Vec4<Acc<T>> load(int64_t document, int feature, int width) const {
    return through_gate ? load_vec4(through_gate + document * width, feature, width)
                        : load_vec4(grad_output + document * width, feature, width);
  }
};

// Goes back through output = gate * pooled, where the gate's input is pooled / N. There is a block for each document.
template <class T>
__global__ void __launch_bounds__(kReduceThreads)
    feature_gate_backward_kernel(Problem<T> p, BackwardScratch<Acc<T>> scratch) {
  const int64_t document = blockIdx.x;
  const int64_t first = document * p.width;
  gate_backward(p, document, scratch, [&](int feature) {
    return upcast(p.grad_output[first + feature]) * (p.summary[first + feature] * p.num_topics);
  });
  // Each thread reads only the channels that it wrote itself, so no barrier is needed.
  for (int64_t i = first + threadIdx.x; i < first + p.width; i += kReduceThreads) {
    scratch.grad_pooled[i] = upcast(p.grad_output[i]) * scratch.gate[i] + scratch.grad_summary[i] / p.num_topics;
  }
}

struct TokenTermsShared {
  PerToken<double> grad_shares, means;
};

// Computes p_j and m_j for a tile's tokens, and their terms of each expectation. There is a block for each slot.
template <class T>
__global__ void __launch_bounds__(kTileThreads, min_resident_blocks<T>(5))
    tile_expectations_kernel(Problem<T> p, BackwardScratch<Acc<T>> scratch) {
  using Float = Acc<T>;
  auto& shared = shared_memory<TokenTermsShared>();
  const Document document = block_document(p);
  const Tile tile = block_tile(p, document);
  const Tile warp_slice = tile.warp_slice();
  if (!tile.in_bounds) return;  // The whole block returns together.

  // Each warp takes its slice of tokens, and each lane four features.
  const SliceRows rows(p, warp_slice);
  Float dots[kSliceSize] = {}, sums[kSliceSize] = {};
#pragma unroll 1
  for (int feature = lane_index() * kVecSize; feature < p.width; feature += kWarpSize * kVecSize) {
    Float values[kSliceSize][kVecSize];
    load_vec4_rows(values, p.values, p.width, rows, warp_slice.real, feature, p.width);
    const Vec4<Float> grad_pooled = GradPooled<T>(p, scratch).load(document.id, feature, p.width);
#pragma unroll
    for (int token = 0; token < kSliceSize; ++token) {
#pragma unroll
      for (int c = 0; c < kVecSize; ++c) dots[token] += grad_pooled.at[c] * values[token][c];
      sums[token] += (values[token][0] + values[token][1]) + (values[token][2] + values[token][3]);
    }
  }
  const Float grad_share = warp_sum_of_8(dots);
  const Float mean = warp_sum_of_8(sums) / p.width;
  if (const int token = lane_index(); token < kSliceSize) {
    shared.grad_shares.at[warp_index() * kSliceSize + token] = warp_slice.is_real(token) ? grad_share : 0;
    shared.means.at[warp_index() * kSliceSize + token] = mean;
    if (warp_slice.is_real(token)) {
      scratch.grad_shares[warp_slice.first + token] = grad_share;
      scratch.means[warp_slice.first + token] = mean;
    }
  }
  __syncthreads();  // All 32 values of p_j and m_j have been written.

  // Each thread sums one topic over the whole tile.
  for (int topic = threadIdx.x; topic < p.num_topics; topic += kTileThreads) {
    TileSums total = {};
#pragma unroll 1
    for (int offset = 0; offset < kTileSize; offset += kSliceSize) {
      Float attention[kSliceSize], grad_attention[kSliceSize] = {};
      load_column(attention, p.attention, p.num_topics, tile.slice(offset), topic);
      if (p.grad_attention) load_column(grad_attention, p.grad_attention, p.num_topics, tile.slice(offset), topic);
#pragma unroll
      for (int token = 0; token < kSliceSize; ++token) {
        const double alpha = attention[token];
        total.attention += alpha;
        total.grad_share += alpha * shared.grad_shares.at[offset + token];
        total.mean += alpha * shared.means.at[offset + token];
        if (p.grad_attention) total.grad_attention += alpha * (attention[token] == 0 ? 0 : grad_attention[token]);
      }
    }
    scratch.tile_sums[int64_t{blockIdx.x} * p.num_topics + topic] = total;
  }
}

// Adds up the tiles' sums into the expectations, and goes back through the topic gate, whose gradient is E_i p.
// There is a block for each document.
template <class T>
__global__ void __launch_bounds__(kReduceThreads)
    merge_expectations_kernel(Problem<T> p, BackwardScratch<Acc<T>> scratch) {
  const Document document(p, blockIdx.x);
  Expectations* expectations = scratch.expectations + document.id * p.num_topics;
  const auto add = [](const TileSums& x, const TileSums& y) {
    return TileSums{{x.grad_share + y.grad_share, x.mean + y.mean, x.grad_attention + y.grad_attention},
                    x.attention + y.attention};
  };
  for (int first_topic = 0; first_topic < p.num_topics; first_topic += kWarpSize) {
    const int topic = first_topic + lane_index();
    const TileSums sums = reduce_column(
        shared_memory<ReduceShared<TileSums>>(), topic < p.num_topics ? document.num_tiles() : 0, TileSums{}, add,
        [&](int64_t tile) { return scratch.tile_sums[(document.first_slot + tile) * p.num_topics + topic]; });
    if (warp_index() == 0 && topic < p.num_topics) {
      const double divisor = sums.attention == 0 ? 1 : sums.attention;  // A document may have no real token.
      expectations[topic] = {sums.grad_share / divisor, sums.mean / divisor, sums.grad_attention / divisor};
    }
  }
  if (p.feature_gate) return;
  __syncthreads();  // Warp 0 has written every topic's expectations.
  gate_backward(p, document.id, scratch,
                [&](int topic) { return static_cast<Acc<T>>(expectations[topic].grad_share); });
}

// Computes the gradients of the gate's two weights, which are sums of outer products over the documents. There is a
// block for each unit of the bottleneck and each 32 channels.
template <class T>
__global__ void __launch_bounds__(kReduceThreads)
    gate_weights_backward_kernel(Problem<T> p, BackwardScratch<Acc<T>> scratch) {
  using Float = Acc<T>;
  const int channels = count_channels(p);
  const unsigned blocks_per_unit = ceil_div(channels, kWarpSize);
  const int64_t unit = blockIdx.x / blocks_per_unit;
  const int64_t channel = blockIdx.x % blocks_per_unit * kWarpSize + lane_index();
  const auto sum_over_documents = [&](const Float* by_unit, const Float* by_channel) {
    const int64_t num_documents = channel < channels ? p.num_documents : 0;
    return sum_column(shared_memory<ReduceShared<Float>>(), num_documents, [&](int64_t document) {
      return by_unit[document * p.gate_dim + unit] * by_channel[document * channels + channel];
    });
  };
  const Float grad_down = sum_over_documents(scratch.grad_bottleneck, p.summary);
  const Float grad_up = sum_over_documents(scratch.bottleneck, scratch.grad_logits);
  if (warp_index() != 0 || channel >= channels) return;
  if (p.grad_gate_down) p.grad_gate_down[unit * channels + channel] = downcast<T>(grad_down);
  if (p.grad_gate_up) p.grad_gate_up[channel * p.gate_dim + unit] = downcast<T>(grad_up);
}

// Computes de for each token, and its sum over the topics, which is the score bias's gradient. It also stores each
// token's share, shift and document for `PoolingGradientTerm`. There is a block for each slot. Each warp takes a slice
// of tokens without waiting for the others, and each lane a topic.
template <class T, bool kWantsBiasGradient>
__global__ void __launch_bounds__(kTileThreads, min_resident_blocks<T>(kWantsBiasGradient ? 4 : 5))
    softmax_backward_kernel(Problem<T> p, BackwardScratch<Acc<T>> scratch) {
  using Float = Acc<T>;
  const Document document = block_document(p);
  const Tile slice = block_tile(p, document).warp_slice();
  // A slice of padding has nothing to write but the zeros of the bias's gradient. The whole warp returns together.
  if (!(kWantsBiasGradient ? slice.in_bounds : slice.real)) return;
  Float grad_shares[kSliceSize], means[kSliceSize];
  Float shares[kSliceSize] = {}, shifts[kSliceSize] = {}, grad_biases[kSliceSize] = {};  // sums over this lane's topics
  load_slice(grad_shares, scratch.grad_shares, slice);
  load_slice(means, scratch.means, slice);
  for (int topic = lane_index(); topic < p.num_topics; topic += kWarpSize) {
    const int64_t element = document.id * p.num_topics + topic;
    const Expectations expected = scratch.expectations[element];
    const Float gate = p.feature_gate ? 1 : scratch.gate[element];
    const Float grad_summary = p.feature_gate ? 0 : scratch.grad_summary[element];
    Float attention[kSliceSize];
    Float gradient[kSliceSize] = {};  // This holds g at first, and de in the end.
    load_column(attention, p.attention, p.num_topics, slice, topic);
    if (p.grad_attention) load_column(gradient, p.grad_attention, p.num_topics, slice, topic);
#pragma unroll
    for (int token = 0; token < kSliceSize; ++token) {
      Float centred = gate * static_cast<Float>(grad_shares[token] - expected.grad_share);
      if (!p.feature_gate) centred += grad_summary * static_cast<Float>(means[token] - expected.mean);
      if (p.grad_attention && attention[token] != 0) {
        centred += static_cast<Float>(gradient[token] - expected.grad_attention);
      }
      gradient[token] = attention[token] * centred;
      grad_biases[token] += gradient[token];
      shares[token] += gate * attention[token];
      shifts[token] += grad_summary * attention[token];
    }
    if (p.grad_scores) {
      store_column(gradient, p.index ? scratch.token_grad_scores : p.grad_scores, p.num_topics, slice, topic);
    }
  }
  if constexpr (kWantsBiasGradient) {
    const Float grad_bias = warp_sum_of_8(grad_biases);
    const int token = lane_index();
    if (slice.is_in_bounds(token)) p.grad_score_bias[slice.first + token] = slice.is_real(token) ? grad_bias : 0;
  }
  if (!p.grad_values) return;
  const Float share = warp_sum_of_8(shares);
  const Float shift = warp_sum_of_8(shifts) / p.width;
  if (const int token = lane_index(); slice.is_real(token)) {
    scratch.shares[slice.first + token] = share;
    scratch.shifts[slice.first + token] = shift;
    scratch.document_ids[slice.first + token] = static_cast<int>(document.id);
  }
}

// Copies the values, with zeros in the rows that no real token uses. A thread has four features of one row.
template <class T>
__global__ void __launch_bounds__(kTileThreads) mask_values_kernel(Problem<T> p) {
  const ThreadPosition thread(p.width);
  if (thread.row >= p.num_rows) return;
  const int64_t first = thread.row * p.width;
  Vec4<Acc<T>> values = {};
  if (is_used(p, thread.row)) values = load_vec4(p.values + first, thread.column, p.width);
  store_vec4(values, p.masked_values + first, thread.column, p.width);
}

// A token's gradient through the pooling, as a term for `sum_by_row`.
template <class T>
struct PoolingGradientTerm {
  using Result = T;
  int width;
  GradPooled<T> grad_pooled;
  const Acc<T>* shares;
  const Acc<T>* shifts;
  const int* document_ids;

  __device__ Vec4<Acc<T>> operator()(int64_t token, int feature) const {
    const Acc<T> shift = shifts[token];
    Vec4<Acc<T>> gradient = {{shift, shift, shift, shift}};
    add_scaled(gradient, shares[token], grad_pooled.load(document_ids[token], feature, width));
    return gradient;
  }
};

}  // namespace

int64_t pool_backward_scratch_bytes(const Call& call) { return scratch_bytes<BackwardScratch>(call); }

void pool_backward(const Call& call) {
  dispatch_dtype(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    using Float = Acc<T>;
    const BackwardScratch<Float> scratch(p, p.scratch);
    if (p.feature_gate) launch(call, feature_gate_backward_kernel<T>, p.num_documents, kReduceThreads, p, scratch);
    const bool through_softmax = p.grad_scores || p.grad_score_bias;
    if (!p.feature_gate || through_softmax) {  // The topic gate's weights need the expectations too.
      launch<TokenTermsShared>(call, tile_expectations_kernel<T>, count_slots(p), kTileThreads, p, scratch);
      launch<ReduceShared<TileSums>>(call, merge_expectations_kernel<T>, p.num_documents, kReduceThreads, p, scratch);
    }
    if (p.grad_gate_down || p.grad_gate_up) {
      const int64_t blocks = p.gate_dim * ceil_div(count_channels(p), kWarpSize);
      launch<ReduceShared<Float>>(call, gate_weights_backward_kernel<T>, blocks, kReduceThreads, p, scratch);
    }
    if (!through_softmax) return;
    const auto kernel = p.grad_score_bias ? softmax_backward_kernel<T, true> : softmax_backward_kernel<T, false>;
    launch(call, kernel, count_slots(p), kTileThreads, p, scratch);
    if (!p.grad_scores) return;
    if (p.index) {
      const StoredTerm<Float> term = {p.num_topics, scratch.token_grad_scores};
      sum_by_row(call, term, scratch.segment_sums, p.grad_scores, /*add=*/false);
    }
    if (p.masked_values) {
      launch(call, mask_values_kernel<T>, ThreadPosition::count_blocks(p.num_rows, p.width), kTileThreads, p);
    }
  });
}

void add_pooling_gradient(const Call& call) {
  dispatch_dtype(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    const BackwardScratch<Acc<T>> scratch(p, p.scratch);
    const PoolingGradientTerm<T> term = {p.width, {p, scratch}, scratch.shares, scratch.shifts, scratch.document_ids};
    sum_by_row(call, term, scratch.segment_sums, p.grad_values, /*add=*/true);
  });
}

}  // namespace tae
