// The arguments of the two kernels that speed up the classifier's training. Matrices are float32. The rules at the head
// of ../kernels.h hold here too.
#pragma once

#include "../kernels.h"

namespace tae {

// target = source / (1 - rate), or 0 with probability `rate`. A number's fate depends on the seed and its place alone.
struct Dropout {
  const float* source;
  float* target;
  Index count;
  double rate;
  std::uint64_t seed;
  int threads;
};

// A term adds `weight` times row `source` of one matrix to row `row` of another.
struct Term {
  std::uint32_t row, source;
  float weight;
};

// Without `squares`, each row's terms are added to `target`. With them, their sum is a gradient for a step of Adagrad.
struct RowUpdate {
  const Term* terms;    // sorted by row
  const Index* starts;  // [distinct + 1]: where each row's terms begin
  Index distinct, width;
  const float* matrix;
  float* target;
  float* squares;  // for each row of `target`, the sum of its gradients' mean squares
  float rate, epsilon;
  int threads;
};

struct ClassifierKernels {
  void (*dropout)(const Dropout&);
  void (*update_rows)(const RowUpdate&);
};

namespace baseline { extern const ClassifierKernels classifier_kernels; }
namespace avx2 { extern const ClassifierKernels classifier_kernels; }
namespace avx512 { extern const ClassifierKernels classifier_kernels; }
namespace neon { extern const ClassifierKernels classifier_kernels; }

}  // namespace tae
