// A tile is up to 32 consecutive tokens or rows: the unit of work of most blocks. Its mask is one word, the same in
// every thread.
#pragma once

#include "call.h"
#include "quads.cuh"
#include "reduce.cuh"

namespace tae {

constexpr int kTile = kLanes;
constexpr int kWarpTokens = 8;  // where a tile's warps share out its tokens
constexpr int kTileThreads = kTile / kWarpTokens * kLanes;

// For `__launch_bounds__`: leaves a kernel few enough registers for so many blocks to share a multiprocessor.
template <class T>
__host__ __device__ constexpr int resident_blocks(int blocks) {
  return std::is_same_v<T, double> ? 1 : blocks;
}

struct Tile {
  int64_t first;     // counted through the batch
  unsigned present;  // bit j: first + j lies before the end
  unsigned real;     // bit j: it is also a real token, or a row that one may use

  __device__ bool is_present(int j) const { return present >> j & 1; }
  __device__ bool is_real(int j) const { return real >> j & 1; }

  // The eight from `offset` on.
  __device__ Tile part(int offset) const { return {first + offset, present >> offset & 0xffu, real >> offset & 0xffu}; }
  __device__ Tile warp_part() const { return part(warp_index() * kWarpTokens); }
};

// From `first` on, as many of 32 as lie before `end`, all of them real.
__device__ __forceinline__ Tile full_tile(int64_t first, int64_t end) {
  const unsigned present = end <= first ? 0 : end - first >= kTile ? kAllLanes : (1u << (end - first)) - 1;
  return {first, present, present};
}

// In shared memory: how the warps of a tile pass on one number for each token.
template <class Real>
struct TokenValues {
  Real at[kTile];
};

// One topic's entries in eight rows of a matrix with N columns. Where bit j of `wanted` is clear nothing is read, and
// the value is 0.
template <class Real, class RowNumbers>
__device__ __forceinline__ void load_topic(Real (&values)[kWarpTokens], const Real* matrix, int topics,
                                           const RowNumbers& rows, unsigned wanted, int topic) {
#pragma unroll
  for (int j = 0; j < kWarpTokens; ++j) values[j] = wanted >> j & 1 ? matrix[rows[j] * topics + topic] : 0;
}

template <class Real>
__device__ __forceinline__ void load_topic(Real (&values)[kWarpTokens], const Real* matrix, int topics,
                                           const Tile& part, int topic) {
  load_topic(values, matrix + part.first * topics, topics, Consecutive(), part.real, topic);
}

// The reverse, which writes the padding too.
template <class Real>
__device__ __forceinline__ void store_topic(const Real (&values)[kWarpTokens], Real* matrix, int topics,
                                            const Tile& part, int topic) {
  matrix += part.first * topics + topic;
#pragma unroll
  for (int j = 0; j < kWarpTokens; ++j, matrix += topics) {
    if (part.is_present(j)) *matrix = values[j];
  }
}

}  // namespace tae
