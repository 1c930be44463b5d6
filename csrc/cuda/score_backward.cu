// The derivative of score.cu. With de the scores' gradient by row and t = tanh(q_i + k_j), recomputed, in each column:
//
//   dk_j = w sum_i de_ij (1 - t^2)      dq_i = w sum_j de_ij (1 - t^2)      dw = sum_ij de_ij t
//
// With Q = exp(2q), exp(2k) = above / below and d = below + Q above, the factored route has nothing that cancels:
//
//   1 - t^2 = 4 Q above below / d^2        t - tanh(q) = (2Q / (1 + Q)) (above - below) / d
//
// dw sums the second, and then adds tanh(q) times the sum of de.
//
// A thread owns its columns, so none of these sums crosses threads. The tiles are dealt out in turn to `runs` groups
// of blocks. Each run sums dq and dw into its own row of `partials`, and a last kernel adds the rows.
#include <algorithm>

#include "launch.cuh"
#include "layout.cuh"
#include "problem.cuh"
#include "tanh.cuh"

namespace tae {
namespace {

// A thread keeps so many queries and their gradients in registers.
template <class Real>
constexpr int kGroupTopics = sizeof(Real) == 4 ? 32 : 16;

__host__ __device__ inline int64_t query_size(const Shape& shape) {
  return int64_t{shape.topics} * shape.attention_dim;
}

__host__ __device__ inline int64_t partial_size(const Shape& shape) {
  return query_size(shape) + (shape.per_topic ? query_size(shape) : shape.attention_dim);
}

// A thread has one column with shared weights, and a quad of one topic's columns with per-topic weights.
__host__ __device__ inline unsigned blocks_per_run(const Shape& shape) {
  const int64_t threads = shape.per_topic ? shape.topics * ceil_div(shape.attention_dim, kQuad) : shape.attention_dim;
  return static_cast<unsigned>(ceil_div(threads, kTileThreads));
}

template <class Real>
struct BackwardShared {
  Quad<Real> grad_scores[kTile][kLanes / kQuad];  // read by all lanes at once: a broadcast
  Real totals[kTileThreads];                      // [warp][topic]: grad_scores, summed over the warp's rows
  Real grad_keys[kTile][kTileThreads];            // each thread's own column, summed over the groups of topics
  // Each thread's own too. Here they leave the registers to the topics.
  Real score_weight[kTileThreads];
  Real of_queries[kTileThreads];  // tanh(q)'s part of dw
  int64_t partial_at[kTileThreads];
};

// One tile against one group of topics, in this thread's column; `keys` points at the tile's first key there.
// It returns their part of dw, but the factored route leaves tanh(q)'s share of that in `of_queries`.
// A factored term costs seven instructions with a division of its own, and would cost eight with a shared one.
template <bool Direct, class T, int kTopics>
__device__ __forceinline__ Wide<T> add_terms(BackwardShared<Wide<T>>& shared, const Tile& tile, const T* keys,
                                             int stride, Wide<T> (&queries)[kTopics],
                                             Wide<T> (&grad_queries)[kTopics]) {
  using Real = Wide<T>;
  Real grad_score_weight = 0;
  Real lifts[kTopics];  // 2Q / (1 + Q) = 1 + tanh(q)
  if constexpr (!Direct) {
    Real of_queries = 0;
#pragma unroll
    for (int topic = 0; topic < kTopics; ++topic) {
      queries[topic] = exp_twice(queries[topic]);
      lifts[topic] = 2 * queries[topic] * reciprocal(1 + queries[topic]);
      const Real* totals = shared.totals + topic;
      of_queries += (lifts[topic] - 1) * ((totals[0] + totals[kLanes]) + (totals[2 * kLanes] + totals[3 * kLanes]));
    }
    shared.of_queries[threadIdx.x] = of_queries;
  }
  unsigned left = tile.real;
  int next = __ffs(left) - 1;
  T next_key = keys[int64_t{next} * stride];
#pragma unroll 1
  while (left) {
    const int row = next;
    const Real key = widen(next_key);
    left &= left - 1;
    if (left) {  // the next key is on its way during this row's terms
      next = __ffs(left) - 1;
      next_key = keys[int64_t{next} * stride];
    }
    const Fraction<T> power(key);
    Real grad_key = 0, grad_weight = 0;
#pragma unroll
    for (int quad = 0; quad < kTopics / kQuad; ++quad) {
      const Quad<Real> grad_scores = shared.grad_scores[row][quad];
#pragma unroll
      for (int c = 0; c < kQuad; ++c) {
        const int topic = quad * kQuad + c;
        if constexpr (Direct) {
          const Tanh<T> tanh(queries[topic] + key);
          grad_key += grad_scores.at[c] * tanh.slope;
          grad_queries[topic] += grad_scores.at[c] * tanh.slope;
          grad_weight += grad_scores.at[c] * tanh.value;
        } else {  // the factors that a whole sum has in common wait until it is done
          const Real inverse = reciprocal(power.below + queries[topic] * power.above);
          const Real once = grad_scores.at[c] * inverse, twice = once * inverse;
          grad_key += twice * queries[topic];
          grad_queries[topic] += twice * power.product;
          grad_weight += once * lifts[topic];
        }
      }
    }
    shared.grad_keys[row][threadIdx.x] += Direct ? grad_key : 4 * power.product * grad_key;
    grad_score_weight += Direct ? grad_weight : power.difference * grad_weight;
  }
  if constexpr (!Direct) {
#pragma unroll
    for (int topic = 0; topic < kTopics; ++topic) grad_queries[topic] *= 4 * queries[topic];
  }
  return grad_score_weight;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kResident = 2;  // its shared memory holds no more
#else
constexpr int kResident = 3;
#endif

template <class T>
__global__ void __launch_bounds__(kTileThreads, resident_blocks<T>(kResident))
    score_shared_backward_kernel(Problem<T> p) {
  using Real = Wide<T>;
  constexpr int kTopics = kGroupTopics<Real>;
  auto& shared = shared_memory<BackwardShared<Real>>();
  const unsigned run = blockIdx.x / blocks_per_run(p);
  const int width = p.attention_dim, column = blockIdx.x % blocks_per_run(p) * kTileThreads + threadIdx.x;
  const bool has_column = column < width;  // a thread without one still stages, and meets every barrier
  shared.score_weight[threadIdx.x] = has_column ? widen(p.score_weight[column]) : 0;
  shared.partial_at[threadIdx.x] = run * partial_size(p) + column;
  // This column of the run's sums, [N + 1, A]: dq for each topic, and then dw.
  const auto partial = [&](int topic) { return p.partials + shared.partial_at[threadIdx.x] + int64_t{topic} * width; };
  if (has_column && p.first_row == 0) {
#pragma unroll 1
    for (int topic = 0; topic <= p.topics; ++topic) *partial(topic) = 0;
  }

  for (unsigned number = run; int64_t{number} * kTile < p.chunk_rows; number += p.runs) {
    const int64_t offset = int64_t{number} * kTile;
    const Tile tile = row_tile(p, offset);
#pragma unroll
    for (int row = 0; row < kTile; ++row) shared.grad_keys[row][threadIdx.x] = 0;

    for (int first_topic = 0; tile.real && first_topic < p.topics; first_topic += kTopics) {
      const int topics = has_column ? p.topics - first_topic : 0;
      Real queries[kTopics], grad_queries[kTopics] = {};
      const T* query = p.queries + int64_t{first_topic} * width + column;
      bool too_large = false;
#pragma unroll
      for (int topic = 0; topic < kTopics; ++topic, query += width) {
        queries[topic] = widen(topic < topics ? *query : T{});
        too_large |= too_large_to_factor(queries[topic]);
      }
      const bool direct = __ballot_sync(kAllLanes, too_large);

      __syncthreads();  // every thread has finished with the last grad_scores and totals
      const int staged_topic = first_topic + lane_index();
      Real total = 0;
#pragma unroll
      for (int step = 0; step < kWarpTokens; ++step) {
        const int row = warp_index() * kWarpTokens + step;
        const bool exists = tile.is_real(row) && staged_topic < p.topics;
        const Real grad_score = exists ? p.grad_scores[(tile.first + row) * p.topics + staged_topic] : 0;
        shared.grad_scores[row][lane_index() / kQuad].at[lane_index() % kQuad] = grad_score;
        total += grad_score;
      }
      shared.totals[threadIdx.x] = total;
      __syncthreads();  // every warp has staged its rows of the new grad_scores, and their totals

      if (has_column) {
        const T* keys = p.keys + offset * width + column;
        const Real grad_weight = direct ? add_terms<true>(shared, tile, keys, width, queries, grad_queries)
                                        : add_terms<false>(shared, tile, keys, width, queries, grad_queries);
        *partial(p.topics) += direct ? grad_weight : grad_weight + shared.of_queries[threadIdx.x];
      }
      Real* sum = partial(first_topic);
      const Real weight = shared.score_weight[threadIdx.x];
#pragma unroll
      for (int topic = 0; topic < kTopics; ++topic, sum += width) {  // all loads, before a store that might alias them
        grad_queries[topic] = weight * grad_queries[topic] + (topic < topics ? *sum : 0);
      }
      sum = partial(first_topic);
#pragma unroll
      for (int topic = 0; topic < kTopics; ++topic, sum += width) {
        if (topic < topics) *sum = grad_queries[topic];
      }
    }

    if (p.grad_keys && has_column) {
      const Real weight = shared.score_weight[threadIdx.x];
#pragma unroll 4
      for (int row = 0; row < kTile; ++row) {
        const Real grad_key = tile.is_real(row) ? weight * shared.grad_keys[row][threadIdx.x] : 0;
        if (tile.is_present(row)) p.grad_keys[(offset + row) * width + column] = narrow<T>(grad_key);
      }
    }
  }
}

// Each element of the keys is read, and then replaced by its gradient, by one thread.
template <class T>
__global__ void __launch_bounds__(kTileThreads) score_per_topic_backward_kernel(Problem<T> p) {
  using Real = Wide<T>;
  const int width = p.attention_dim;
  const int64_t run = blockIdx.x / blocks_per_run(p), quads = ceil_div(width, kQuad), stride = query_size(p);
  const int64_t quad = int64_t{blockIdx.x % blocks_per_run(p)} * kTileThreads + threadIdx.x;
  const bool has_quad = quad < p.topics * quads;  // a thread without one still votes in `row_tile`
  const int64_t topic = has_quad ? quad / quads : 0;
  const int column = quad % quads * kQuad;
  const Quad<Real> query = load_quad(p.queries + topic * width, column, width);
  const Quad<Real> score_weight = load_quad(p.score_weight + topic * width, column, width);
  Real sums[2][kQuad] = {};  // dq and dw

  for (int64_t offset = run * kTile; offset < p.chunk_rows; offset += int64_t{p.runs} * kTile) {
    const Tile tile = row_tile(p, offset);
#pragma unroll 1
    for (int start = 0; has_quad && start < kTile; start += kWarpTokens) {
      const Tile part = tile.part(start);
      const int64_t corner = (offset + start) * stride + topic * width;
      Real grad_scores[kWarpTokens], values[kWarpTokens][kQuad];
      load_topic(grad_scores, p.grad_scores, p.topics, part, static_cast<int>(topic));
      load_quads(values, p.keys + corner, stride, part.real, column, width);
#pragma unroll
      for (int row = 0; row < kWarpTokens; ++row) {
        if (!part.is_real(row)) continue;  // its values are 0
#pragma unroll
        for (int c = 0; c < kQuad; ++c) {
          const Tanh<T> tanh(query.at[c] + values[row][c]);
          values[row][c] = grad_scores[row] * score_weight.at[c] * tanh.slope;
          sums[0][c] += values[row][c];
          sums[1][c] += grad_scores[row] * tanh.value;
        }
      }
      if (p.grad_keys) store_quads(values, p.grad_keys + corner, stride, part.present, column, width);
    }
  }

  if (!has_quad) return;
  Real* partial = p.partials + run * partial_size(p) + topic * width;  // [2, N, A]
  Real before[2][kQuad];
  load_quads(before, partial, stride, p.first_row == 0 ? 0 : 0b11, column, width);
#pragma unroll
  for (int at = 0; at < 2 * kQuad; ++at) sums[at / kQuad][at % kQuad] += before[at / kQuad][at % kQuad];
  store_quads(sums, partial, stride, 0b11, column, width);
}

// A block for each 32 columns of `partials`.
template <class T>
__global__ void __launch_bounds__(kColumnThreads) sum_runs_kernel(Problem<T> p) {
  const int64_t size = partial_size(p), column = int64_t{blockIdx.x} * kLanes + lane_index();
  const Wide<T> sum = sum_column(shared_memory<ColumnExchange<Wide<T>>>(), column < size ? p.runs : 0,
                                 [&](int64_t run) { return p.partials[run * size + column]; });
  if (warp_index() != 0 || column >= size) return;
  if (column < query_size(p)) {
    if (p.grad_queries) p.grad_queries[column] = narrow<T>(sum);
  } else if (p.grad_score_weight) {
    p.grad_score_weight[column - query_size(p)] = narrow<T>(sum);
  }
}

}  // namespace

// More runs fill the GPU, and fewer keep `partials` small, so both grow as the root of the work. The count depends on
// the sizes alone, and with it the order of every sum. At B = 40, L = 500 and A = 256 it makes 632 blocks.
int count_runs(const Call& call) {
  const double tiles = static_cast<double>(ceil_div(call.chunk_rows, kTile));
  return static_cast<int>(std::clamp(std::sqrt(320 * tiles / blocks_per_run(call)), 1.0, tiles));
}

void score_backward(const Call& call) {
  with_problem(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    const int64_t blocks = int64_t{p.runs} * blocks_per_run(p);
    if (p.per_topic) {
      launch(call, score_per_topic_backward_kernel<T>, blocks, kTileThreads, p);
    } else {
      launch<BackwardShared<Wide<T>>>(call, score_shared_backward_kernel<T>, blocks, kTileThreads, p);
    }
  });
}

void sum_runs(const Call& call) {
  with_problem(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    launch<ColumnExchange<Wide<T>>>(call, sum_runs_kernel<T>, ceil_div(partial_size(p), kLanes), kColumnThreads, p);
  });
}

}  // namespace tae
