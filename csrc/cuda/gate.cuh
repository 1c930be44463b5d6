// Equation (5) for one document, and its derivative, by a block of kColumnThreads.
//
// The vectors are of any length, so they live in global memory. No other block touches them, and __syncthreads orders
// a block's global accesses as it does its shared ones.
#pragma once

#include "problem.cuh"
#include "reduce.cuh"

namespace tae {

// C, the length of the gate.
__host__ __device__ inline int count_channels(const Shape& shape) {
  return shape.feature_gate ? shape.width : shape.topics;
}

// Products with the long side of a gate matrix take a warp; those with the short side take a thread.
template <class T>
__device__ __forceinline__ Wide<T> dot(const T* weights, int64_t stride, const Wide<T>* vector, int start, int end,
                                       int step) {
  Wide<T> sum = 0;
#pragma unroll 4
  for (int index = start; index < end; index += step) sum += widen(weights[index * stride]) * vector[index];
  return sum;
}

template <class Real>
__device__ __forceinline__ Real sigmoid(Real logit) {
  return 1 / (1 + exponential(-logit));
}

// Fills `bottleneck`, [G], and calls use(channel, logit) once for each channel. The summary must be visible already.
template <class T, class Use>
__device__ __forceinline__ void excite(const Problem<T>& p, int64_t document, Wide<T>* bottleneck, Use use) {
  const int channels = count_channels(p);
  const Wide<T>* summary = p.summary + document * channels;
  for (int unit = warp_index(); unit < p.gate_dim; unit += kColumnWarps) {
    const Wide<T> sum =
        warp_sum(dot(p.gate_down + int64_t{unit} * channels, 1, summary, lane_index(), channels, kLanes));
    if (lane_index() == 0) bottleneck[unit] = sum < 0 ? 0 : sum;  // keeps a NaN
  }
  __syncthreads();  // every warp has written its units of the bottleneck
  for (int channel = threadIdx.x; channel < channels; channel += kColumnThreads) {
    use(channel, dot(p.gate_up + int64_t{channel} * p.gate_dim, 1, bottleneck, 0, p.gate_dim, 1));
  }
}

template <class Real>
struct GateGradients {
  Real *bottleneck, *grad_bottleneck;       // [B, G]
  Real *gate, *grad_logits, *grad_summary;  // [B, C]
};

// Fills the document's row of each array, given grad_gate(channel). Channel c is written by thread c % kColumnThreads.
template <class T, class GradGate>
__device__ __forceinline__ void excite_backward(const Problem<T>& p, int64_t document,
                                                const GateGradients<Wide<T>>& out, GradGate grad_gate) {
  using Real = Wide<T>;
  const int channels = count_channels(p);
  Real* bottleneck = out.bottleneck + document * p.gate_dim;
  Real* grad_bottleneck = out.grad_bottleneck + document * p.gate_dim;
  Real* grad_logits = out.grad_logits + document * channels;
  excite(p, document, bottleneck, [&](int channel, Real logit) {
    const Real gate = sigmoid(logit);
    out.gate[document * channels + channel] = gate;
    grad_logits[channel] = grad_gate(channel) * gate * sigmoid(-logit);  // 1 - gate would cancel
  });
  __syncthreads();  // every thread has written its channels of grad_logits
  for (int unit = warp_index(); unit < p.gate_dim; unit += kColumnWarps) {
    const Real sum = warp_sum(dot(p.gate_up + unit, p.gate_dim, grad_logits, lane_index(), channels, kLanes));
    if (lane_index() == 0) grad_bottleneck[unit] = bottleneck[unit] <= 0 ? 0 : sum;
  }
  __syncthreads();  // every warp has written its units of grad_bottleneck
  for (int channel = threadIdx.x; channel < channels; channel += kColumnThreads) {
    const int64_t at = document * channels + channel;
    out.grad_summary[at] = dot(p.gate_down + channel, channels, grad_bottleneck, 0, p.gate_dim, 1) +
                           (p.grad_summary ? p.grad_summary[at] : 0);
  }
}

}  // namespace tae
