// Reductions over a warp and over a block. Each has a fixed order, so results repeat bit for bit.
#pragma once

#include "numbers.cuh"

namespace tae {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffffu;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

// The whole warp calls it, and every lane gets the same sum.
template <class Float>
__device__ __forceinline__ Float warp_sum(Float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kFullMask, value, distance);
  return value;
}

// Takes eight sums over the warp at once: lane j gets the sum of every lane's values[j % 8]. The whole warp calls it.
// In each of the first three rounds a lane sends half of its values to a partner and keeps the other half, so this
// needs 9 shuffles where eight calls of `warp_sum` need 40.
template <class Float>
__device__ __forceinline__ Float warp_sum_of_8(const Float (&values)[8]) {
  const auto keep_one_send_one = [](Float low, Float high, int distance) {
    const bool keeps_high = lane_index() & distance;
    return (keeps_high ? high : low) + __shfl_xor_sync(kFullMask, keeps_high ? low : high, distance);
  };
  Float four[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) four[j] = keep_one_send_one(values[j], values[j + 4], 4);
  const Float even = keep_one_send_one(four[0], four[2], 2);
  const Float odd = keep_one_send_one(four[1], four[3], 2);
  Float sum = keep_one_send_one(even, odd, 1);
  sum += __shfl_xor_sync(kFullMask, sum, 8);
  return sum + __shfl_xor_sync(kFullMask, sum, 16);
}

// A block of this size reduces 32 columns of a matrix. Each lane has a column, and the warps take the rows in turn.
constexpr int kReduceWarps = 8;
constexpr int kReduceThreads = kReduceWarps * kWarpSize;

template <class Value>
struct ReduceShared {
  Value partial[kReduceWarps][kWarpSize];
};

// Combines element(0) to element(num_rows - 1) of this lane's column, and returns the result in every warp. The whole
// block calls it, so a lane that has no column passes 0 rows.
template <class Value, class Combine, class Element>
__device__ __forceinline__ Value reduce_column(ReduceShared<Value>& shared, int64_t num_rows, Value identity,
                                               Combine combine, Element element) {
  Value value = identity;
#pragma unroll 4
  for (int64_t row = warp_index(); row < num_rows; row += kReduceWarps) value = combine(value, element(row));
  shared.partial[warp_index()][lane_index()] = value;
  __syncthreads();  // Every warp has written its partial result.
  value = identity;
#pragma unroll
  for (int warp = 0; warp < kReduceWarps; ++warp) value = combine(value, shared.partial[warp][lane_index()]);
  __syncthreads();  // Every warp has read the partial results, so the next reduction may overwrite them.
  return value;
}

template <class Float, class Element>
__device__ __forceinline__ Float sum_column(ReduceShared<Float>& shared, int64_t num_rows, Element element) {
  return reduce_column(shared, num_rows, Float(0), [](Float left, Float right) { return left + right; }, element);
}

}  // namespace tae
