// The scores e_ij = w1 . tanh(q_i + k_j), the paper's equation (2), from the keys. Each row is scored once, however
// many tokens use it.
//
// With shared weights every key meets every query, so it pays to *factor* tanh into a part for each. Subtracting
// tanh(q) changes all scores of a topic by one constant, which the softmax removes, and leaves
//
//   tanh(q + k) - tanh(q) = (exp(2k) - 1) / (q_offset + q_scale * exp(2k))
//
// where q_offset = (1 + exp(-2q)) / 2 and q_scale = (1 + exp(2q)) / 2. Nothing cancels in it, so its error shrinks
// with the key. Columns with too large a query take the *plain* tanh of tanh.cuh instead. That choice depends on the
// queries alone, so every row of a topic loses the same constant.
#include "launch.cuh"
#include "layout.cuh"
#include "problem.cuh"
#include "tanh.cuh"

namespace tae {
namespace {

// With shared weights a block scores 32 rows for 32 topics. Its warps take the A columns in turn, 16 at a time, and
// stage them in shared memory of their own. So they wait for each other only at the end, to add up their sums.
constexpr int kBlockTopics = 32;
constexpr int kStagedColumns = 16;
constexpr int kLaneTopics = 2 * kVecSize;             // A lane keeps the sums of 4 rows for this many topics.
constexpr int kVecsPerColumn = kTileSize / kVecSize;  // A staged column of 32 rows or topics is this many Vec4.
static_assert(kBlockTopics == kTileSize && kVecsPerColumn * (kStagedColumns / kVecSize) == kWarpSize,
              "Each lane stages 4 x 4 keys and 4 x 4 queries.");

// Keys are clamped to this. From here on, tanh(q + k) is 1 to the last bit for every query that is factored.
template <class Float>
constexpr int kMaxKey = kMaxFactoredQuery + (sizeof(Float) == 4 ? 9 : 19);

// Numerators and denominators are multiplied by this. In float a denominator lies within [2^-1, 2^118], so the product
// of two scaled ones is a normal float.
constexpr float kScale = 0x1p-58f;

// What a warp has precomputed for its 16 columns. Each array is [column][topic] or [column][row], so eight neighbouring
// lanes touch one whole line of shared memory, without a bank conflict. The plain form reuses three of the arrays.
template <class Float>
struct StagedColumns {
  Vec4<Float> q_offsets[kStagedColumns][kVecsPerColumn];   // by topic, scaled
  Vec4<Float> q_scales[kStagedColumns][kVecsPerColumn];    // by topic, scaled; in the plain form q
  Vec4<Float> exp_2k[kStagedColumns][kVecsPerColumn];      // by row; in the plain form k
  Vec4<Float> numerators[kStagedColumns][kVecsPerColumn];  // by row: w (exp(2k) - 1), scaled; in the plain form w
};

template <class Float>
struct ScoreShared {
  static constexpr int kWarps = sizeof(Float) == 4 ? 4 : 2;  // Either way this struct has 32 KB.
  union {
    StagedColumns<Float> staged;
    Float sums[kTileSize][kBlockTopics + 1];  // The extra column avoids bank conflicts.
  } warps[kWarps];
};

// Stages this lane's four columns of four keys, of four queries and of w1.
template <class T, bool kPlain, class Float>
__device__ __forceinline__ void stage(StagedColumns<Float>& staged, const Float (&keys)[kVecSize][kVecSize],
                                      const Float (&queries)[kVecSize][kVecSize], Vec4<Float> score_weight) {
  const int vec = lane_index() % kVecsPerColumn;
  const int first_column = lane_index() / kVecsPerColumn * kVecSize;
#pragma unroll
  for (int c = 0; c < kVecSize; ++c) {
    Vec4<Float> q_offsets = {}, q_scales, exp_2k, numerators;
#pragma unroll
    for (int r = 0; r < kVecSize; ++r) {
      if constexpr (kPlain) {
        q_scales.at[r] = queries[r][c];
        exp_2k.at[r] = keys[r][c];
        numerators.at[r] = score_weight.at[c];
      } else {
        const Float key = keys[r][c] > kMaxKey<Float> ? kMaxKey<Float> : keys[r][c];  // `fmin` would lose a NaN.
        q_offsets.at[r] = kScale / 2 + kScale / 2 * exp_2x(-queries[r][c]);
        q_scales.at[r] = kScale / 2 + kScale / 2 * exp_2x(queries[r][c]);
        exp_2k.at[r] = exp_2x(key);
        numerators.at[r] = kScale * score_weight.at[c] * expm1_2x<T>(key, exp_2k.at[r]);
      }
    }
    staged.q_offsets[first_column + c][vec] = q_offsets;
    staged.q_scales[first_column + c][vec] = q_scales;
    staged.exp_2k[first_column + c][vec] = exp_2k;
    staged.numerators[first_column + c][vec] = numerators;
  }
}

// One staged column, for this lane's 4 rows and 8 topics.
template <class Float>
struct LaneColumn {
  Vec4<Float> q_offsets[kLaneTopics / kVecSize], q_scales[kLaneTopics / kVecSize], exp_2k, numerators;

  __device__ LaneColumn(const StagedColumns<Float>& staged, int column) {
    const int row_vec = lane_index() % kVecsPerColumn;
    const int first_topic_vec = lane_index() / kVecsPerColumn * 2;
#pragma unroll
    for (int vec = 0; vec < kLaneTopics / kVecSize; ++vec) {
      q_offsets[vec] = staged.q_offsets[column][first_topic_vec + vec];
      q_scales[vec] = staged.q_scales[column][first_topic_vec + vec];
    }
    exp_2k = staged.exp_2k[column][row_vec];
    numerators = staged.numerators[column][row_vec];
  }

  // This is for a column that was staged in the plain form.
  __device__ Float query_plus_key(int row, int topic) const {
    return q_scales[topic / kVecSize].at[topic % kVecSize] + exp_2k.at[row];
  }

  // This is for a column that was staged in the factored form.
  __device__ Float denominator(int row, int topic) const {
    return q_offsets[topic / kVecSize].at[topic % kVecSize] +
           q_scales[topic / kVecSize].at[topic % kVecSize] * exp_2k.at[row];
  }
};

// Adds the staged columns' terms. Two columns share a division: n1 / d1 + n2 / d2 = (n1 d2 + n2 d1) / (d1 d2).
template <class Float>
__device__ __forceinline__ void add_factored(Float (&sums)[kVecSize][kLaneTopics], const StagedColumns<Float>& staged) {
#pragma unroll 1
  for (int column = 0; column < kStagedColumns; column += 2) {
    const LaneColumn<Float> first(staged, column), second(staged, column + 1);
#pragma unroll
    for (int row = 0; row < kVecSize; ++row) {
#pragma unroll
      for (int topic = 0; topic < kLaneTopics; ++topic) {
        const Float d1 = first.denominator(row, topic), d2 = second.denominator(row, topic);
        sums[row][topic] += (first.numerators.at[row] * d2 + second.numerators.at[row] * d1) * reciprocal(d1 * d2);
      }
    }
  }
}

template <class T, class Float>
__device__ __forceinline__ void add_plain(Float (&sums)[kVecSize][kLaneTopics], const StagedColumns<Float>& staged) {
#pragma unroll 1
  for (int column = 0; column < kStagedColumns; ++column) {
    const LaneColumn<Float> operands(staged, column);
#pragma unroll
    for (int row = 0; row < kVecSize; ++row) {
#pragma unroll
      for (int topic = 0; topic < kLaneTopics; ++topic) {
        sums[row][topic] += operands.numerators.at[row] * PlainTanh<T>(operands.query_plus_key(row, topic)).value;
      }
    }
  }
}

// There is a block for each tile of rows and each 32 topics.
template <class T>
__global__ void __launch_bounds__(ScoreShared<Acc<T>>::kWarps* kWarpSize) score_shared_kernel(Problem<T> p) {
  using Float = Acc<T>;
  constexpr int kWarps = ScoreShared<Float>::kWarps;
  auto& shared = shared_memory<ScoreShared<Float>>();
  auto& warp_shared = shared.warps[warp_index()];
  const unsigned topic_groups = ceil_div(p.num_topics, kBlockTopics);
  const int first_topic = blockIdx.x % topic_groups * kBlockTopics;
  const Tile tile = row_tile(p, int64_t{blockIdx.x / topic_groups} * kTileSize);
  if (!tile.real) return;  // The whole block returns together.
  const unsigned topic_mask = unmasked_tile(first_topic, p.num_topics).in_bounds;

  // This lane stages four of the block's rows and four of its topics, both from this offset on.
  const int lane_offset = lane_index() % kVecsPerColumn * kVecSize;
  const int num_columns = p.attention_dim;
  const T* lane_keys = p.keys + (tile.first - p.chunk_begin + lane_offset) * num_columns;
  Float sums[kVecSize][kLaneTopics] = {};
  for (int begin = warp_index() * kStagedColumns; begin < num_columns; begin += kWarps * kStagedColumns) {
    const int column = begin + lane_index() / kVecsPerColumn * kVecSize;
    Float keys[kVecSize][kVecSize], queries[kVecSize][kVecSize];
    load_vec4_rows(keys, lane_keys, num_columns, tile.real >> lane_offset, column, num_columns);
    load_vec4_rows(queries, p.queries + int64_t{first_topic + lane_offset} * num_columns, num_columns,
                   topic_mask >> lane_offset, column, num_columns);
    // Past the last column the weight is 0, so those columns add nothing.
    const Vec4<Float> score_weight = load_vec4(p.score_weight, column, num_columns);
    bool too_large = false;
#pragma unroll
    for (int i = 0; i < kVecSize * kVecSize; ++i) too_large |= too_large_to_factor(queries[i / kVecSize][i % kVecSize]);
    if (__ballot_sync(kFullMask, too_large)) {
      stage<T, /*kPlain=*/true>(warp_shared.staged, keys, queries, score_weight);
      __syncwarp();  // Every lane has staged its keys and queries.
      add_plain<T>(sums, warp_shared.staged);
    } else {
      stage<T, /*kPlain=*/false>(warp_shared.staged, keys, queries, score_weight);
      __syncwarp();  // Every lane has staged its keys and queries.
      add_factored(sums, warp_shared.staged);
    }
    __syncwarp();  // Every lane has read the staged columns, so the next ones or the sums may take their place.
  }

#pragma unroll
  for (int row = 0; row < kVecSize; ++row) {
#pragma unroll
    for (int topic = 0; topic < kLaneTopics; ++topic) {
      warp_shared.sums[lane_offset + row][lane_index() / kVecsPerColumn * kLaneTopics + topic] = sums[row][topic];
    }
  }
  __syncthreads();  // Every warp has written its sums.
  // The warps now take the rows in turn, and each lane adds up one topic.
  for (int row = warp_index(); row < kTileSize; row += kWarps) {
    if (!tile.is_real(row) || !(topic_mask >> lane_index() & 1)) continue;
    Float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += shared.warps[warp].sums[row][lane_index()];
    p.scores[(tile.first + row) * p.num_topics + first_topic + lane_index()] = sum;
  }
}

// With per-topic weights each key is used once, so there is nothing to factor, and memory limits the speed. There is a
// block for each tile of rows and each topic.
template <class T>
__global__ void __launch_bounds__(kTileThreads) score_per_topic_kernel(Problem<T> p) {
  using Float = Acc<T>;
  const int topic = blockIdx.x % p.num_topics;
  const int num_columns = p.attention_dim;
  const Tile slice = row_tile(p, int64_t{blockIdx.x / p.num_topics} * kTileSize).warp_slice();
  if (!slice.real) return;  // The whole warp returns together.
  const int64_t key_stride = int64_t{p.num_topics} * num_columns;
  const int64_t topic_offset = int64_t{topic} * num_columns;
  Float sums[kSliceSize] = {};
  for (int column = lane_index() * kVecSize; column < num_columns; column += kWarpSize * kVecSize) {
    Float keys[kSliceSize][kVecSize];
    load_vec4_rows(keys, p.keys + (slice.first - p.chunk_begin) * key_stride + topic_offset, key_stride, slice.real,
                   column, num_columns);
    const Vec4<Float> query = load_vec4(p.queries + topic_offset, column, num_columns);
    const Vec4<Float> score_weight = load_vec4(p.score_weight + topic_offset, column, num_columns);
#pragma unroll
    for (int row = 0; row < kSliceSize; ++row) {
#pragma unroll
      for (int c = 0; c < kVecSize; ++c) {
        sums[row] += score_weight.at[c] * PlainTanh<T>(query.at[c] + keys[row][c]).value;
      }
    }
  }
  const Float sum = warp_sum_of_8(sums);
  if (slice.is_real(lane_index())) p.scores[(slice.first + lane_index()) * p.num_topics + topic] = sum;
}

}  // namespace

void score(const Call& call) {
  dispatch_dtype(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    using Shared = ScoreShared<Acc<T>>;
    const int64_t num_tiles = ceil_div(p.chunk_rows, kTileSize);
    if (p.per_topic) {
      launch(call, score_per_topic_kernel<T>, num_tiles * p.num_topics, kTileThreads, p);
    } else {
      const int64_t blocks = num_tiles * ceil_div(p.num_topics, kBlockTopics);
      launch<Shared>(call, score_shared_kernel<T>, blocks, Shared::kWarps * kWarpSize, p);
    }
  });
}

}  // namespace tae
