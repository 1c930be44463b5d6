// Releasing Python's global lock while a kernel runs.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <thread>

namespace tae {

// Releases the lock for as long as it lives. If the interpreter has shut down meanwhile, as it may under a daemon thread,
// Python ends that thread by unwinding its stack, and through pybind11's own guard that aborts the process. This one
// lets the thread sleep until the process ends, as Python itself does from 3.14 on.
class WithoutGil {
  PyThreadState* const state = PyEval_SaveThread();

 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }
};

}  // namespace tae
