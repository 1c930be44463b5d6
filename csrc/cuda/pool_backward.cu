// The derivative of pool.cu; docs/kernels.md derives it. With dx the output's gradient, s the gate, z the summary and
// g the gradient that comes back to the attention from outside:
//
//   topic gate    direction = dx               de_ij = alpha_ij (s_i (p_j - E_i p) + dz_i (m_j - E_i m) + g_ij - E_i g)
//   feature gate  direction = dx s + dz / N    de_ij = alpha_ij (p_j - E_i p + g_ij - E_i g)
//
// where the alignment is p_j = direction . h_j, the mean is m_j = mean(h_j), and E_i f = sum_j alpha_ij f_j is the
// expected f. E_i p is also the topic gate's ds_i. Where alpha is 0, g may be infinite or NaN, and is left out.
//
// The differences cancel where the tokens have a large component in common, and where one token has nearly all the
// attention. So they are taken in double, and each E_i is divided by the mass that the rounded attention really has.
#include <algorithm>

#include "gate.cuh"
#include "rows.cuh"
#include "scratch.cuh"

namespace tae {
namespace {

struct Expected {
  double alignment, mean, grad_attention;
};

struct TileSums : Expected {
  double mass;
};

template <class Real>
struct BackwardScratch : GateGradients<Real> {
  Real* direction;           // [B, D], for the feature gate
  Real *alignments, *means;  // [T]
  TileSums* tile_sums;       // [slots, N]
  Expected* expected;        // [B, N]
  Real* token_grad_scores;   // [T, N], with an index
  Real *shares, *shifts;     // [T]: a token's gradient through the pooling is share * direction + shift
  int* documents;            // [T]: each token's
  Real* stretches;           // of rows.cuh, for the scores and then for the values
  int64_t bytes;

  BackwardScratch(const Shape& shape, void* allocation) {
    ScratchCutter cutter(allocation);
    cutter.cut(shape.documents * shape.gate_dim, this->bottleneck, this->grad_bottleneck);
    cutter.cut(shape.documents * count_channels(shape), this->gate, this->grad_logits, this->grad_summary);
    cutter.cut(shape.feature_gate ? shape.documents * shape.width : 0, direction);
    cutter.cut(shape.tokens, alignments, means, shares, shifts, documents);
    cutter.cut(count_slots(shape) * shape.topics, tile_sums);
    cutter.cut(shape.documents * shape.topics, expected);
    cutter.cut(shape.index ? shape.tokens * shape.topics : 0, token_grad_scores);
    cutter.cut(count_stretches(shape) * std::max(shape.topics, shape.width), stretches);
    bytes = cutter.bytes();
  }
};

// Each document's, [B, D]: the output's gradient, unless the feature gate has made another.
template <class T>
struct Directions {
  const T* grad_output;
  const Wide<T>* gated;

  __host__ __device__ Directions(const Problem<T>& p, const BackwardScratch<Wide<T>>& scratch)
      : grad_output(p.grad_output), gated(p.feature_gate ? scratch.direction : nullptr) {}

  __device__ Quad<Wide<T>> load(int64_t document, int column, int width) const {
    return gated ? load_quad(gated + document * width, column, width)
                 : load_quad(grad_output + document * width, column, width);
  }
};

// A block for each document.
template <class T>
__global__ void __launch_bounds__(kColumnThreads)
    feature_gate_backward_kernel(Problem<T> p, BackwardScratch<Wide<T>> scratch) {
  const int64_t document = blockIdx.x, first = document * p.width;
  excite_backward(p, document, scratch, [&](int column) {
    return widen(p.grad_output[first + column]) * (p.summary[first + column] * p.topics);
  });
  for (int64_t at = first + threadIdx.x; at < first + p.width; at += kColumnThreads) {  // this thread's own writes
    scratch.direction[at] = widen(p.grad_output[at]) * scratch.gate[at] + scratch.grad_summary[at] / p.topics;
  }
}

struct AlignShared {
  TokenValues<double> alignments, means;
};

// A block for each slot: p, m and the tile's part of each E_i.
template <class T>
__global__ void __launch_bounds__(kTileThreads, resident_blocks<T>(5))
    tile_align_kernel(Problem<T> p, BackwardScratch<Wide<T>> scratch) {
  using Real = Wide<T>;
  auto& shared = shared_memory<AlignShared>();
  const Document document = block_document(p);
  const Tile tile = block_tile(p, document), own = tile.warp_part();
  if (!tile.present) return;  // the whole block
  const TokenRows rows(p, own);
  Real alignments[kWarpTokens] = {}, sums[kWarpTokens] = {};
#pragma unroll 1
  for (int column = lane_index() * kQuad; column < p.width; column += kLanes * kQuad) {
    Real values[kWarpTokens][kQuad];
    load_quads(values, p.values, p.width, rows, own.real, column, p.width);
    const Quad<Real> direction = Directions<T>(p, scratch).load(document.number, column, p.width);
#pragma unroll
    for (int token = 0; token < kWarpTokens; ++token) {
#pragma unroll
      for (int c = 0; c < kQuad; ++c) alignments[token] += direction.at[c] * values[token][c];
      sums[token] += (values[token][0] + values[token][1]) + (values[token][2] + values[token][3]);
    }
  }
  const Real alignment = warp_sums(alignments), mean = warp_sums(sums) / p.width;
  if (const int token = lane_index(); token < kWarpTokens) {
    shared.alignments.at[warp_index() * kWarpTokens + token] = own.is_real(token) ? alignment : 0;
    shared.means.at[warp_index() * kWarpTokens + token] = mean;
    if (own.is_real(token)) {
      scratch.alignments[own.first + token] = alignment;
      scratch.means[own.first + token] = mean;
    }
  }
  __syncthreads();  // all 32 alignments and means are there

  for (int topic = threadIdx.x; topic < p.topics; topic += kTileThreads) {
    TileSums total = {};
#pragma unroll 1
    for (int offset = 0; offset < kTile; offset += kWarpTokens) {
      Real attention[kWarpTokens], grad_attention[kWarpTokens] = {};
      load_topic(attention, p.attention, p.topics, tile.part(offset), topic);
      if (p.grad_attention) load_topic(grad_attention, p.grad_attention, p.topics, tile.part(offset), topic);
#pragma unroll
      for (int token = 0; token < kWarpTokens; ++token) {
        const double alpha = attention[token];
        total.mass += alpha;
        total.alignment += alpha * shared.alignments.at[offset + token];
        total.mean += alpha * shared.means.at[offset + token];
        if (p.grad_attention) total.grad_attention += alpha * (attention[token] == 0 ? 0 : grad_attention[token]);
      }
    }
    scratch.tile_sums[int64_t{blockIdx.x} * p.topics + topic] = total;
  }
}

// A block for each document: each E_i, and from E_i p the topic gate's derivative.
template <class T>
__global__ void __launch_bounds__(kColumnThreads)
    merge_expected_kernel(Problem<T> p, BackwardScratch<Wide<T>> scratch) {
  const Document document(p, blockIdx.x);
  Expected* expected = scratch.expected + document.number * p.topics;
  const auto add = [](const TileSums& x, const TileSums& y) {
    return TileSums{{x.alignment + y.alignment, x.mean + y.mean, x.grad_attention + y.grad_attention}, x.mass + y.mass};
  };
  for (int first_topic = 0; first_topic < p.topics; first_topic += kLanes) {
    const int topic = first_topic + lane_index();
    const TileSums sums = reduce_column(
        shared_memory<ColumnExchange<TileSums>>(), topic < p.topics ? document.tiles() : 0, TileSums{}, add,
        [&](int64_t tile) { return scratch.tile_sums[(document.first_slot + tile) * p.topics + topic]; });
    if (warp_index() == 0 && topic < p.topics) {
      const double mass = sums.mass == 0 ? 1 : sums.mass;  // no real token
      expected[topic] = {sums.alignment / mass, sums.mean / mass, sums.grad_attention / mass};
    }
  }
  if (p.feature_gate) return;
  __syncthreads();  // warp 0 has written every topic's `expected`
  excite_backward(p, document.number, scratch,
                  [&](int topic) { return static_cast<Wide<T>>(expected[topic].alignment); });
}

// A block for each 32 pairs of a bottleneck unit and a channel: both gate matrices' gradients, summed over the batch.
template <class T>
__global__ void __launch_bounds__(kColumnThreads)
    gate_weights_backward_kernel(Problem<T> p, BackwardScratch<Wide<T>> scratch) {
  using Real = Wide<T>;
  const int channels = count_channels(p);
  const unsigned groups = ceil_div(channels, kLanes);
  const int64_t unit = blockIdx.x / groups, channel = blockIdx.x % groups * kLanes + lane_index();
  const auto outer_product = [&](const Real* by_unit, const Real* by_channel) {
    const int64_t documents = channel < channels ? p.documents : 0;
    return sum_column(shared_memory<ColumnExchange<Real>>(), documents, [&](int64_t document) {
      return by_unit[document * p.gate_dim + unit] * by_channel[document * channels + channel];
    });
  };
  const Real down = outer_product(scratch.grad_bottleneck, p.summary);
  const Real up = outer_product(scratch.bottleneck, scratch.grad_logits);
  if (warp_index() != 0 || channel >= channels) return;
  if (p.grad_gate_down) p.grad_gate_down[unit * channels + channel] = narrow<T>(down);
  if (p.grad_gate_up) p.grad_gate_up[channel * p.gate_dim + unit] = narrow<T>(up);
}

// A block for each slot: de by token, its sum over the topics, which is the score bias's gradient, and what
// `ThroughPooling` needs of each token. Its warps never meet.
template <class T, bool kBiased>
__global__ void __launch_bounds__(kTileThreads, resident_blocks<T>(kBiased ? 4 : 5))
    softmax_backward_kernel(Problem<T> p, BackwardScratch<Wide<T>> scratch) {
  using Real = Wide<T>;
  const Document document = block_document(p);
  const Tile own = block_tile(p, document).warp_part();
  if (!(kBiased ? own.present : own.real)) return;  // the whole warp
  Real alignments[kWarpTokens], means[kWarpTokens], shares[kWarpTokens] = {}, shifts[kWarpTokens] = {};
  Real grad_biases[kWarpTokens] = {};
  load_topic(alignments, scratch.alignments, 1, own, 0);
  load_topic(means, scratch.means, 1, own, 0);
  for (int topic = lane_index(); topic < p.topics; topic += kLanes) {
    const int64_t at = document.number * p.topics + topic;
    const Expected expected = scratch.expected[at];
    const Real gate = p.feature_gate ? 1 : scratch.gate[at];
    const Real grad_summary = p.feature_gate ? 0 : scratch.grad_summary[at];
    Real attention[kWarpTokens], gradient[kWarpTokens] = {};
    load_topic(attention, p.attention, p.topics, own, topic);
    if (p.grad_attention) load_topic(gradient, p.grad_attention, p.topics, own, topic);
#pragma unroll
    for (int token = 0; token < kWarpTokens; ++token) {
      Real centred = gate * static_cast<Real>(alignments[token] - expected.alignment);
      if (!p.feature_gate) centred += grad_summary * static_cast<Real>(means[token] - expected.mean);
      if (p.grad_attention && attention[token] != 0) {
        centred += static_cast<Real>(gradient[token] - expected.grad_attention);
      }
      gradient[token] = attention[token] * centred;
      grad_biases[token] += gradient[token];
      shares[token] += gate * attention[token];
      shifts[token] += grad_summary * attention[token];
    }
    if (p.grad_scores) store_topic(gradient, p.index ? scratch.token_grad_scores : p.grad_scores, p.topics, own, topic);
  }
  if constexpr (kBiased) {
    const Real sum = warp_sums(grad_biases);
    const int token = lane_index();
    if (own.is_present(token)) p.grad_score_bias[own.first + token] = own.is_real(token) ? sum : 0;
  }
  if (!p.grad_values) return;
  const Real share = warp_sums(shares), shift = warp_sums(shifts) / p.width;
  if (const int token = lane_index(); own.is_real(token)) {
    scratch.shares[own.first + token] = share;
    scratch.shifts[own.first + token] = shift;
    scratch.documents[own.first + token] = static_cast<int>(document.number);
  }
}

// A thread for each quad.
template <class T>
__global__ void __launch_bounds__(kTileThreads) clean_rows_kernel(Problem<T> p) {
  const Place place(p.width);
  if (place.row >= p.rows) return;
  const int64_t first = place.row * p.width;
  Quad<Wide<T>> values = {};
  if (is_used(p, place.row)) values = load_quad(p.values + first, place.column, p.width);
  store_quad(values, p.clean_values + first, place.column, p.width);
}

template <class T>
struct ThroughPooling {
  using Result = T;
  int width;
  Directions<T> directions;
  const Wide<T>*shares, *shifts;
  const int* documents;

  __device__ Quad<Wide<T>> operator()(int64_t token, int column) const {
    const Wide<T> shift = shifts[token];
    Quad<Wide<T>> gradient = {{shift, shift, shift, shift}};
    add_quad(gradient, shares[token], directions.load(documents[token], column, width));
    return gradient;
  }
};

}  // namespace

int64_t pool_backward_scratch_bytes(const Call& call) { return scratch_bytes<BackwardScratch>(call); }

void pool_backward(const Call& call) {
  with_problem(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    using Real = Wide<T>;
    const BackwardScratch<Real> scratch(p, p.scratch);
    if (p.feature_gate) launch(call, feature_gate_backward_kernel<T>, p.documents, kColumnThreads, p, scratch);
    const bool through_softmax = p.grad_scores || p.grad_score_bias;
    if (!p.feature_gate || through_softmax) {
      launch<AlignShared>(call, tile_align_kernel<T>, count_slots(p), kTileThreads, p, scratch);
      launch<ColumnExchange<TileSums>>(call, merge_expected_kernel<T>, p.documents, kColumnThreads, p, scratch);
    }
    if (p.grad_gate_down || p.grad_gate_up) {
      launch<ColumnExchange<Real>>(call, gate_weights_backward_kernel<T>,
                                   p.gate_dim * ceil_div(count_channels(p), kLanes), kColumnThreads, p, scratch);
    }
    if (!through_softmax) return;
    const auto kernel = p.grad_score_bias ? softmax_backward_kernel<T, true> : softmax_backward_kernel<T, false>;
    launch(call, kernel, count_slots(p), kTileThreads, p, scratch);
    if (!p.grad_scores) return;
    if (p.index) {
      const ByToken<Real> term = {p.topics, scratch.token_grad_scores};
      sum_by_row(call, term, scratch.stretches, p.grad_scores, /* add */ false);
    }
    if (p.clean_values) launch(call, clean_rows_kernel<T>, Place::blocks(p.rows, p.width), kTileThreads, p);
  });
}

void add_pooling_gradient(const Call& call) {
  with_problem(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    const BackwardScratch<Wide<T>> scratch(p, p.scratch);
    const ThroughPooling<T> term = {p.width, {p, scratch}, scratch.shares, scratch.shifts, scratch.documents};
    sum_by_row(call, term, scratch.stretches, p.grad_values, /* add */ true);
  });
}

}  // namespace tae
