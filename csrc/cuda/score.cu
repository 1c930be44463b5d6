// Equation (2), from the keys on, for rows: however many tokens use a row, it is scored once.
//
// With shared weights the factored route sums w (tanh(q + k) - tanh(q)), since tanh(q) drops out of the softmax:
//
//   tanh(q + k) - tanh(q) = (exp(2k) - 1) / (falling + rising exp(2k))
//
// where falling = (1 + exp(-2q)) / 2 and rising = (1 + exp(2q)) / 2. Nothing cancels in it, so its error shrinks with
// the key. The route depends on the queries alone, so every row of a topic loses the same constant.
#include "launch.cuh"
#include "layout.cuh"
#include "problem.cuh"
#include "tanh.cuh"

namespace tae {
namespace {

// With shared weights a block scores 32 rows for 32 topics. Its warps share out the A columns in slabs of 16, and
// each stages its own slabs, so they meet only to add up. A lane keeps 4 rows x 8 topics of sums in registers.
constexpr int kTopics = 32;
constexpr int kSlab = 16;
constexpr int kLaneTopics = 2 * kQuad;
constexpr int kRowQuads = kTile / kQuad;
static_assert(kTopics == kTile && kRowQuads * (kSlab / kQuad) == kLanes, "a lane stages 4 x 4 keys and 4 x 4 queries");

// From this key on, tanh(q + k) is 1 to the last bit for every query that is factored.
template <class Real>
constexpr int kLargestKey = kLargestQuery + (sizeof(Real) == 4 ? 9 : 19);

// In float a denominator lies within [2^-1, 2^118]. Scaled by this, the product of two is a normal float.
constexpr float kScale = 0x1p-58f;

// Each array is [column][topic or row]. Eight neighbouring lanes touch one whole line, which has no bank conflict.
template <class Real>
struct Slab {
  Quad<Real> falling[kSlab][kRowQuads];     // scaled; unused on the direct route
  Quad<Real> rising[kSlab][kRowQuads];      // scaled; on the direct route q
  Quad<Real> powers[kSlab][kRowQuads];      // exp(2k); on the direct route k
  Quad<Real> numerators[kSlab][kRowQuads];  // w (exp(2k) - 1), scaled; on the direct route w
};

template <class Real>
struct ScoreShared {
  static constexpr int kWarps = sizeof(Real) == 4 ? 4 : 2;  // 32 KB either way
  union {
    Slab<Real> slab;
    Real sums[kTile][kTopics + 1];
  } warps[kWarps];
};

template <class T, bool Direct, class Real>
__device__ __forceinline__ void stage(Slab<Real>& slab, const Real (&keys)[kQuad][kQuad],
                                      const Real (&queries)[kQuad][kQuad], Quad<Real> score_weight) {
  const int rows = lane_index() % kRowQuads, first_column = lane_index() / kRowQuads * kQuad;
#pragma unroll
  for (int c = 0; c < kQuad; ++c) {
    Quad<Real> falling = {}, rising, powers, numerators;
#pragma unroll
    for (int r = 0; r < kQuad; ++r) {
      if constexpr (Direct) {
        rising.at[r] = queries[r][c];
        powers.at[r] = keys[r][c];
        numerators.at[r] = score_weight.at[c];
      } else {
        const Real key = keys[r][c] > kLargestKey<Real> ? kLargestKey<Real> : keys[r][c];  // keeps a NaN
        falling.at[r] = kScale / 2 + kScale / 2 * exp_twice(-queries[r][c]);
        rising.at[r] = kScale / 2 + kScale / 2 * exp_twice(queries[r][c]);
        powers.at[r] = exp_twice(key);
        numerators.at[r] = kScale * score_weight.at[c] * excess<T>(key, powers.at[r]);
      }
    }
    slab.falling[first_column + c][rows] = falling;
    slab.rising[first_column + c][rows] = rising;
    slab.powers[first_column + c][rows] = powers;
    slab.numerators[first_column + c][rows] = numerators;
  }
}

// What a lane needs of one column.
template <class Real>
struct Operands {
  Quad<Real> falling[kLaneTopics / kQuad], rising[kLaneTopics / kQuad], powers, numerators;

  __device__ Operands(const Slab<Real>& slab, int column) {
    const int rows = lane_index() % kRowQuads, topics = lane_index() / kRowQuads * 2;
#pragma unroll
    for (int quad = 0; quad < kLaneTopics / kQuad; ++quad) {
      falling[quad] = slab.falling[column][topics + quad];
      rising[quad] = slab.rising[column][topics + quad];
    }
    powers = slab.powers[column][rows];
    numerators = slab.numerators[column][rows];
  }

  __device__ Real sum(int row, int topic) const { return rising[topic / kQuad].at[topic % kQuad] + powers.at[row]; }

  __device__ Real denominator(int row, int topic) const {
    return falling[topic / kQuad].at[topic % kQuad] + rising[topic / kQuad].at[topic % kQuad] * powers.at[row];
  }
};

// Two columns share a division: n1 / d1 + n2 / d2 = (n1 d2 + n2 d1) / (d1 d2).
template <class Real>
__device__ __forceinline__ void add_factored(Real (&sums)[kQuad][kLaneTopics], const Slab<Real>& slab) {
#pragma unroll 1
  for (int column = 0; column < kSlab; column += 2) {
    const Operands<Real> left(slab, column), right(slab, column + 1);
#pragma unroll
    for (int row = 0; row < kQuad; ++row) {
#pragma unroll
      for (int topic = 0; topic < kLaneTopics; ++topic) {
        const Real d1 = left.denominator(row, topic), d2 = right.denominator(row, topic);
        sums[row][topic] += (left.numerators.at[row] * d2 + right.numerators.at[row] * d1) * reciprocal(d1 * d2);
      }
    }
  }
}

template <class T, class Real>
__device__ __forceinline__ void add_direct(Real (&sums)[kQuad][kLaneTopics], const Slab<Real>& slab) {
#pragma unroll 1
  for (int column = 0; column < kSlab; ++column) {
    const Operands<Real> operands(slab, column);
#pragma unroll
    for (int row = 0; row < kQuad; ++row) {
#pragma unroll
      for (int topic = 0; topic < kLaneTopics; ++topic) {
        sums[row][topic] += operands.numerators.at[row] * Tanh<T>(operands.sum(row, topic)).value;
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(ScoreShared<Wide<T>>::kWarps* kLanes) score_shared_kernel(Problem<T> p) {
  using Real = Wide<T>;
  constexpr int kWarps = ScoreShared<Real>::kWarps;
  auto& shared = shared_memory<ScoreShared<Real>>();
  auto& own = shared.warps[warp_index()];
  const unsigned topic_groups = ceil_div(p.topics, kTopics);
  const int first_topic = blockIdx.x % topic_groups * kTopics;
  const Tile tile = row_tile(p, int64_t{blockIdx.x / topic_groups} * kTile);
  if (!tile.real) return;  // the whole block
  const unsigned topics = full_tile(first_topic, p.topics).present;

  const int first = lane_index() % kRowQuads * kQuad, width = p.attention_dim;  // of this lane's rows and topics
  const T* keys = p.keys + (tile.first - p.first_row + first) * width;
  Real sums[kQuad][kLaneTopics] = {};
  for (int start = warp_index() * kSlab; start < width; start += kWarps * kSlab) {
    const int column = start + lane_index() / kRowQuads * kQuad;
    Real own_keys[kQuad][kQuad], own_queries[kQuad][kQuad];
    load_quads(own_keys, keys, width, tile.real >> first, column, width);
    load_quads(own_queries, p.queries + int64_t{first_topic + first} * width, width, topics >> first, column, width);
    const Quad<Real> score_weight = load_quad(p.score_weight, column, width);  // 0 past the last column
    bool too_large = false;
#pragma unroll
    for (int at = 0; at < kQuad * kQuad; ++at) {
      too_large |= too_large_to_factor(own_queries[at / kQuad][at % kQuad]);
    }
    if (__ballot_sync(kAllLanes, too_large)) {
      stage<T, true>(own.slab, own_keys, own_queries, score_weight);
      __syncwarp();  // every lane has staged its part of the slab
      add_direct<T>(sums, own.slab);
    } else {
      stage<T, false>(own.slab, own_keys, own_queries, score_weight);
      __syncwarp();  // every lane has staged its part of the slab
      add_factored(sums, own.slab);
    }
    __syncwarp();  // every lane has read it, so the next slab or the sums may take its place
  }

#pragma unroll
  for (int row = 0; row < kQuad; ++row) {
#pragma unroll
    for (int topic = 0; topic < kLaneTopics; ++topic) {
      own.sums[first + row][lane_index() / kRowQuads * kLaneTopics + topic] = sums[row][topic];
    }
  }
  __syncthreads();  // every warp has left its sums
  for (int row = warp_index(); row < kTile; row += kWarps) {
    if (!tile.is_real(row) || !(topics >> lane_index() & 1)) continue;
    Real sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += shared.warps[warp].sums[row][lane_index()];
    p.scores[(tile.first + row) * p.topics + first_topic + lane_index()] = sum;
  }
}

// With per-topic weights each key is used once, so memory is the limit. A block scores one tile for one topic.
template <class T>
__global__ void __launch_bounds__(kTileThreads) score_per_topic_kernel(Problem<T> p) {
  using Real = Wide<T>;
  const int topic = blockIdx.x % p.topics, width = p.attention_dim;
  const Tile own = row_tile(p, int64_t{blockIdx.x / p.topics} * kTile).warp_part();
  if (!own.real) return;  // the whole warp
  const int64_t stride = int64_t{p.topics} * width, offset = int64_t{topic} * width;
  Real sums[kWarpTokens] = {};
  for (int column = lane_index() * kQuad; column < width; column += kLanes * kQuad) {
    Real keys[kWarpTokens][kQuad];
    load_quads(keys, p.keys + (own.first - p.first_row) * stride + offset, stride, own.real, column, width);
    const Quad<Real> query = load_quad(p.queries + offset, column, width);
    const Quad<Real> score_weight = load_quad(p.score_weight + offset, column, width);
#pragma unroll
    for (int row = 0; row < kWarpTokens; ++row) {
#pragma unroll
      for (int c = 0; c < kQuad; ++c) sums[row] += score_weight.at[c] * Tanh<T>(query.at[c] + keys[row][c]).value;
    }
  }
  const Real sum = warp_sums(sums);
  if (own.is_real(lane_index())) p.scores[(own.first + lane_index()) * p.topics + topic] = sum;
}

}  // namespace

void score(const Call& call) {
  with_problem(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    using Shared = ScoreShared<Wide<T>>;
    const int64_t tiles = ceil_div(p.chunk_rows, kTile);
    if (p.per_topic) {
      launch(call, score_per_topic_kernel<T>, tiles * p.topics, kTileThreads, p);
    } else {
      launch<Shared>(call, score_shared_kernel<T>, tiles * ceil_div(p.topics, kTopics), Shared::kWarps * kLanes, p);
    }
  });
}

}  // namespace tae
