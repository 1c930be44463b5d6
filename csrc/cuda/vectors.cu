// Equation (3), the topic vectors, and its derivative: three matrix products for each document.
//
//   c_i = sum_j alpha_ij h_j        dalpha_ij = dc_i . h_j        dh_j = sum_i alpha_ij dc_i
#include "problem.cuh"
#include "product.cuh"
#include "rows.cuh"
#include "scratch.cuh"

namespace tae {
namespace {

// The forward cuts a document into *parts* of so many tokens, which get slots as tiles do. Only a document of several
// parts needs partial sums. It crosses k >= 1 multiples of kSpan and has at most 2k parts, so the places from
// 2 (first / kSpan) on are its own.
constexpr int kSpan = 512;

inline int64_t count_partials(const Layout& layout) {
  return layout.offsets || layout.length > kSpan ? layout.tokens / kSpan * 2 : 0;
}

__device__ __forceinline__ int64_t first_partial(const Document& document) { return document.first / kSpan * 2; }

__device__ __forceinline__ int64_t count_parts(const Document& document) {
  return document.end == document.first ? 1 : ceil_div(document.end - document.first, kSpan);  // zeros take a part too
}

template <class Real>
struct VectorsScratch {
  Real* partials;  // [count_partials, N, D]
  int64_t bytes;

  VectorsScratch(const Shape& shape, void* allocation) {
    ScratchCutter cutter(allocation);
    cutter.cut(count_partials(shape) * shape.topics * shape.width, partials);
    bytes = cutter.bytes();
  }
};

__host__ __device__ inline int count_squares(int size) { return static_cast<int>(ceil_div(size, kTile)); }

// A warp for each part of a document and 32 topics x 32 features.
template <class T>
__global__ void __launch_bounds__(ProductShared<T>::kWarps* kLanes, resident_blocks<T>(3))
    topic_vectors_kernel(Problem<T> p, Wide<T>* partials) {
  using Real = Wide<T>;
  const int across = count_squares(p.width), squares = across * count_squares(p.topics);
  const int64_t slot = product_number<T>() / squares;
  if (slot >= count_slots(p, kSpan)) return;  // the whole warp, as every return in this file
  const int square = static_cast<int>(product_number<T>() - slot * squares);
  const int first_topic = square / across * kTile, first_column = square % across * kTile;
  const Document document = slot_document(p, slot, kSpan);
  const int64_t part = slot - document.first_slot, begin = document.first + part * kSpan;
  if (part >= count_parts(document)) return;

  const Piece<> piece;
  const int column = first_column + piece.column;
  Product<T, Real> product;
  for (int64_t first = begin; first < begin + kSpan && first < document.end; first += kTile) {
    const Tile tile = token_tile(p, first, document.end), own = tile.part(piece.row);
    if (!tile.real) continue;
    FactorPiece<Real> attention;
    FactorPiece<T> values;
    const TokenRows rows(p, own);
    load_quads(attention, p.attention + own.first * p.topics, p.topics, own.real, first_topic + piece.column, p.topics);
    load_quads(values, p.values, p.width, rows, own.real, column, p.width);
    product.template add<Depth::down, Depth::down>(attention, values);
  }
  ResultPiece<Real> vectors;
  product.read(vectors);
  const Tile topics = full_tile(first_topic, p.topics).part(piece.row);
  const auto store = [&](auto* array, int64_t place) {
    store_quads(vectors, array + (place * p.topics + topics.first) * p.width, p.width, topics.present, column, p.width);
  };
  if (count_parts(document) == 1) {
    store(p.vectors, document.number);
  } else {
    store(partials, first_partial(document) + part);
  }
}

// A thread for each quad of the topic vectors. It adds up the parts, in their order, where there are several.
template <class T>
__global__ void __launch_bounds__(kTileThreads) merge_vectors_kernel(Problem<T> p, const Wide<T>* partials) {
  const Place place(p.width);
  if (place.row >= p.documents * p.topics) return;
  const Document document(p, place.row / p.topics);
  if (count_parts(document) == 1) return;
  const int64_t topic = place.row - document.number * p.topics;
  Quad<Wide<T>> sum = {};
  add_range(sum, first_partial(document), first_partial(document) + count_parts(document), [&](int64_t partial) {
    return load_quad(partials + (partial * p.topics + topic) * p.width, place.column, p.width);
  });
  store_quad(sum, p.vectors + place.row * p.width, place.column, p.width);
}

// What a warp of the backward has: a tile's tokens, and 32 of the `size` columns of a matrix with a row for each token.
template <class T>
struct TokenSquare {
  Tile tile = {};  // nothing is present for a spare warp
  int first_column = 0;
  const T* grad_vectors = nullptr;  // of the tile's document

  __device__ TokenSquare(const Problem<T>& p, int size) {
    const int64_t slot = product_number<T>() / count_squares(size);
    if (slot >= count_slots(p)) return;
    const Document document = slot_document(p, slot);
    tile = token_tile(p, document.first + (slot - document.first_slot) * kTile, document.end);
    first_column = static_cast<int>(product_number<T>() - slot * count_squares(size)) * kTile;
    grad_vectors = p.grad_vectors + document.number * p.topics * p.width;
  }
};

// dalpha, for 32 topics.
template <class T>
__global__ void __launch_bounds__(ProductShared<T>::kWarps* kLanes, resident_blocks<T>(3))
    vectors_attention_backward_kernel(Problem<T> p) {
  using Real = Wide<T>;
  const TokenSquare<T> square(p, p.topics);
  if (!square.tile.real) return;
  const Piece<Depth::across> piece;
  const Tile tokens = square.tile.part(piece.row), topics = full_tile(square.first_column, p.topics).part(piece.row);
  const TokenRows rows(p, tokens);
  Product<T, T> product;
  for (int first_column = 0; first_column < p.width; first_column += kTile) {
    FactorPiece<T> values, grad_vectors;
    const int column = first_column + piece.column;
    load_quads(values, p.values, p.width, rows, tokens.real, column, p.width);
    load_quads(grad_vectors, square.grad_vectors + topics.first * p.width, p.width, topics.present, column, p.width);
    product.template add<Depth::across, Depth::across>(values, grad_vectors);
  }
  ResultPiece<Real> gradient;
  product.read(gradient);
  const Piece<> result;
  const Tile own = square.tile.part(result.row);
  store_quads(gradient, p.grad_attention + own.first * p.topics, p.topics, own.real,
              square.first_column + result.column, p.topics);
}

// dh by token, for 32 features, and 0 at padding.
template <class T>
__global__ void __launch_bounds__(ProductShared<T>::kWarps* kLanes, resident_blocks<T>(3))
    vectors_values_backward_kernel(Problem<T> p) {
  using Real = Wide<T>;
  const TokenSquare<T> square(p, p.width);
  if (!square.tile.present) return;
  const Piece<Depth::across> left;
  const Piece<> piece;
  const Tile tokens = square.tile.part(left.row), own = square.tile.part(piece.row);
  const int column = square.first_column + piece.column;
  Product<T, Real> product;
  for (int first_topic = 0; square.tile.real && first_topic < p.topics; first_topic += kTile) {
    const Tile topics = full_tile(first_topic, p.topics).part(piece.row);
    FactorPiece<Real> attention;
    FactorPiece<T> grad_vectors;
    load_quads(attention, p.attention + tokens.first * p.topics, p.topics, tokens.real, first_topic + left.column,
               p.topics);
    load_quads(grad_vectors, square.grad_vectors + topics.first * p.width, p.width, topics.present, column, p.width);
    product.template add<Depth::across, Depth::down>(attention, grad_vectors);
  }
  ResultPiece<Real> gradient;
  product.read(gradient);
#pragma unroll
  for (int at = 0; at < kWarpTokens * kQuad; ++at) {  // dc may hold a NaN, which a 0 of the attention passes on
    if (!own.is_real(at / kQuad)) gradient[at / kQuad][at % kQuad] = 0;
  }
  store_quads(gradient, p.grad_tokens + own.first * p.width, p.width, own.present, column, p.width);
}

template <class Real>
struct VectorsBackwardScratch {
  Real* stretches;  // of rows.cuh
  int64_t bytes;

  VectorsBackwardScratch(const Shape& shape, void* allocation) {
    ScratchCutter cutter(allocation);
    cutter.cut(count_stretches(shape) * shape.width, stretches);
    bytes = cutter.bytes();
  }
};

}  // namespace

int64_t topic_vectors_scratch_bytes(const Call& call) { return scratch_bytes<VectorsScratch>(call); }

void topic_vectors(const Call& call) {
  with_problem(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    const VectorsScratch<Wide<T>> scratch(p, p.scratch);
    const int64_t products = count_slots(p, kSpan) * count_squares(p.topics) * count_squares(p.width);
    launch_products<T>(call, topic_vectors_kernel<T>, products, p, scratch.partials);
    if (!count_partials(p)) return;
    launch(call, merge_vectors_kernel<T>, Place::blocks(p.documents * p.topics, p.width), kTileThreads, p,
           scratch.partials);
  });
}

int64_t topic_vectors_backward_scratch_bytes(const Call& call) { return scratch_bytes<VectorsBackwardScratch>(call); }

void topic_vectors_backward(const Call& call) {
  with_problem(call, [&](auto p) {
    using T = typename decltype(p)::Element;
    launch_products<T>(call, vectors_attention_backward_kernel<T>, count_slots(p) * count_squares(p.topics), p);
    if (!p.grad_tokens) return;
    launch_products<T>(call, vectors_values_backward_kernel<T>, count_slots(p) * count_squares(p.width), p);
    if (!p.index) return;
    const VectorsBackwardScratch<Wide<T>> scratch(p, p.scratch);
    sum_by_row(call, ByToken<T>{p.width, p.grad_tokens}, scratch.stretches, p.grad_values, /* add */ false);
  });
}

}  // namespace tae
