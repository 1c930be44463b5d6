// Reductions. Each has a fixed order, so results repeat bit for bit.
#pragma once

#include "numbers.cuh"

namespace tae {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kLanes; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kLanes; }

// The whole warp calls it, and every lane gets the same sum.
template <class Real>
__device__ __forceinline__ Real warp_sum(Real value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Eight sums over the warp for the price of two: lane j gets the sum of every lane's values[j % 8]. At each of the
// first three steps a lane hands half of its values to its partner, and keeps the other half. The whole warp calls it.
template <class Real>
__device__ __forceinline__ Real warp_sums(const Real (&values)[8]) {
  const auto trade = [](Real low, Real high, int distance) {
    const bool keeps_high = lane_index() & distance;
    return (keeps_high ? high : low) + __shfl_xor_sync(kAllLanes, keeps_high ? low : high, distance);
  };
  Real four[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) four[j] = trade(values[j], values[j + 4], 4);
  const Real even = trade(four[0], four[2], 2), odd = trade(four[1], four[3], 2);
  Real sum = trade(even, odd, 1);
  sum += __shfl_xor_sync(kAllLanes, sum, 8);
  return sum + __shfl_xor_sync(kAllLanes, sum, 16);
}

// Blocks that reduce the columns of a matrix: a lane has a column, and the warps share out the rows.
constexpr int kColumnWarps = 8;
constexpr int kColumnThreads = kColumnWarps * kLanes;

template <class Real>
struct ColumnExchange {
  Real partial[kColumnWarps][kLanes];
};

// The whole block calls it, and a lane gets its column's result in every warp. A lane with no column passes 0 rows.
template <class Real, class Combine, class Element>
__device__ __forceinline__ Real reduce_column(ColumnExchange<Real>& exchange, int64_t rows, Real start, Combine combine,
                                              Element element) {
  Real value = start;
#pragma unroll 4
  for (int64_t row = warp_index(); row < rows; row += kColumnWarps) value = combine(value, element(row));
  exchange.partial[warp_index()][lane_index()] = value;
  __syncthreads();  // every warp has written its part
  value = start;
#pragma unroll
  for (int warp = 0; warp < kColumnWarps; ++warp) value = combine(value, exchange.partial[warp][lane_index()]);
  __syncthreads();  // every warp has read, so the next reduction may write
  return value;
}

template <class Real, class Element>
__device__ __forceinline__ Real sum_column(ColumnExchange<Real>& exchange, int64_t rows, Element element) {
  return reduce_column(exchange, rows, Real(0), [](Real left, Real right) { return left + right; }, element);
}

}  // namespace tae
