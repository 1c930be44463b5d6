// A *tile* is up to 32 consecutive tokens or rows, and is the unit of work of most blocks. A *slice* is eight of them,
// and is what one warp of such a block takes. A tile's masks are words of 32 bits, and every thread has the same.
#pragma once

#include "call.h"
#include "reduce.cuh"
#include "vec4.cuh"

namespace tae {

constexpr int kTileSize = kWarpSize;
constexpr int kSliceSize = 8;
constexpr int kTileThreads = kTileSize / kSliceSize * kWarpSize;  // A block has a warp for each slice.

// The second argument of `__launch_bounds__`. It limits a kernel's registers so that this many blocks fit on a
// multiprocessor. Kernels for doubles need more registers, and get no limit.
template <class T>
__host__ __device__ constexpr int min_resident_blocks(int blocks) {
  return std::is_same_v<T, double> ? 1 : blocks;
}

// A tile or a slice.
struct Tile {
  int64_t first;       // The number of its first token or row, counted through the whole batch.
  unsigned in_bounds;  // Bit j is set if first + j lies before the end of the document or chunk.
  unsigned real;       // Bit j is set if first + j is also a real token, or a row that a real token may use.

  __device__ bool is_in_bounds(int j) const { return in_bounds >> j & 1; }
  __device__ bool is_real(int j) const { return real >> j & 1; }

  __device__ Tile slice(int offset) const {
    return {first + offset, in_bounds >> offset & 0xffu, real >> offset & 0xffu};
  }
  __device__ Tile warp_slice() const { return slice(warp_index() * kSliceSize); }
};

// The tile that starts at `first` and stops early at `end`, in which nothing is padding.
__device__ __forceinline__ Tile unmasked_tile(int64_t first, int64_t end) {
  const unsigned in_bounds = end <= first ? 0 : end - first >= kTileSize ? kFullMask : (1u << (end - first)) - 1;
  return {first, in_bounds, in_bounds};
}

// One number for each token of a tile. A block's warps pass these to each other through shared memory.
template <class Float>
struct PerToken {
  Float at[kTileSize];
};

// Loads one column of eight rows of a matrix. Where bit j of `row_mask` is clear, nothing is read and the value is 0.
template <class Float, class RowNumbers>
__device__ __forceinline__ void load_column(Float (&values)[kSliceSize], const Float* matrix, int num_columns,
                                            const RowNumbers& rows, unsigned row_mask, int column) {
#pragma unroll
  for (int j = 0; j < kSliceSize; ++j) values[j] = row_mask >> j & 1 ? matrix[rows[j] * num_columns + column] : 0;
}

// Loads one column of a slice's own rows of a matrix, with zeros where the slice is not real.
template <class Float>
__device__ __forceinline__ void load_column(Float (&values)[kSliceSize], const Float* matrix, int num_columns,
                                            const Tile& slice, int column) {
  load_column(values, matrix + slice.first * num_columns, num_columns, ConsecutiveRows(), slice.real, column);
}

// Loads a slice's elements of a vector, with zeros where the slice is not real.
template <class Float>
__device__ __forceinline__ void load_slice(Float (&values)[kSliceSize], const Float* vector, const Tile& slice) {
  load_column(values, vector, /*num_columns=*/1, slice, /*column=*/0);
}

// Stores one column of a slice's own rows of a matrix, padding included.
template <class Float>
__device__ __forceinline__ void store_column(const Float (&values)[kSliceSize], Float* matrix, int num_columns,
                                             const Tile& slice, int column) {
  matrix += slice.first * num_columns + column;
#pragma unroll
  for (int j = 0; j < kSliceSize; ++j, matrix += num_columns) {
    if (slice.is_in_bounds(j)) *matrix = values[j];
  }
}

}  // namespace tae
