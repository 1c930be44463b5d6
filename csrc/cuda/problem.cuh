// Turns a `Call`, whose pointers are void, into a `Problem<T>`, whose pointers have the call's dtype. Kernels take it
// as their argument `p`.
#pragma once

#include <cstring>

#include "call.h"
#include "numbers.cuh"

namespace tae {

template <class T>
struct Problem : Shape, Arrays<T, Acc<T>> {
  using Element = T;
};

template <class T>
Problem<T> make_problem(const Call& call) {
  const Arrays<void, void>& addresses = call;
  Arrays<T, Acc<T>> pointers;
  static_assert(sizeof(pointers) == sizeof(addresses), "Both structs must hold the same pointers in the same order.");
  std::memcpy(&pointers, &addresses, sizeof(pointers));
  return {call, pointers};
}

// Calls function(problem) with the `Problem<T>` of the call's dtype.
template <class Function>
void dispatch_dtype(const Call& call, Function function) {
  switch (call.dtype) {
    case Dtype::float64: return function(make_problem<double>(call));
    case Dtype::float32: return function(make_problem<float>(call));
    case Dtype::bfloat16: return function(make_problem<__nv_bfloat16>(call));
    case Dtype::float16: return function(make_problem<__half>(call));
  }
}

}  // namespace tae
