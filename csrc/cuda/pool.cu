// Equations (1) and (3) to (7), from the scores on. Both gates are linear in the topic vectors, so the output needs one
// number for each token, its share, and no N x L x D product.
//
// Kernels over tiles alternate with kernels that merge a document's tiles. Blocks meet only where a kernel ends.
#include "gate.cuh"
#include "launch.cuh"
#include "layout.cuh"
#include "scratch.cuh"

namespace tae {
namespace {

template <class Real>
struct PoolScratch {
  // [slots, N]: the largest score; and the sums of exp(score - that), and of that times the token's mean
  Real *tile_peak, *tile_mass, *tile_moment;
  Real *peak, *inverse_mass, *gate;  // [B, N]
  Real* bottleneck;                  // [B, G]
  Real* tile_pooled;                 // [slots, D]
  int64_t bytes;

  PoolScratch(const Shape& shape, void* allocation) {
    ScratchCutter cutter(allocation);
    cutter.cut(count_slots(shape) * shape.topics, tile_peak, tile_mass, tile_moment);
    cutter.cut(shape.documents * shape.topics, peak, inverse_mass, gate);
    cutter.cut(shape.documents * shape.gate_dim, bottleneck);
    cutter.cut(count_slots(shape) * shape.width, tile_pooled);
    bytes = cutter.bytes();
  }
};

// One topic's scores of eight tokens, with their biases.
template <class T>
__device__ __forceinline__ void load_scores(Wide<T> (&scores)[kWarpTokens], const Problem<T>& p, const Tile& part,
                                            int topic) {
  load_topic(scores, p.scores, p.topics, TokenRows(p, part), part.real, topic);
  if (!p.score_bias) return;
  Wide<T> biases[kWarpTokens];
  load_topic(biases, p.score_bias, 1, part, 0);
#pragma unroll
  for (int token = 0; token < kWarpTokens; ++token) scores[token] += biases[token];
}

// A block for each slot.
template <class T>
__global__ void __launch_bounds__(kTileThreads) tile_softmax_kernel(Problem<T> p, PoolScratch<Wide<T>> scratch) {
  using Real = Wide<T>;
  auto& means = shared_memory<TokenValues<Real>>();
  const Tile tile = block_tile(p, block_document(p)), own = tile.warp_part();
  if (!tile.present) return;  // the whole block

  if (!p.feature_gate) {
    const TokenRows rows(p, own);
    Real sums[kWarpTokens] = {};
    for (int column = lane_index() * kQuad; column < p.width; column += kLanes * kQuad) {
      Real values[kWarpTokens][kQuad];
      load_quads(values, p.values, p.width, rows, own.real, column, p.width);
#pragma unroll
      for (int token = 0; token < kWarpTokens; ++token) {
        sums[token] += (values[token][0] + values[token][1]) + (values[token][2] + values[token][3]);
      }
    }
    const Real sum = warp_sums(sums);
    if (lane_index() < kWarpTokens) means.at[warp_index() * kWarpTokens + lane_index()] = sum / p.width;
    __syncthreads();  // all 32 means are there
  }

  for (int topic = threadIdx.x; topic < p.topics; topic += kTileThreads) {
    Real peak = lowest<Real>(), mass = 0, moment = 0;
#pragma unroll 1
    for (int offset = 0; offset < kTile; offset += kWarpTokens) {  // an online softmax, eight tokens at a time
      const Tile part = tile.part(offset);
      Real scores[kWarpTokens];
      load_scores(scores, p, part, topic);
      const Real old_peak = peak;
#pragma unroll
      for (int token = 0; token < kWarpTokens; ++token) {
        if (part.is_real(token) && scores[token] > peak) peak = scores[token];
      }
      const Real rescale = exponential(old_peak - peak);
      mass *= rescale;
      moment *= rescale;
#pragma unroll
      for (int token = 0; token < kWarpTokens; ++token) {
        const Real term = part.is_real(token) ? exponential(scores[token] - peak) : 0;  // a NaN score shows here
        mass += term;
        if (!p.feature_gate) moment += term * means.at[offset + token];
      }
    }
    const int64_t at = int64_t{blockIdx.x} * p.topics + topic;
    scratch.tile_peak[at] = peak;
    scratch.tile_mass[at] = mass;
    scratch.tile_moment[at] = moment;
  }
}

// A block for each document: the softmax's constants, and the topic gate.
template <class T>
__global__ void __launch_bounds__(kColumnThreads) merge_softmax_kernel(Problem<T> p, PoolScratch<Wide<T>> scratch) {
  using Real = Wide<T>;
  auto& exchange = shared_memory<ColumnExchange<Real>>();
  const Document document(p, blockIdx.x);
  for (int first_topic = 0; first_topic < p.topics; first_topic += kLanes) {
    const int topic = first_topic + lane_index();
    const int64_t rows = topic < p.topics ? document.tiles() : 0;
    const auto of = [&](int64_t tile) { return (document.first_slot + tile) * p.topics + topic; };
    const Real peak = reduce_column(
        exchange, rows, lowest<Real>(), [](Real left, Real right) { return left > right ? left : right; },
        [&](int64_t tile) { return scratch.tile_peak[of(tile)]; });
    const auto rescaled_sum = [&](const Real* array) {
      return sum_column(exchange, rows, [&](int64_t tile) {
        return array[of(tile)] * exponential(scratch.tile_peak[of(tile)] - peak);
      });
    };
    const Real mass = rescaled_sum(scratch.tile_mass);
    const Real moment = p.feature_gate ? 0 : rescaled_sum(scratch.tile_moment);
    if (warp_index() == 0 && topic < p.topics) {
      const int64_t at = document.number * p.topics + topic;
      const Real inverse_mass = mass == 0 ? 0 : 1 / mass;  // no token that may have attention
      scratch.peak[at] = peak;
      scratch.inverse_mass[at] = inverse_mass;
      if (!p.feature_gate) p.summary[at] = moment * inverse_mass;
    }
  }
  if (p.feature_gate) return;
  __syncthreads();  // warp 0 has written the whole summary
  excite(p, document.number, scratch.bottleneck + document.number * p.gate_dim,
         [&](int topic, Real logit) { scratch.gate[document.number * p.topics + topic] = sigmoid(logit); });
}

// A block for each slot: turns its scores into attention, and sums its tokens by their shares. Where the scores and the
// attention are one array, each element is read and then written by one thread.
template <class T>
__global__ void __launch_bounds__(kTileThreads, resident_blocks<T>(6))
    tile_pool_kernel(Problem<T> p, PoolScratch<Wide<T>> scratch) {
  using Real = Wide<T>;
  auto& shares = shared_memory<TokenValues<Real>>();
  const Document document = block_document(p);
  const Tile tile = block_tile(p, document), own = tile.warp_part();
  if (!tile.present) return;  // the whole block
  Real sums[kWarpTokens] = {};
  for (int topic = lane_index(); topic < p.topics; topic += kLanes) {
    const int64_t at = document.number * p.topics + topic;
    const Real peak = scratch.peak[at], inverse_mass = scratch.inverse_mass[at];
    const Real gate = p.feature_gate ? 1 : scratch.gate[at];
    Real scores[kWarpTokens], attention[kWarpTokens];
    load_scores(scores, p, own, topic);
#pragma unroll
    for (int token = 0; token < kWarpTokens; ++token) {
      attention[token] = own.is_real(token) ? exponential(scores[token] - peak) * inverse_mass : 0;
      sums[token] += gate * attention[token];
    }
    store_topic(attention, p.attention, p.topics, own, topic);
  }
  const Real share = warp_sums(sums);
  if (lane_index() < kWarpTokens) shares.at[warp_index() * kWarpTokens + lane_index()] = share;
  __syncthreads();  // all 32 shares are there

  for (int column = threadIdx.x * kQuad; column < p.width; column += kTileThreads * kQuad) {
    Quad<Real> pooled = {};
#pragma unroll 1
    for (int offset = 0; offset < kTile; offset += kWarpTokens) {
      const Tile part = tile.part(offset);
      Real values[kWarpTokens][kQuad];
      load_quads(values, p.values, p.width, TokenRows(p, part), part.real, column, p.width);
#pragma unroll
      for (int token = 0; token < kWarpTokens; ++token) {
#pragma unroll
        for (int c = 0; c < kQuad; ++c) pooled.at[c] += shares.at[offset + token] * values[token][c];
      }
    }
    store_quad(pooled, scratch.tile_pooled + int64_t{blockIdx.x} * p.width, column, p.width);
  }
}

// A block for each 32 features of a document: the topic gate's output, or the feature gate's summary.
template <class T>
__global__ void __launch_bounds__(kColumnThreads) merge_pooled_kernel(Problem<T> p, PoolScratch<Wide<T>> scratch) {
  const unsigned groups = ceil_div(p.width, kLanes);
  const Document document(p, blockIdx.x / groups);
  const int column = blockIdx.x % groups * kLanes + lane_index();
  const Wide<T> pooled =
      sum_column(shared_memory<ColumnExchange<Wide<T>>>(), column < p.width ? document.tiles() : 0,
                 [&](int64_t tile) { return scratch.tile_pooled[(document.first_slot + tile) * p.width + column]; });
  if (warp_index() != 0 || column >= p.width) return;
  if (p.feature_gate) {
    p.summary[document.number * p.width + column] = pooled / p.topics;
  } else {
    p.output[document.number * p.width + column] = narrow<T>(pooled);
  }
}

// A block for each document.
template <class T>
__global__ void __launch_bounds__(kColumnThreads) feature_gate_kernel(Problem<T> p, PoolScratch<Wide<T>> scratch) {
  const int64_t document = blockIdx.x;
  excite(p, document, scratch.bottleneck + document * p.gate_dim, [&](int column, Wide<T> logit) {
    const int64_t at = document * p.width + column;
    p.output[at] = narrow<T>(p.summary[at] * p.topics * sigmoid(logit));
  });
}

}  // namespace

int64_t pool_scratch_bytes(const Call& call) { return scratch_bytes<PoolScratch>(call); }

void pool(const Call& call) {
  with_problem(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    using Real = Wide<T>;
    const PoolScratch<Real> scratch(p, p.scratch);
    launch<TokenValues<Real>>(call, tile_softmax_kernel<T>, count_slots(p), kTileThreads, p, scratch);
    launch<ColumnExchange<Real>>(call, merge_softmax_kernel<T>, p.documents, kColumnThreads, p, scratch);
    launch<TokenValues<Real>>(call, tile_pool_kernel<T>, count_slots(p), kTileThreads, p, scratch);
    launch<ColumnExchange<Real>>(call, merge_pooled_kernel<T>, p.documents * ceil_div(p.width, kLanes), kColumnThreads,
                                 p, scratch);
    if (p.feature_gate) launch(call, feature_gate_kernel<T>, p.documents, kColumnThreads, p, scratch);
  });
}

}  // namespace tae
