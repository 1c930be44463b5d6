// The only device code that knows padded, packed and indexed input apart. Offsets and index have been checked.
//
// Pooling cuts each document into tiles of its own. The host does not know how many a packed document has, so a tile
// gets a *slot*: document b has the slots from offsets[b] / 32 + b on. Up to the next document's that is
// offsets[b + 1] / 32 - offsets[b] / 32 + 1 slots, which is enough, and the whole batch has T / 32 + B. A kernel over
// tiles launches a block for each slot, and the block of a spare slot returns at once. Slots of another
// `span` than 32 tokens are given out alike.
#pragma once

#include "call.h"
#include "tile.cuh"

namespace tae {

__device__ __forceinline__ int64_t read_integer(const void* array, bool is_long, int64_t at) {
  return is_long ? static_cast<const int64_t*>(array)[at] : static_cast<const std::int32_t*>(array)[at];
}

__device__ __forceinline__ int64_t first_token(const Layout& layout, int64_t document) {
  return layout.offsets ? read_integer(layout.offsets, layout.long_offsets, document) : document * layout.length;
}

__device__ __forceinline__ int64_t row_of(const Layout& layout, int64_t token) {
  return layout.index ? read_integer(layout.index, layout.long_index, token) : token;
}

__host__ __device__ inline int64_t count_slots(const Layout& layout, int span = kTile) {
  return layout.offsets ? layout.tokens / span + layout.documents : layout.documents * ceil_div(layout.length, span);
}

__device__ __forceinline__ int64_t first_slot_of(const Layout& layout, int64_t document, int span) {
  return layout.offsets ? first_token(layout, document) / span + document : document * ceil_div(layout.length, span);
}

struct Document {
  int64_t number, first, end;  // it has the tokens from `first` up to `end`
  int64_t first_slot;

  __device__ __forceinline__ Document(const Layout& layout, int64_t number, int span = kTile)
      : number(number),
        first(first_token(layout, number)),
        end(first_token(layout, number + 1)),
        first_slot(first_slot_of(layout, number, span)) {}

  __device__ int64_t tiles() const { return ceil_div(end - first, kTile); }
};

// The document that has this slot: the last whose first slot is not past it. First slots rise strictly from 0.
// The softmax launches a block for each slot of 32 tokens, so a batch that has come this far has under 2^31.
__device__ __forceinline__ Document slot_document(const Layout& layout, int64_t slot, int span = kTile) {
  if (!layout.offsets) {
    return {layout, static_cast<unsigned>(slot) / static_cast<unsigned>(ceil_div(layout.length, span)), span};
  }
  int64_t low = 0, high = layout.documents;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (first_slot_of(layout, middle, span) <= slot ? low : high) = middle;
  }
  return {layout, low, span};
}

__device__ __forceinline__ Document block_document(const Layout& layout) { return slot_document(layout, blockIdx.x); }

// The tokens from `first` on, of a document that ends at `end`. The whole warp calls it.
__device__ __forceinline__ Tile token_tile(const Layout& layout, int64_t first, int64_t end) {
  Tile tile = full_tile(first, end);
  if (layout.real) {
    tile.real = __ballot_sync(kAllLanes, tile.is_present(lane_index()) && layout.real[first + lane_index()]);
  }
  return tile;
}

// The same in every warp of the block. In a spare slot nothing is present.
__device__ __forceinline__ Tile block_tile(const Layout& layout, const Document& document) {
  return token_tile(layout, document.first + (blockIdx.x - document.first_slot) * kTile, document.end);
}

// The rows of eight tokens. The index is read for real tokens only.
struct TokenRows {
  int64_t at[kWarpTokens];

  __device__ TokenRows(const Layout& layout, const Tile& part) {
#pragma unroll
    for (int j = 0; j < kWarpTokens; ++j) at[j] = part.first + j;
    if (!layout.index) return;
#pragma unroll
    for (int j = 0; j < kWarpTokens; ++j) at[j] = part.is_real(j) ? row_of(layout, part.first + j) : 0;
  }

  __device__ int64_t operator[](int j) const { return at[j]; }
};

// Whether a real token uses the row. A forward has no inverse of the index and takes every row for used: the score of
// an unused row may be NaN, but no token reads it.
__device__ __forceinline__ bool is_used(const Layout& layout, int64_t row) {
  return layout.real ? layout.real[row] : !layout.starts || layout.starts[row] < layout.starts[row + 1];
}

// The rows of the call's chunk from its row `offset` on. The whole warp calls it.
__device__ __forceinline__ Tile row_tile(const Shape& shape, int64_t offset) {
  Tile tile = full_tile(shape.first_row + offset, shape.first_row + shape.chunk_rows);
  if (shape.real || shape.starts) {
    tile.real = __ballot_sync(kAllLanes, tile.is_present(lane_index()) && is_used(shape, tile.first + lane_index()));
  }
  return tile;
}

}  // namespace tae
