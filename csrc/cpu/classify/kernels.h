// What the text classifier's bindings and kernels share. The rules of ../kernels.h hold here too. Matrices are float32.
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

struct Found {
  float logit;
  Index label;
};

// The k highest logits of one document, where label l reads row l % groups of the features.
struct Search {
  const float* weight;         // [labels, width]
  const float* bias;           // [labels]
  const std::int8_t* rounded;  // [labels, width]: each row of `weight` over its step, to the nearest whole number
  const float* steps;          // [labels]
  const float* features;       // [groups, width]
  Index labels, width, groups, k;
  int threads;
  Found* found;  // [threads, k], falling: the best of the labels that each thread has seen
};

struct ClassifierKernels {
  void (*dropout)(const Dropout&);
  void (*update_rows)(const RowUpdate&);
  void (*search)(const Search&);
};

namespace baseline { extern const ClassifierKernels classifier_kernels; }
namespace avx2 { extern const ClassifierKernels classifier_kernels; }
namespace avx512 { extern const ClassifierKernels classifier_kernels; }
namespace neon { extern const ClassifierKernels classifier_kernels; }

}  // namespace tae
