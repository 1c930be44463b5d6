// Memory for the kernels' arrays.
#pragma once

#include <new>

#include "kernels.h"

namespace tae {

// An array that starts on a cache line and is not initialised, so that a page which is never used costs nothing.
template <class T>
class Buffer {
  static constexpr std::align_val_t cache_line{64};
  T* items = nullptr;
  Index capacity = -1;

 public:
  Buffer() = default;
  explicit Buffer(Index count) { reserve(count); }
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(items, cache_line); }

  // Makes room for `count` items. If the array has to grow, its content is lost.
  T* reserve(Index count) {
    if (count > capacity) {
      T* larger = static_cast<T*>(::operator new(count * sizeof(T), cache_line));
      ::operator delete(items, cache_line);
      items = larger, capacity = count;
    }
    return items;
  }

  T* data() const { return items; }
};

}  // namespace tae
