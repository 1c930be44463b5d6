// Parallel loops, and the scratch memory that they work in.
#pragma once

#include <new>

#include "simd.h"

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace tae::TAE_INSTRUCTION_SET {

// Treats subnormal numbers as 0 on this thread while it lives: they cost some processors a hundred cycles each.
// It must not enclose a parallel loop, because a thread started there would keep the mode for good.
class FlushSubnormals {
#if defined(__x86_64__)
  const unsigned mode = __builtin_ia32_stmxcsr();

 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(mode | 0x8040); }  // These bits flush results and inputs to 0.
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(mode); }
#endif
};

// This is not inlined, so that no arithmetic moves across the change of mode.
template <class Body>
__attribute__((noinline)) void run_part(const Body& body, Index begin, Index end, int thread) {
  body(begin, end, thread);
}

// Cores are seldom equally fast, so work is cut into this many ranges for each thread, taken as threads come free.
constexpr Index runs_per_thread = 8;

// Cuts [0, count) into ranges and calls body(begin, end, thread) on each. No result may depend on which thread takes a
// range. The body must not throw, and so must not allocate.
template <class Body>
void parallel_runs(int threads, Index count, const Body& body) {
  const auto run = [&](Index begin, Index end, int thread) {
    [[maybe_unused]] const FlushSubnormals flush;
    run_part(body, begin, end, thread);
  };
#if defined(_OPENMP)
  // Use all threads or one: libgomp ends the threads that a smaller team leaves idle, and torch must restart them.
  if (threads > 1 && count > 1) {
    // The ranges shrink towards the end, so that no thread waits long for the last one.
    const Index runs = min(count, threads * runs_per_thread);
    const auto start = [&](Index index) {
      const double left = double(runs - index) / runs;
      return count - (runs - index) - Index((count - runs) * left * left);
    };
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Index index = 0; index < runs; ++index) run(start(index), start(index + 1), omp_get_thread_num());
    return;
  }
#endif
  if (count > 0) run(0, count, 0);
}

// Calls body(index) for each index in [first, last), under the rules of `parallel_runs`.
template <class Body>
void parallel_for(int threads, Index first, Index last, const Body& body) {
  parallel_runs(threads, last - first, [&](Index begin, Index end, int) {
    for (Index index = first + begin; index < first + end; ++index) body(index);
  });
}

// An uninitialised matrix of `rows` by `columns` vectors, which belongs to one call.
template <class T>
class Scratch {
  static constexpr std::align_val_t cache_line{64};
  const Index columns;
  Vec<T>* const vectors;

 public:
  Scratch(Index rows, Index columns)
      : columns(columns), vectors(static_cast<Vec<T>*>(::operator new(rows * columns * vector_bytes, cache_line))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { ::operator delete(vectors, cache_line); }

  Vec<T>* operator[](Index row) const { return vectors + row * columns; }
  T* scalars(Index row) const { return reinterpret_cast<T*>((*this)[row]); }
  void clear(Index row) const { std::memset((*this)[row], 0, columns * vector_bytes); }
};

}  // namespace tae::TAE_INSTRUCTION_SET
