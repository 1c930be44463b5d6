// Divides the one scratch buffer that Python allocates for a call into arrays.
#pragma once

#include "call.h"
#include "intrinsics.cuh"
#include "numbers.cuh"

namespace tae {

// Hands out one array after another. With a null buffer it only counts the bytes.
class ScratchAllocator {
 public:
  explicit ScratchAllocator(void* buffer) : address_(reinterpret_cast<std::uintptr_t>(buffer)) {}

  // Points each of `arrays` at `count` elements of its own.
  template <class... Elements>
  void allocate(int64_t count, Elements*&... arrays) {
    ((arrays = static_cast<Elements*>(take(count * sizeof(Elements)))), ...);
  }

  int64_t bytes() const { return bytes_; }

 private:
  // Each array starts at a multiple of 128 bytes into the buffer. A gap follows it, where a sanitizer sees an overrun.
  void* take(int64_t bytes) {
    const std::uintptr_t start = address_ + bytes_;
    const int64_t padded = (bytes / 128 + 1) * 128;
    if (address_) {
      TAE_POISON(start + bytes, padded - bytes);
    }
    bytes_ += padded;
    return reinterpret_cast<void*>(start);
  }

  std::uintptr_t address_;
  int64_t bytes_ = 0;
};

// The size of the buffer that a Scratch<Float> needs. Such a struct allocates its arrays in its constructor, and keeps
// their total size in `bytes`.
template <template <class> class Scratch>
int64_t scratch_bytes(const Call& call) {
  return call.dtype == Dtype::float64 ? Scratch<double>(call, nullptr).bytes : Scratch<float>(call, nullptr).bytes;
}

}  // namespace tae
