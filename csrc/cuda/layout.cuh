// Tells a block which tokens it has, and which rows they use, for padded, packed and indexed input alike. The offsets
// and the index have been checked by check.cu.
//
// Pooling cuts each document into tiles of 32 tokens, with a block for each. A block's number is its *slot*. The host
// does not know how long packed documents are, so it launches T / 32 + B slots, and document b owns those from
// offsets[b] / 32 + b on. That gives it offsets[b + 1] / 32 - offsets[b] / 32 + 1 slots, which is always enough. A
// block whose slot is spare returns at once. A `slot_size` other than 32 works in the same way.
#pragma once

#include "call.h"
#include "tile.cuh"

namespace tae {

__device__ __forceinline__ int64_t read_integer(const void* array, bool is_int64, int64_t i) {
  return is_int64 ? static_cast<const int64_t*>(array)[i] : static_cast<const std::int32_t*>(array)[i];
}

__device__ __forceinline__ int64_t first_token_of(const Layout& layout, int64_t document) {
  return layout.offsets ? read_integer(layout.offsets, layout.offsets_are_int64, document)
                        : document * layout.padded_length;
}

__device__ __forceinline__ int64_t row_of(const Layout& layout, int64_t token) {
  return layout.index ? read_integer(layout.index, layout.index_is_int64, token) : token;
}

__host__ __device__ inline int64_t count_slots(const Layout& layout, int slot_size = kTileSize) {
  return layout.offsets ? layout.num_tokens / slot_size + layout.num_documents
                        : layout.num_documents * ceil_div(layout.padded_length, slot_size);
}

__device__ __forceinline__ int64_t first_slot_of(const Layout& layout, int64_t document, int slot_size) {
  return layout.offsets ? first_token_of(layout, document) / slot_size + document
                        : document * ceil_div(layout.padded_length, slot_size);
}

struct Document {
  int64_t id;          // its place in the batch
  int64_t begin, end;  // It has the tokens from `begin` up to `end`.
  int64_t first_slot;

  __device__ __forceinline__ Document(const Layout& layout, int64_t id, int slot_size = kTileSize)
      : id(id),
        begin(first_token_of(layout, id)),
        end(first_token_of(layout, id + 1)),
        first_slot(first_slot_of(layout, id, slot_size)) {}

  __device__ int64_t num_tiles() const { return ceil_div(end - begin, kTileSize); }
};

// The document that owns a slot. First slots rise strictly from 0, so it is the last whose first slot is not past it.
__device__ __forceinline__ Document find_document(const Layout& layout, int64_t slot, int slot_size = kTileSize) {
  if (!layout.offsets) {
    // Slots fit in 32 bits, since `pool` launches a block for each, and `launch` refuses 2^31 blocks.
    const unsigned id = static_cast<unsigned>(slot) / static_cast<unsigned>(ceil_div(layout.padded_length, slot_size));
    return {layout, id, slot_size};
  }
  int64_t low = 0, high = layout.num_documents;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (first_slot_of(layout, middle, slot_size) <= slot ? low : high) = middle;
  }
  return {layout, low, slot_size};
}

// This block's document, in a launch with a block for each slot.
__device__ __forceinline__ Document block_document(const Layout& layout) { return find_document(layout, blockIdx.x); }

// The tile that starts at the token `first`, in a document that stops at `end`. The whole warp calls it.
__device__ __forceinline__ Tile token_tile(const Layout& layout, int64_t first, int64_t end) {
  Tile tile = unmasked_tile(first, end);
  if (layout.real) {
    tile.real = __ballot_sync(kFullMask, tile.is_in_bounds(lane_index()) && layout.real[first + lane_index()]);
  }
  return tile;
}

// This block's tile, which is the same in all its warps. In a spare slot no token is in bounds.
__device__ __forceinline__ Tile block_tile(const Layout& layout, const Document& document) {
  return token_tile(layout, document.begin + (blockIdx.x - document.first_slot) * kTileSize, document.end);
}

// The rows that the eight tokens of a slice use. The index is read for real tokens only.
struct SliceRows {
  int64_t rows[kSliceSize];

  __device__ SliceRows(const Layout& layout, const Tile& slice) {
#pragma unroll
    for (int j = 0; j < kSliceSize; ++j) rows[j] = slice.first + j;
    if (!layout.index) return;
#pragma unroll
    for (int j = 0; j < kSliceSize; ++j) rows[j] = slice.is_real(j) ? row_of(layout, slice.first + j) : 0;
  }

  __device__ int64_t operator[](int j) const { return rows[j]; }
};

// Whether a real token uses the row. A forward has no inverse of the index, so it counts every indexed row as used.
// The score of an unused row may then be NaN, but no token reads it.
__device__ __forceinline__ bool is_used(const Layout& layout, int64_t row) {
  return layout.real ? layout.real[row] : !layout.starts || layout.starts[row] < layout.starts[row + 1];
}

// The tile of rows that starts `row_in_chunk` rows into the call's chunk. The whole warp calls it.
__device__ __forceinline__ Tile row_tile(const Shape& shape, int64_t row_in_chunk) {
  Tile tile = unmasked_tile(shape.chunk_begin + row_in_chunk, shape.chunk_begin + shape.chunk_rows);
  if (shape.real || shape.starts) {
    tile.real = __ballot_sync(kFullMask, tile.is_in_bounds(lane_index()) && is_used(shape, tile.first + lane_index()));
  }
  return tile;
}

}  // namespace tae
