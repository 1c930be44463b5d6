// Memory for the kernels' arrays.
#pragma once

#include <memory>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "kernels.h"

namespace tae {

// Asks for memory that will soon be read.
inline void prefetch(const void* start, Index bytes) {
  for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(start) + i, 0, 2);
}

inline void prefetch_row(const Table& table, Index row, Index width) {
  const Index bytes = width * (table.is_float16 ? 2 : 4);
  prefetch(static_cast<const char*>(table.rows) + row * bytes, bytes);
}

// A table that is read at random costs fewer page faults and address translations on huge pages.
inline void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes) {
#if defined(__linux__)
  constexpr std::size_t page = 1 << 21;
  if (std::align(page, page, start, bytes)) madvise(start, bytes / page * page, MADV_HUGEPAGE);
#endif
}

// An array that starts on a cache line and is not initialised, so that its pages are committed only as they are used.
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
      prefer_huge_pages(larger, count * sizeof(T));
      items = larger, capacity = count;
    }
    return items;
  }

  T* data() const { return items; }
};

}  // namespace tae
