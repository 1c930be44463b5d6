// The gate s = sigmoid(W4 relu(W5 z)), the paper's equation (5), and its derivative. z is called the summary, W5
// `gate_down`, W4 `gate_up`, and relu(W5 z) the bottleneck. A block of kReduceThreads computes one document's gate.
//
// These vectors can have any length, so they live in global memory. No other block touches them, and __syncthreads
// orders a block's global accesses as it does its shared ones.
//
// The gate has many channels and its bottleneck few units. So a warp shares each sum over the channels, and one thread
// takes each sum over the units.
#pragma once

#include "problem.cuh"
#include "reduce.cuh"

namespace tae {

// C, the length of the gate.
__host__ __device__ inline int count_channels(const Shape& shape) {
  return shape.feature_gate ? shape.width : shape.num_topics;
}

// The sum of weights[i * stride] * vector[i] for i = begin, begin + step, ... up to `end`.
template <class T>
__device__ __forceinline__ Acc<T> strided_dot(const T* weights, int64_t stride, const Acc<T>* vector, int begin,
                                              int end, int step) {
  Acc<T> sum = 0;
#pragma unroll 4
  for (int i = begin; i < end; i += step) sum += upcast(weights[i * stride]) * vector[i];
  return sum;
}

template <class Float>
__device__ __forceinline__ Float sigmoid(Float logit) {
  return 1 / (1 + exponential(-logit));
}

// Fills `bottleneck`, [G], and calls use(channel, logit) once for each channel. The whole block calls it, and must
// already see the document's summary.
template <class T, class Use>
__device__ __forceinline__ void compute_gate_logits(const Problem<T>& p, int64_t document, Acc<T>* bottleneck,
                                                    Use use) {
  const int channels = count_channels(p);
  const Acc<T>* summary = p.summary + document * channels;
  for (int unit = warp_index(); unit < p.gate_dim; unit += kReduceWarps) {
    const Acc<T> sum =
        warp_sum(strided_dot(p.gate_down + int64_t{unit} * channels, 1, summary, lane_index(), channels, kWarpSize));
    if (lane_index() == 0) bottleneck[unit] = sum < 0 ? 0 : sum;  // `fmax` would turn NaN into 0.
  }
  __syncthreads();  // Every warp has written its units of the bottleneck.
  for (int channel = threadIdx.x; channel < channels; channel += kReduceThreads) {
    use(channel, strided_dot(p.gate_up + int64_t{channel} * p.gate_dim, 1, bottleneck, 0, p.gate_dim, 1));
  }
}

// The arrays that `gate_backward` writes.
template <class Float>
struct GateGradients {
  Float *bottleneck, *grad_bottleneck;       // [B, G]
  Float *gate, *grad_logits, *grad_summary;  // [B, C]
};

// Fills the document's row of each array in `out`. grad_gate(channel) gives the gate's gradient. The whole block calls
// it, and thread c % kReduceThreads writes channel c.
template <class T, class GradGate>
__device__ __forceinline__ void gate_backward(const Problem<T>& p, int64_t document, const GateGradients<Acc<T>>& out,
                                              GradGate grad_gate) {
  using Float = Acc<T>;
  const int channels = count_channels(p);
  Float* bottleneck = out.bottleneck + document * p.gate_dim;
  Float* grad_bottleneck = out.grad_bottleneck + document * p.gate_dim;
  Float* grad_logits = out.grad_logits + document * channels;
  compute_gate_logits(p, document, bottleneck, [&](int channel, Float logit) {
    const Float gate = sigmoid(logit);
    out.gate[document * channels + channel] = gate;
    grad_logits[channel] = grad_gate(channel) * gate * sigmoid(-logit);  // 1 - gate would cancel for a gate near 1.
  });
  __syncthreads();  // Every thread has written its channels of grad_logits.
  for (int unit = warp_index(); unit < p.gate_dim; unit += kReduceWarps) {
    const Float sum =
        warp_sum(strided_dot(p.gate_up + unit, p.gate_dim, grad_logits, lane_index(), channels, kWarpSize));
    if (lane_index() == 0) grad_bottleneck[unit] = bottleneck[unit] <= 0 ? 0 : sum;
  }
  __syncthreads();  // Every warp has written its units of grad_bottleneck.
  for (int channel = threadIdx.x; channel < channels; channel += kReduceThreads) {
    const int64_t element = document * channels + channel;
    out.grad_summary[element] = strided_dot(p.gate_down + channel, channels, grad_bottleneck, 0, p.gate_dim, 1) +
                                (p.grad_summary ? p.grad_summary[element] : 0);
  }
}

}  // namespace tae
