// Reads a Python call's keyword arguments into a C++ struct, each into the field of the same name:
//
//   void score(const py::kwargs& keywords) {
//     Named named(keywords);
//     Keys keys;
//     TAE_READ(named, keys, begin), TAE_READ(named, keys, end);
//     named.finish();
//
// Arguments cannot be passed in the wrong order this way. A keyword that is missing or unknown raises TypeError.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>
#include <type_traits>

#include "dtype.h"

namespace tae {

class Named {
  const pybind11::kwargs& keywords;
  std::size_t unread;  // This many keywords have not been read yet.

 public:
  explicit Named(const pybind11::kwargs& keywords) : keywords(keywords), unread(keywords.size()) {}

  // Python passes a pointer as an integer address, with 0 for null, and an enumeration as its integer value.
  template <class T>
  void read(T& field, pybind11::handle name) {
    const pybind11::handle value = PyDict_GetItem(keywords.ptr(), name.ptr());
    if (!value) throw pybind11::type_error("the keyword " + name.cast<std::string>() + " is missing");
    if constexpr (std::is_pointer_v<T>) field = reinterpret_cast<T>(value.cast<std::uintptr_t>());
    else if constexpr (std::is_enum_v<T>) field = T(value.cast<int>());
    else field = value.cast<T>();
    --unread;
  }

  // Call this after the last `read`. It raises if Python passed a keyword that nothing has read.
  void finish() const {
    if (unread) throw pybind11::type_error("a keyword is unknown among " + std::string(pybind11::str(keywords)));
  }
};

// Reads the keyword `field` into `structure.field`. The keyword's Python string is made once, and is never freed.
#define TAE_READ(named, structure, field)                            \
  (named).read((structure).field, [] {                               \
    static PyObject* const name = PyUnicode_InternFromString(#field); \
    return name;                                                     \
  }())

// Gives the module the attribute DTYPES, which dtype.h explains.
inline void export_dtypes(pybind11::module_& module) {
  pybind11::list names;
  for (const char* name : dtype_names) names.append(name);
  module.attr("DTYPES") = pybind11::tuple(names);
}

}  // namespace tae
