// Picks, at run time, among the copies of some kernels that instruction_sets.cmake has compiled.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <utility>
#include <vector>

namespace tae {

// Each instruction set that this processor can run, from the slowest to the fastest, with its table of kernels.
template <class Table>
class Runnable {
  std::vector<std::pair<std::string, const Table*>> tables;

 public:
#if defined(__x86_64__)
  Runnable(const Table& baseline, const Table& avx2, const Table& avx512) : tables{{"baseline", &baseline}} {
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) tables.emplace_back("avx2", &avx2);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
      tables.emplace_back("avx512", &avx512);
  }
#else
  Runnable(const char* name, const Table& only) : tables{{name, &only}} {}
#endif

  std::vector<std::string> names() const {
    std::vector<std::string> found;
    for (const auto& table : tables) found.push_back(table.first);
    return found;
  }

  const Table& operator[](const std::string& name) const {
    for (const auto& [known, table] : tables)
      if (known == name) return *table;
    throw pybind11::value_error("this processor cannot run the instruction set " + name);
  }
};

// `table` is the name that the table has in each instruction set's namespace.
#if defined(__x86_64__)
#define TAE_RUNNABLE(table) Runnable(baseline::table, avx2::table, avx512::table)
#elif defined(__aarch64__)
#define TAE_RUNNABLE(table) Runnable("neon", neon::table)
#else
#define TAE_RUNNABLE(table) Runnable("baseline", baseline::table)
#endif

}  // namespace tae
