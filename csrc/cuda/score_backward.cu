// The backward of score.cu: from the scores' gradient de to the gradients of the keys, the queries and w1.
//
// With t = tanh(q_i + k_j), which is computed again, and w one element of w1, each of the A columns has
//
//   dk_j = w sum_i de_ij (1 - t^2)      dq_i = w sum_j de_ij (1 - t^2)      dw = sum_ij de_ij t
//
// With Q = exp(2q), a / b = exp(2k) and v = 1 / (b + Q a), the factored form uses two identities in which nothing
// cancels:
//
//   1 - t^2 = 4 Q a b v^2        t - tanh(q) = (1 + tanh(q)) (a - b) v
//
// For dw it sums de (t - tanh(q)), and then adds tanh(q) times the sum of de.
//
// Each thread has columns of its own, so none of these sums crosses threads. The tiles of rows are dealt out in turn to
// `scoring_parts` *parts*. Each part sums dq and dw into its own row of `partials`, and a last kernel adds those rows.
#include <algorithm>

#include "launch.cuh"
#include "layout.cuh"
#include "problem.cuh"
#include "tanh.cuh"

namespace tae {
namespace {

// A thread keeps the queries of this many topics, and their gradients, in registers.
template <class Float>
constexpr int kGroupTopics = sizeof(Float) == 4 ? 32 : 16;

__host__ __device__ inline int64_t queries_size(const Shape& shape) {
  return int64_t{shape.num_topics} * shape.attention_dim;
}

// The length of a row of `partials`, which holds dq and then dw.
__host__ __device__ inline int64_t partial_size(const Shape& shape) {
  return queries_size(shape) + (shape.per_topic ? queries_size(shape) : shape.attention_dim);
}

// A thread has one column with shared weights, and four columns of one topic with per-topic weights.
__host__ __device__ inline unsigned blocks_per_part(const Shape& shape) {
  const int64_t threads =
      shape.per_topic ? shape.num_topics * ceil_div(shape.attention_dim, kVecSize) : shape.attention_dim;
  return static_cast<unsigned>(ceil_div(threads, kTileThreads));
}

template <class Float>
struct BackwardShared {
  // [row][topic]: de for one tile and one group of topics. All lanes read the same element at once, as a broadcast.
  Vec4<Float> grad_scores[kTileSize][kWarpSize / kVecSize];
  Float grad_score_sums[kTileThreads];  // [warp][topic]: de summed over the rows of that warp's slice

  // Each thread touches only its own elements of the rest. They live here to leave the registers to the topics.
  Float grad_keys[kTileSize][kTileThreads];  // dk without the factor w, summed over the groups of topics
  Float score_weight[kTileThreads];
  Float tanh_q_term[kTileThreads];       // the sum of tanh(q) de, which the factored form adds to dw
  int64_t partial_offset[kTileThreads];  // where the thread's column starts in `partials`
};

// Takes one tile of rows and one group of topics in this thread's column. `keys` points at that column of the tile's
// first row, and the rows lie `key_stride` apart.
//
// It adds to `shared.grad_keys`, fills `grad_queries` without the factor w, and returns these terms' sum for dw. The
// factored form leaves tanh(q)'s term of that sum in `shared.tanh_q_term`, and overwrites `queries` with exp(2q).
// A factored term costs seven instructions with a division of its own, and would cost eight with a shared one.
template <bool kPlain, class T, int kTopics>
__device__ __forceinline__ Acc<T> group_backward(BackwardShared<Acc<T>>& shared, const Tile& tile, const T* keys,
                                                 int key_stride, Acc<T> (&queries)[kTopics],
                                                 Acc<T> (&grad_queries)[kTopics]) {
  using Float = Acc<T>;
  Float grad_score_weight = 0;
  Float(&exp_2q)[kTopics] = queries;
  Float one_plus_tanh_q[kTopics];
  if constexpr (!kPlain) {
    Float tanh_q_term = 0;
#pragma unroll
    for (int topic = 0; topic < kTopics; ++topic) {
      exp_2q[topic] = exp_2x(queries[topic]);
      one_plus_tanh_q[topic] = 2 * exp_2q[topic] * reciprocal(1 + exp_2q[topic]);
      const Float* sums = shared.grad_score_sums + topic;  // Each of the four warps has left one.
      tanh_q_term +=
          (one_plus_tanh_q[topic] - 1) * ((sums[0] + sums[kWarpSize]) + (sums[2 * kWarpSize] + sums[3 * kWarpSize]));
    }
    shared.tanh_q_term[threadIdx.x] = tanh_q_term;
  }
  // The loop visits the set bits of the tile's mask, which are its real rows.
  unsigned remaining_rows = tile.real;
  int next_row = __ffs(remaining_rows) - 1;
  T next_key = keys[int64_t{next_row} * key_stride];
#pragma unroll 1
  while (remaining_rows) {
    const int row = next_row;
    const Float key = upcast(next_key);
    remaining_rows &= remaining_rows - 1;
    if (remaining_rows) {  // The next key is loaded while this row's terms are computed.
      next_row = __ffs(remaining_rows) - 1;
      next_key = keys[int64_t{next_row} * key_stride];
    }
    const Exp2xRatio<T> ratio(key);
    Float grad_key = 0, row_grad_weight = 0;
#pragma unroll
    for (int vec = 0; vec < kTopics / kVecSize; ++vec) {
      const Vec4<Float> grad_scores = shared.grad_scores[row][vec];
#pragma unroll
      for (int c = 0; c < kVecSize; ++c) {
        const int topic = vec * kVecSize + c;
        if constexpr (kPlain) {
          const PlainTanh<T> tanh(queries[topic] + key);
          grad_key += grad_scores.at[c] * tanh.slope;
          grad_queries[topic] += grad_scores.at[c] * tanh.slope;
          row_grad_weight += grad_scores.at[c] * tanh.value;
        } else {  // A factor that all terms of a sum have in common is applied after the sum.
          const Float v = reciprocal(ratio.b + exp_2q[topic] * ratio.a);
          const Float de_v = grad_scores.at[c] * v;
          const Float de_v2 = de_v * v;
          grad_key += de_v2 * exp_2q[topic];
          grad_queries[topic] += de_v2 * ratio.a_times_b;
          row_grad_weight += de_v * one_plus_tanh_q[topic];
        }
      }
    }
    shared.grad_keys[row][threadIdx.x] += kPlain ? grad_key : 4 * ratio.a_times_b * grad_key;
    grad_score_weight += kPlain ? row_grad_weight : ratio.a_minus_b * row_grad_weight;
  }
  if constexpr (!kPlain) {
#pragma unroll
    for (int topic = 0; topic < kTopics; ++topic) grad_queries[topic] *= 4 * exp_2q[topic];
  }
  return grad_score_weight;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kResidentBlocks = 2;  // Before sm_80, a multiprocessor's shared memory holds no third block.
#else
constexpr int kResidentBlocks = 3;
#endif

// There is a block for each part of the rows and each 128 columns.
template <class T>
__global__ void __launch_bounds__(kTileThreads, min_resident_blocks<T>(kResidentBlocks))
    score_shared_backward_kernel(Problem<T> p) {
  using Float = Acc<T>;
  constexpr int kTopics = kGroupTopics<Float>;
  auto& shared = shared_memory<BackwardShared<Float>>();
  const unsigned part = blockIdx.x / blocks_per_part(p);
  const int num_columns = p.attention_dim;
  const int column = blockIdx.x % blocks_per_part(p) * kTileThreads + threadIdx.x;
  const bool has_column = column < num_columns;  // A thread without one still stages de, and meets every barrier.
  shared.score_weight[threadIdx.x] = has_column ? upcast(p.score_weight[column]) : 0;
  shared.partial_offset[threadIdx.x] = part * partial_size(p) + column;
  // The part's sums are [N + 1, A]: dq for each topic, and then dw. This points at the thread's column in one row.
  const auto partial = [&](int topic) {
    return p.partials + shared.partial_offset[threadIdx.x] + int64_t{topic} * num_columns;
  };
  if (has_column && p.chunk_begin == 0) {
#pragma unroll 1
    for (int topic = 0; topic <= p.num_topics; ++topic) *partial(topic) = 0;
  }

  for (unsigned tile_index = part; int64_t{tile_index} * kTileSize < p.chunk_rows; tile_index += p.scoring_parts) {
    const int64_t first_row = int64_t{tile_index} * kTileSize;  // counted from the start of the chunk
    const Tile tile = row_tile(p, first_row);
#pragma unroll
    for (int row = 0; row < kTileSize; ++row) shared.grad_keys[row][threadIdx.x] = 0;

    for (int first_topic = 0; tile.real && first_topic < p.num_topics; first_topic += kTopics) {
      const int topics_left = has_column ? p.num_topics - first_topic : 0;
      Float queries[kTopics], grad_queries[kTopics] = {};
      const T* query = p.queries + int64_t{first_topic} * num_columns + column;
      bool too_large = false;
#pragma unroll
      for (int topic = 0; topic < kTopics; ++topic, query += num_columns) {
        queries[topic] = upcast(topic < topics_left ? *query : T{});
        too_large |= too_large_to_factor(queries[topic]);
      }
      const bool plain = __ballot_sync(kFullMask, too_large);

      // Each warp stages de for its slice of rows, and each lane for one topic.
      __syncthreads();  // Every thread has finished with the previous grad_scores and their sums.
      const int staged_topic = first_topic + lane_index();
      Float grad_score_sum = 0;
#pragma unroll
      for (int j = 0; j < kSliceSize; ++j) {
        const int row = warp_index() * kSliceSize + j;
        const bool exists = tile.is_real(row) && staged_topic < p.num_topics;
        const Float grad_score = exists ? p.grad_scores[(tile.first + row) * p.num_topics + staged_topic] : 0;
        shared.grad_scores[row][lane_index() / kVecSize].at[lane_index() % kVecSize] = grad_score;
        grad_score_sum += grad_score;
      }
      shared.grad_score_sums[threadIdx.x] = grad_score_sum;
      __syncthreads();  // Every warp has staged its rows of the new grad_scores, and their sums.

      if (has_column) {
        const T* keys = p.keys + first_row * num_columns + column;
        const Float grad_weight = plain ? group_backward<true>(shared, tile, keys, num_columns, queries, grad_queries)
                                        : group_backward<false>(shared, tile, keys, num_columns, queries, grad_queries);
        *partial(p.num_topics) += plain ? grad_weight : grad_weight + shared.tanh_q_term[threadIdx.x];
      }
      // All of the part's sums for dq are loaded before the first is stored. The compiler would otherwise make each
      // load wait for the previous store, in case they alias.
      Float* sum = partial(first_topic);
      const Float weight = shared.score_weight[threadIdx.x];
#pragma unroll
      for (int topic = 0; topic < kTopics; ++topic, sum += num_columns) {
        grad_queries[topic] = weight * grad_queries[topic] + (topic < topics_left ? *sum : 0);
      }
      sum = partial(first_topic);
#pragma unroll
      for (int topic = 0; topic < kTopics; ++topic, sum += num_columns) {
        if (topic < topics_left) *sum = grad_queries[topic];
      }
    }

    if (p.grad_keys && has_column) {
      const Float weight = shared.score_weight[threadIdx.x];
#pragma unroll 4
      for (int row = 0; row < kTileSize; ++row) {
        const Float grad_key = tile.is_real(row) ? weight * shared.grad_keys[row][threadIdx.x] : 0;
        if (tile.is_in_bounds(row)) p.grad_keys[(first_row + row) * num_columns + column] = downcast<T>(grad_key);
      }
    }
  }
}

// A thread takes four columns of one topic through its part of the rows. The keys and their gradient may be one array,
// since the thread that reads an element is the one that writes it.
template <class T>
__global__ void __launch_bounds__(kTileThreads) score_per_topic_backward_kernel(Problem<T> p) {
  using Float = Acc<T>;
  const int num_columns = p.attention_dim;
  const int64_t part = blockIdx.x / blocks_per_part(p);
  const int64_t threads_per_topic = ceil_div(num_columns, kVecSize);
  const int64_t stride = queries_size(p);  // Two rows of the keys lie this far apart, and so do a part's dq and dw.
  const int64_t thread = int64_t{blockIdx.x % blocks_per_part(p)} * kTileThreads + threadIdx.x;
  const bool has_columns = thread < p.num_topics * threads_per_topic;  // A spare thread still votes in `row_tile`.
  const int64_t topic = has_columns ? thread / threads_per_topic : 0;
  const int column = thread % threads_per_topic * kVecSize;
  const Vec4<Float> query = load_vec4(p.queries + topic * num_columns, column, num_columns);
  const Vec4<Float> score_weight = load_vec4(p.score_weight + topic * num_columns, column, num_columns);
  Float sums[2][kVecSize] = {};  // sums[0] is dq, and sums[1] is dw.

  for (int64_t first_row = part * kTileSize; first_row < p.chunk_rows;
       first_row += int64_t{p.scoring_parts} * kTileSize) {
    const Tile tile = row_tile(p, first_row);
#pragma unroll 1
    for (int offset = 0; has_columns && offset < kTileSize; offset += kSliceSize) {
      const Tile slice = tile.slice(offset);
      const int64_t corner = (first_row + offset) * stride + topic * num_columns;
      Float grad_scores[kSliceSize];
      Float elements[kSliceSize][kVecSize];  // These hold the keys at first, and their gradient in the end.
      load_column(grad_scores, p.grad_scores, p.num_topics, slice, static_cast<int>(topic));
      load_vec4_rows(elements, p.keys + corner, stride, slice.real, column, num_columns);
#pragma unroll
      for (int row = 0; row < kSliceSize; ++row) {
        if (!slice.is_real(row)) continue;  // The load left zeros in this row, and those are its gradient.
#pragma unroll
        for (int c = 0; c < kVecSize; ++c) {
          const PlainTanh<T> tanh(query.at[c] + elements[row][c]);
          elements[row][c] = grad_scores[row] * score_weight.at[c] * tanh.slope;
          sums[0][c] += elements[row][c];
          sums[1][c] += grad_scores[row] * tanh.value;
        }
      }
      if (p.grad_keys) store_vec4_rows(elements, p.grad_keys + corner, stride, slice.in_bounds, column, num_columns);
    }
  }

  if (!has_columns) return;
  // The part's sums are [2, N, A]. The first chunk loads neither row, and so starts from zeros.
  constexpr unsigned kBothRows = 0b11;
  Float* partial = p.partials + part * partial_size(p) + topic * num_columns;
  Float previous[2][kVecSize];
  load_vec4_rows(previous, partial, stride, p.chunk_begin == 0 ? 0 : kBothRows, column, num_columns);
#pragma unroll
  for (int i = 0; i < 2 * kVecSize; ++i) sums[i / kVecSize][i % kVecSize] += previous[i / kVecSize][i % kVecSize];
  store_vec4_rows(sums, partial, stride, kBothRows, column, num_columns);
}

// Adds up the rows of `partials`. There is a block for each 32 of its columns.
template <class T>
__global__ void __launch_bounds__(kReduceThreads) sum_partials_kernel(Problem<T> p) {
  const int64_t size = partial_size(p);
  const int64_t column = int64_t{blockIdx.x} * kWarpSize + lane_index();
  const Acc<T> sum = sum_column(shared_memory<ReduceShared<Acc<T>>>(), column < size ? p.scoring_parts : 0,
                                [&](int64_t part) { return p.partials[part * size + column]; });
  if (warp_index() != 0 || column >= size) return;
  if (column < queries_size(p)) {
    if (p.grad_queries) p.grad_queries[column] = downcast<T>(sum);
  } else if (p.grad_score_weight) {
    p.grad_score_weight[column - queries_size(p)] = downcast<T>(sum);
  }
}

}  // namespace

// More parts fill the GPU, and fewer keep `partials` small, so their number grows as the square root of the rows. It
// depends on the sizes alone, and so does the order of every sum. At B = 40, L = 500 and A = 256 it makes 632 blocks.
int count_scoring_parts(const Call& call) {
  const double num_tiles = static_cast<double>(ceil_div(call.chunk_rows, kTileSize));
  return static_cast<int>(std::clamp(std::sqrt(320 * num_tiles / blocks_per_part(call)), 1.0, num_tiles));
}

void score_backward(const Call& call) {
  dispatch_dtype(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    const int64_t blocks = int64_t{p.scoring_parts} * blocks_per_part(p);
    if (p.per_topic) {
      launch(call, score_per_topic_backward_kernel<T>, blocks, kTileThreads, p);
    } else {
      launch<BackwardShared<Acc<T>>>(call, score_shared_backward_kernel<T>, blocks, kTileThreads, p);
    }
  });
}

void sum_partials(const Call& call) {
  dispatch_dtype(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    launch<ReduceShared<Acc<T>>>(call, sum_partials_kernel<T>, ceil_div(partial_size(p), kWarpSize), kReduceThreads, p);
  });
}

}  // namespace tae
