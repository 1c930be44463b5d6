// Cuts the one scratch allocation of a call into arrays.
#pragma once

#include "call.h"
#include "intrinsics.cuh"
#include "numbers.cuh"

namespace tae {

// With a null allocation it only measures.
class ScratchCutter {
 public:
  explicit ScratchCutter(void* allocation) : address_(reinterpret_cast<std::uintptr_t>(allocation)) {}

  // Gives each array `count` elements. It keeps the allocation's alignment, and a gap follows it.
  template <class... Elements>
  void cut(int64_t count, Elements*&... arrays) {
    ((arrays = static_cast<Elements*>(take(count * sizeof(Elements)))), ...);
  }

  int64_t bytes() const { return bytes_; }

 private:
  void* take(int64_t bytes) {
    const std::uintptr_t start = address_ + bytes_;
    const int64_t padded = (bytes / 128 + 1) * 128;
    if (address_) {
      TAE_FORBID(start + bytes, padded - bytes);
    }
    bytes_ += padded;
    return reinterpret_cast<void*>(start);
  }

  std::uintptr_t address_;
  int64_t bytes_ = 0;
};

// A Scratch<Real> cuts its arrays when it is constructed, and notes their `bytes`.
template <template <class> class Scratch>
int64_t scratch_bytes(const Call& call) {
  return call.dtype == Dtype::float64 ? Scratch<double>(call, nullptr).bytes : Scratch<float>(call, nullptr).bytes;
}

}  // namespace tae
