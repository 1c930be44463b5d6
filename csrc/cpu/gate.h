// Equation (5), s = sigmoid(W4 relu(W5 z)), and its backward, for one document.
#pragma once

#include "exponential.h"
#include "tokens.h"

namespace tae::TAE_INSTRUCTION_SET {

// Fills `bottleneck`, and calls use(at, logits) for each vector of the gate's `size` logits.
template <class T, class Use>
TAE_INLINE void with_logits(const Gate& gate, const T* summary, Index size, T* bottleneck, const Use& use) {
  for (Index unit = 0; unit < gate.gate_dim; ++unit)
    bottleneck[unit] = max(dot(static_cast<const T*>(gate.gate_down) + unit * size, summary, size), T(0));
  for (Index first = 0; first < size; first += lanes<T>) {
    Vec<T> logits[lanes<T>] = {};
    for (Index lane = 0; lane < min(lanes<T>, size - first); ++lane) {
      const T* row = static_cast<const T*>(gate.gate_up) + (first + lane) * gate.gate_dim;
      along<T>(gate.gate_dim, [&](Index at, Index count) {
        logits[lane] += load(row + at, count) * load(bottleneck + at, count);
      });
    }
    use(first, sum_each<T>(logits));
  }
}

// Writes the gate's `size` values for this summary. `values` must have room for whole vectors.
template <class T>
void compute_gate(const Gate& gate, const T* summary, Index size, T* bottleneck, Vec<T>* values) {
  with_logits(gate, summary, size, bottleneck, [=](Index at, Vec<T> logits) {
    values[at / lanes<T>] = sigmoid<T>(logits);
  });
}

// One vector of the product of x and a matrix of [rows, columns], starting at column `at`.
template <class T>
TAE_INLINE Vec<T> combine_rows(const T* x, const void* matrix, Index rows, Index columns, Index at) {
  const T* const first = static_cast<const T*>(matrix) + at;
  const auto term = [=](Index row) { return x[row] * load(first + row * columns, columns - at); };
  Vec<T> totals[4] = {};  // With one sum, each addition would wait for the last.
  Index row = 0;
  for (; row + 4 <= rows; row += 4) {
    TAE_UNROLL
    for (int i = 0; i < 4; ++i) totals[i] += term(row + i);
  }
  for (; row < rows; ++row) totals[0] += term(row);
  return (totals[0] + totals[1]) + (totals[2] + totals[3]);
}

// The backward of `compute_gate` for one document. On entry `gradients.grad_logits` holds the gradient of the gate's
// values. It fills the document's rows of `gradients`, and of `upstream.gate` and `upstream.grad_summary`.
template <class T>
void gate_network_backward(const Gate& gate, const GateGradients& gradients, const Upstream& upstream, Index size,
                     Index document) {
  const Index units = gate.gate_dim;
  T* const bottleneck = static_cast<T*>(gradients.bottleneck) + document * units;
  T* const grad_bottleneck = static_cast<T*>(gradients.grad_bottleneck) + document * units;
  T* const grad_logits = static_cast<T*>(gradients.grad_logits) + document * size;
  const T* const summary = static_cast<const T*>(gradients.summary) + document * size;
  with_logits(gate, summary, size, bottleneck, [&](Index at, Vec<T> logits) {
    const Vec<T> values = sigmoid<T>(logits);
    store(static_cast<T*>(upstream.gate) + document * size + at, values, size - at);
    store(grad_logits + at, load(grad_logits + at, size - at) * values * (1 - values), size - at);
  });
  for (Index at = 0; at < units; at += lanes<T>) {
    const Vec<T> gradient = combine_rows(grad_logits, gate.gate_up, size, units, at);
    store(grad_bottleneck + at, load(bottleneck + at, units - at) <= 0 ? Vec<T>{} : gradient, units - at);
  }
  for (Index at = 0; at < size; at += lanes<T>) {
    Vec<T> gradient = combine_rows(grad_bottleneck, gate.gate_down, units, size, at);
    if (gradients.grad_summary)
      gradient += load(static_cast<const T*>(gradients.grad_summary) + document * size + at, size - at);
    store(static_cast<T*>(upstream.grad_summary) + document * size + at, gradient, size - at);
  }
}

}  // namespace tae::TAE_INSTRUCTION_SET
