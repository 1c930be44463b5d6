// How Python's arguments reach C++: by keyword only, each into the field of the same name.
//
//   void score(const py::kwargs& keywords) {
//     Named named(keywords);
//     Keys keys;
//     TAE_READ(named, keys, begin), TAE_READ(named, keys, end);
//     named.finish();
//
// A name is written once, so no order can be wrong, and a keyword that is missing or left over raises TypeError.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>
#include <type_traits>

#include "dtype.h"

namespace tae {

class Named {
  const pybind11::kwargs& keywords;
  std::size_t unread;

 public:
  explicit Named(const pybind11::kwargs& keywords) : keywords(keywords), unread(keywords.size()) {}

  // A pointer comes as an address, with 0 for null, and an enumeration as its code.
  template <class T>
  void read(T& field, pybind11::handle name) {
    const pybind11::handle value = PyDict_GetItem(keywords.ptr(), name.ptr());
    if (!value) throw pybind11::type_error("the keyword " + name.cast<std::string>() + " is missing");
    if constexpr (std::is_pointer_v<T>) field = reinterpret_cast<T>(value.cast<std::uintptr_t>());
    else if constexpr (std::is_enum_v<T>) field = T(value.cast<int>());
    else field = value.cast<T>();
    --unread;
  }

  void finish() const {
    if (unread) throw pybind11::type_error("a keyword is unknown among " + std::string(pybind11::str(keywords)));
  }
};

// The name's string is made once, and lives as long as the process.
#define TAE_READ(named, structure, field)                            \
  (named).read((structure).field, [] {                               \
    static PyObject* const name = PyUnicode_InternFromString(#field); \
    return name;                                                     \
  }())

inline void export_dtypes(pybind11::module_& module) {
  pybind11::list names;
  for (const char* name : dtype_names) names.append(name);
  module.attr("DTYPES") = pybind11::tuple(names);
}

}  // namespace tae
