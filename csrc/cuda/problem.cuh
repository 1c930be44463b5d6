// A call as its kernels see it, with typed pointers.
#pragma once

#include <cstring>

#include "call.h"
#include "numbers.cuh"

namespace tae {

template <class T>
struct Problem : Shape, Arrays<T, Wide<T>> {
  using Element = T;
};

template <class T>
Problem<T> typed(const Call& call) {
  const Arrays<void, void>& addresses = call;
  Arrays<T, Wide<T>> pointers;
  static_assert(sizeof(pointers) == sizeof(addresses), "the same pointers in the same order");
  std::memcpy(&pointers, &addresses, sizeof(pointers));
  return {call, pointers};
}

template <class Function>
void with_problem(const Call& call, Function function) {
  switch (call.dtype) {
    case Dtype::float64: return function(typed<double>(call));
    case Dtype::float32: return function(typed<float>(call));
    case Dtype::bfloat16: return function(typed<__nv_bfloat16>(call));
    case Dtype::float16: return function(typed<__half>(call));
  }
}

}  // namespace tae
