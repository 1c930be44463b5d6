// Equation (3), the topic vectors c_i = sum_j alpha_ij h_j, for users who ask for them; the output needs none.
//
//   dalpha_ij = dc_i . h_j        dh_j = sum_i alpha_ij dc_i
#include "problem.cuh"
#include "rows.cuh"
#include "scratch.cuh"

namespace tae {
namespace {

constexpr int kBlockTopics = 4;
constexpr int kBlockColumns = kLanes * kQuad;

template <class Real>
struct WarpVectors {
  Quad<Real> at[kColumnWarps][kBlockTopics][kLanes];
};

// A block for each 4 topics x 128 features of a document. Its warps share out the document's tiles: sums for each tile
// would take as much memory as the tokens.
template <class T>
__global__ void __launch_bounds__(kColumnThreads, 1) topic_vectors_kernel(Problem<T> p) {
  using Real = Wide<T>;
  auto& shared = shared_memory<WarpVectors<Real>>();
  const unsigned column_groups = ceil_div(p.width, kBlockColumns), topic_groups = ceil_div(p.topics, kBlockTopics);
  const int column = blockIdx.x % column_groups * kBlockColumns + lane_index() * kQuad;
  const int first_topic = blockIdx.x / column_groups % topic_groups * kBlockTopics;
  const Document document(p, blockIdx.x / column_groups / topic_groups);

  Quad<Real> sums[kBlockTopics] = {};
  for (int64_t first = document.first + warp_index() * kTile; first < document.end; first += kColumnWarps * kTile) {
    const Tile tile = token_tile(p, first, document.end);
    Quad<Real> tile_sums[kBlockTopics] = {};
#pragma unroll 1
    for (int offset = 0; offset < kTile; offset += kWarpTokens) {
      const Tile part = tile.part(offset);
      Real values[kWarpTokens][kQuad], attention[kWarpTokens][kQuad];
      static_assert(kBlockTopics == kQuad);
      load_quads(values, p.values, p.width, TokenRows(p, part), part.real, column, p.width);
      load_quads(attention, p.attention + part.first * p.topics, p.topics, part.real, first_topic, p.topics);
#pragma unroll
      for (int token = 0; token < kWarpTokens; ++token) {
#pragma unroll
        for (int topic = 0; topic < kBlockTopics; ++topic) {
#pragma unroll
          for (int c = 0; c < kQuad; ++c) tile_sums[topic].at[c] += attention[token][topic] * values[token][c];
        }
      }
    }
#pragma unroll
    for (int topic = 0; topic < kBlockTopics; ++topic) add_quad(sums[topic], Real(1), tile_sums[topic]);
  }
#pragma unroll
  for (int topic = 0; topic < kBlockTopics; ++topic) shared.at[warp_index()][topic][lane_index()] = sums[topic];
  __syncthreads();  // every warp has left its sums

  const int topic = warp_index();
  if (topic >= kBlockTopics || first_topic + topic >= p.topics) return;
  Quad<Real> vector = {};
#pragma unroll
  for (int warp = 0; warp < kColumnWarps; ++warp) add_quad(vector, Real(1), shared.at[warp][topic][lane_index()]);
  store_quad(vector, p.vectors + (document.number * p.topics + first_topic + topic) * p.width, column, p.width);
}

template <class Real>
struct VectorsScratch {
  int* documents;   // [T]: each token's
  Real* stretches;  // of rows.cuh
  int64_t bytes;

  VectorsScratch(const Shape& shape, void* allocation) {
    ScratchCutter cutter(allocation);
    cutter.cut(shape.tokens, documents);
    cutter.cut(count_stretches(shape) * shape.width, stretches);
    bytes = cutter.bytes();
  }
};

// A block for each slot. A lane has a topic and its warp's eight tokens, so no sum crosses threads.
template <class T>
__global__ void __launch_bounds__(kTileThreads) vectors_attention_backward_kernel(Problem<T> p, int* documents) {
  using Real = Wide<T>;
  const Document document = block_document(p);
  const Tile own = block_tile(p, document).warp_part();
  if (!own.present) return;
  if (own.is_real(lane_index())) documents[own.first + lane_index()] = static_cast<int>(document.number);
  const TokenRows rows(p, own);
  for (int topic = lane_index(); topic < p.topics; topic += kLanes) {
    const T* grad_vector = p.grad_vectors + (document.number * p.topics + topic) * p.width;
    Real sums[kWarpTokens] = {};
    for (int column = 0; column < p.width; column += kQuad) {
      Real values[kWarpTokens][kQuad];
      load_quads(values, p.values, p.width, rows, own.real, column, p.width);
      const Quad<Real> gradient = load_quad(grad_vector, column, p.width);
#pragma unroll
      for (int token = 0; token < kWarpTokens; ++token) sums[token] += dot_quad(gradient, values[token]);
    }
    store_topic(sums, p.grad_attention, p.topics, own, topic);
  }
}

template <class T>
struct ThroughVectors {
  using Result = T;
  int width, topics;
  const int* documents;
  const Wide<T>* attention;
  const T* grad_vectors;

  __device__ Quad<Wide<T>> operator()(int64_t token, int column) const {
    const T* grad_vector = grad_vectors + int64_t{documents[token]} * topics * width;
    Quad<Wide<T>> sum = {};
#pragma unroll 1
    for (int topic = 0; topic < topics; ++topic, grad_vector += width) {
      add_quad(sum, attention[token * topics + topic], load_quad(grad_vector, column, width));
    }
    return sum;
  }
};

}  // namespace

void topic_vectors(const Call& call) {
  with_problem(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    const int64_t blocks = p.documents * ceil_div(p.topics, kBlockTopics) * ceil_div(p.width, kBlockColumns);
    launch<WarpVectors<Wide<T>>>(call, topic_vectors_kernel<T>, blocks, kColumnThreads, p);
  });
}

int64_t topic_vectors_backward_scratch_bytes(const Call& call) { return scratch_bytes<VectorsScratch>(call); }

void topic_vectors_backward(const Call& call) {
  with_problem(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    const VectorsScratch<Wide<T>> scratch(p, p.scratch);
    launch(call, vectors_attention_backward_kernel<T>, count_slots(p), kTileThreads, p, scratch.documents);
    if (!p.grad_values) return;
    const ThroughVectors<T> term = {p.width, p.topics, scratch.documents, p.attention, p.grad_vectors};
    sum_by_row(call, term, scratch.stretches, p.grad_values, /* add */ false);
  });
}

}  // namespace tae
