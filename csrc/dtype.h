// The codes by which Python tells C++ a tensor's dtype. Each C++ module exports `dtype_names` as DTYPES, and
// tae_fast/backends/extension.py takes a name's position there as its code.
#pragma once

namespace tae {

enum class Dtype { float64, float32, bfloat16, float16 };

// These are torch's names for the dtypes, in the order of the enumeration.
inline constexpr const char* dtype_names[] = {"float64", "float32", "bfloat16", "float16"};

}  // namespace tae
