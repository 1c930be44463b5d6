// The topic vectors, the paper's equation (3), and their derivative. That is three matrix products for each document:
//
//   c_i = sum_j alpha_ij h_j        dalpha_ij = dc_i . h_j        dh_j = sum_i alpha_ij dc_i
//
// Here alpha is the attention, and h_j the row that token j uses. A warp computes one *square* of 32 x 32 results. In
// the kernels of the three products, all lanes of a warp take an early return together.
#include "problem.cuh"
#include "product.cuh"
#include "row_sums.cuh"
#include "scratch.cuh"

namespace tae {
namespace {

// The forward cuts a document into parts of this many tokens, which get slots as the tiles of layout.cuh do.
constexpr int kPartSize = 512;

// Only a document of several parts needs partial sums. It crosses k >= 1 multiples of kPartSize and has at most 2k
// parts. So it can take the partial sums from 2 (begin / kPartSize) on. The next such document starts at least k
// multiples later, so its partial sums start at least 2k later, and the two do not overlap.
inline int64_t count_partials(const Layout& layout) {
  return layout.offsets || layout.padded_length > kPartSize ? layout.num_tokens / kPartSize * 2 : 0;
}

__device__ __forceinline__ int64_t first_partial(const Document& document) { return document.begin / kPartSize * 2; }

// An empty document has one part too, which writes its zeros.
__device__ __forceinline__ int64_t count_parts(const Document& document) {
  return document.end == document.begin ? 1 : ceil_div(document.end - document.begin, kPartSize);
}

template <class Float>
struct VectorsScratch {
  Float* partials;  // [count_partials, N, D]
  int64_t bytes;

  VectorsScratch(const Shape& shape, void* buffer) {
    ScratchAllocator allocator(buffer);
    allocator.allocate(count_partials(shape) * shape.num_topics * shape.width, partials);
    bytes = allocator.bytes();
  }
};

// How many squares cover an axis of this size.
__host__ __device__ inline int count_squares(int size) { return static_cast<int>(ceil_div(size, kTileSize)); }

// There is a warp for each part of a document and each square of 32 topics x 32 features.
template <class T>
__global__ void __launch_bounds__(ProductShared<T>::kWarps* kWarpSize, min_resident_blocks<T>(3))
    topic_vectors_kernel(Problem<T> p, Acc<T>* partials) {
  using Float = Acc<T>;
  const int feature_squares = count_squares(p.width);
  const int num_squares = feature_squares * count_squares(p.num_topics);
  const int64_t slot = product_index<T>() / num_squares;
  if (slot >= count_slots(p, kPartSize)) return;
  const int square = static_cast<int>(product_index<T>() - slot * num_squares);
  const int first_topic = square / feature_squares * kTileSize;
  const int first_feature = square % feature_squares * kTileSize;
  const Document document = find_document(p, slot, kPartSize);
  const int64_t part = slot - document.first_slot;
  const int64_t begin = document.begin + part * kPartSize;
  if (part >= count_parts(document)) return;

  const LanePiece<> piece;
  const int feature = first_feature + piece.column;
  WarpProduct<T, Float> product;
  for (int64_t first = begin; first < begin + kPartSize && first < document.end; first += kTileSize) {
    const Tile tile = token_tile(p, first, document.end);
    const Tile tokens = tile.slice(piece.row);
    if (!tile.real) continue;
    FactorPiece<Float> attention;
    FactorPiece<T> values;
    const SliceRows rows(p, tokens);
    load_vec4_rows(attention, p.attention + tokens.first * p.num_topics, p.num_topics, tokens.real,
                   first_topic + piece.column, p.num_topics);
    load_vec4_rows(values, p.values, p.width, rows, tokens.real, feature, p.width);
    product.template add<Depth::rows, Depth::rows>(attention, values);
  }
  ResultPiece<Float> vectors;
  product.read(vectors);
  const Tile topics = unmasked_tile(first_topic, p.num_topics).slice(piece.row);
  const auto store = [&](auto* array, int64_t matrix) {  // The array is a list of [N, D] matrices.
    store_vec4_rows(vectors, array + (matrix * p.num_topics + topics.first) * p.width, p.width, topics.in_bounds,
                    feature, p.width);
  };
  if (count_parts(document) == 1) {
    store(p.vectors, document.id);
  } else {
    store(partials, first_partial(document) + part);
  }
}

// Adds up the parts of each document that has several, in their order. A thread has four features of one topic vector.
template <class T>
__global__ void __launch_bounds__(kTileThreads) merge_vectors_kernel(Problem<T> p, const Acc<T>* partials) {
  const ThreadPosition thread(p.width);
  if (thread.row >= p.num_documents * p.num_topics) return;
  const Document document(p, thread.row / p.num_topics);
  if (count_parts(document) == 1) return;
  const int64_t topic = thread.row - document.id * p.num_topics;
  Vec4<Acc<T>> sum = {};
  add_range(sum, first_partial(document), first_partial(document) + count_parts(document), [&](int64_t partial) {
    return load_vec4(partials + (partial * p.num_topics + topic) * p.width, thread.column, p.width);
  });
  store_vec4(sum, p.vectors + thread.row * p.width, thread.column, p.width);
}

// This warp's square of a gradient that has a row for each token and `num_columns` columns.
template <class T>
struct TokenSquare {
  Tile tile = {};  // These are the square's tokens. For a spare warp none is in bounds.
  int first_column = 0;
  const T* grad_vectors = nullptr;  // [N, D] of the tokens' document

  __device__ TokenSquare(const Problem<T>& p, int num_columns) {
    const int64_t slot = product_index<T>() / count_squares(num_columns);
    if (slot >= count_slots(p)) return;
    const Document document = find_document(p, slot);
    tile = token_tile(p, document.begin + (slot - document.first_slot) * kTileSize, document.end);
    first_column = static_cast<int>(product_index<T>() - slot * count_squares(num_columns)) * kTileSize;
    grad_vectors = p.grad_vectors + document.id * p.num_topics * p.width;
  }
};

// Computes dalpha at real tokens. There is a warp for each square of 32 tokens x 32 topics.
template <class T>
__global__ void __launch_bounds__(ProductShared<T>::kWarps* kWarpSize, min_resident_blocks<T>(3))
    vectors_attention_backward_kernel(Problem<T> p) {
  using Float = Acc<T>;
  const TokenSquare<T> square(p, p.num_topics);
  if (!square.tile.real) return;
  const LanePiece<Depth::columns> piece;
  const Tile tokens = square.tile.slice(piece.row);
  const Tile topics = unmasked_tile(square.first_column, p.num_topics).slice(piece.row);
  const SliceRows rows(p, tokens);
  WarpProduct<T, T> product;
  for (int first_feature = 0; first_feature < p.width; first_feature += kTileSize) {
    FactorPiece<T> values, grad_vectors;
    const int feature = first_feature + piece.column;
    load_vec4_rows(values, p.values, p.width, rows, tokens.real, feature, p.width);
    load_vec4_rows(grad_vectors, square.grad_vectors + topics.first * p.width, p.width, topics.in_bounds, feature,
                   p.width);
    product.template add<Depth::columns, Depth::columns>(values, grad_vectors);
  }
  ResultPiece<Float> gradient;
  product.read(gradient);
  const LanePiece<> result_piece;
  const Tile result_tokens = square.tile.slice(result_piece.row);
  store_vec4_rows(gradient, p.grad_attention + result_tokens.first * p.num_topics, p.num_topics, result_tokens.real,
                  square.first_column + result_piece.column, p.num_topics);
}

// Computes dh for each token, with zeros at padding. There is a warp for each square of 32 tokens x 32 features.
template <class T>
__global__ void __launch_bounds__(ProductShared<T>::kWarps* kWarpSize, min_resident_blocks<T>(3))
    vectors_values_backward_kernel(Problem<T> p) {
  using Float = Acc<T>;
  const TokenSquare<T> square(p, p.width);
  if (!square.tile.in_bounds) return;
  const LanePiece<Depth::columns> attention_piece;
  const LanePiece<> piece;  // This lane has the same piece of dc and of the result.
  const Tile tokens = square.tile.slice(attention_piece.row);
  const Tile result_tokens = square.tile.slice(piece.row);
  const int feature = square.first_column + piece.column;
  WarpProduct<T, Float> product;
  for (int first_topic = 0; square.tile.real && first_topic < p.num_topics; first_topic += kTileSize) {
    const Tile topics = unmasked_tile(first_topic, p.num_topics).slice(piece.row);
    FactorPiece<Float> attention;
    FactorPiece<T> grad_vectors;
    load_vec4_rows(attention, p.attention + tokens.first * p.num_topics, p.num_topics, tokens.real,
                   first_topic + attention_piece.column, p.num_topics);
    load_vec4_rows(grad_vectors, square.grad_vectors + topics.first * p.width, p.width, topics.in_bounds, feature,
                   p.width);
    product.template add<Depth::columns, Depth::rows>(attention, grad_vectors);
  }
  ResultPiece<Float> gradient;
  product.read(gradient);
  // Padding has no attention, but 0 times a NaN in dc is NaN.
#pragma unroll
  for (int i = 0; i < kSliceSize * kVecSize; ++i) {
    if (!result_tokens.is_real(i / kVecSize)) gradient[i / kVecSize][i % kVecSize] = 0;
  }
  store_vec4_rows(gradient, p.grad_tokens + result_tokens.first * p.width, p.width, result_tokens.in_bounds, feature,
                  p.width);
}

template <class Float>
struct VectorsBackwardScratch {
  Float* segment_sums;  // for `sum_by_row`
  int64_t bytes;

  VectorsBackwardScratch(const Shape& shape, void* buffer) {
    ScratchAllocator allocator(buffer);
    allocator.allocate(count_segments(shape) * shape.width, segment_sums);
    bytes = allocator.bytes();
  }
};

}  // namespace

int64_t topic_vectors_scratch_bytes(const Call& call) { return scratch_bytes<VectorsScratch>(call); }

void topic_vectors(const Call& call) {
  dispatch_dtype(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    const VectorsScratch<Acc<T>> scratch(p, p.scratch);
    const int64_t num_products = count_slots(p, kPartSize) * count_squares(p.num_topics) * count_squares(p.width);
    launch_products<T>(call, topic_vectors_kernel<T>, num_products, p, scratch.partials);
    if (!count_partials(p)) return;
    const int64_t blocks = ThreadPosition::count_blocks(p.num_documents * p.num_topics, p.width);
    launch(call, merge_vectors_kernel<T>, blocks, kTileThreads, p, scratch.partials);
  });
}

int64_t topic_vectors_backward_scratch_bytes(const Call& call) { return scratch_bytes<VectorsBackwardScratch>(call); }

void topic_vectors_backward(const Call& call) {
  dispatch_dtype(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    launch_products<T>(call, vectors_attention_backward_kernel<T>, count_slots(p) * count_squares(p.num_topics), p);
    if (!p.grad_tokens) return;
    launch_products<T>(call, vectors_values_backward_kernel<T>, count_slots(p) * count_squares(p.width), p);
    if (!p.index) return;
    const VectorsBackwardScratch<Acc<T>> scratch(p, p.scratch);
    sum_by_row(call, StoredTerm<T>{p.width, p.grad_tokens}, scratch.segment_sums, p.grad_values, /*add=*/false);
  });
}

}  // namespace tae
