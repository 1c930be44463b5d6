// Decides which rows' keys are accurate enough when they are multiplied as integers.
#pragma once

#include "factors.h"

namespace tae::TAE_INSTRUCTION_SET {

// Whether rounding these numbers to TF32 would leave them as they are.
inline bool exact_in_tf32(const float* numbers, Index count) {
  for (Index at = 0; at < count; ++at) {
    std::uint32_t bits;
    std::memcpy(&bits, numbers + at, sizeof(bits));
    if (bits & 0x1fff) return false;
  }
  return true;
}

// The rounding error of the keys, which is known in advance from the steps.
//
// It is about the same in all of a row's keys, however small some of them are, whereas a float's error shrinks with the
// number. That matters where most keys saturate the tanh, so that only the small ones have a gradient, and where a
// key's terms cancel. So a row keeps its integer product only if the error is within one epsilon, both absolutely and
// relative to its mean key. Rows that are infinite or NaN fail that test too.
class KeyErrors {
  const IntegerProduct& product;
  const float epsilon;
  const Scratch<float> largest_steps{product.panels(), 1}, mean_steps{product.panels(), 1};  // of each panel's columns

  // The error of keys with these steps, from the rounding of one row, in epsilons.
  float error(const Scratch<float>& column_steps, int thread, Index row) const {
    float variance = 0;
    for (Index index = 0; index < product.panels(); ++index) {
      const float part = error_in_steps / epsilon * *column_steps.scalars(index) * product.steps(thread, index)[row];
      variance += part * part;
    }
    return __builtin_sqrtf(variance);
  }

 public:
  // TF32 has the epsilon of float16.
  KeyErrors(const IntegerProduct& product, Dtype dtype)
      : product(product), epsilon(dtype == Dtype::bfloat16 ? 0x1p-7f : 0x1p-10f) {
    for (Index index = 0; index < product.panels(); ++index) {
      const Panel<Pair> panel = product.panel(index);
      const float* const steps = reinterpret_cast<const float*>(panel.steps);
      float largest = 0;
      for (Index column = 0; column < panel.columns; ++column) largest = max(largest, steps[column]);
      *largest_steps.scalars(index) = largest;
      *mean_steps.scalars(index) = mean(steps, panel.columns);
    }
  }

  bool small_absolutely(int thread, Index row) const { return error(largest_steps, thread, row) <= 1; }

  bool small_beside(const float* keys, Index columns, int thread, Index row) const {
    Floats total{};
    along<float>(columns, [&](Index at, Index count) { total += abs<float>(load(keys + at, count)); });
    return error(mean_steps, thread, row) * columns <= sum<float>(total);
  }
};

}  // namespace tae::TAE_INSTRUCTION_SET
