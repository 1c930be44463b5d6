// The one table of dtype codes. Each module exports the names as DTYPES, and tae_fast/backends/extension.py reads the
// codes from there.
#pragma once

namespace tae {

enum class Dtype { float64, float32, bfloat16, float16 };

// torch's names for them, in the same order.
inline constexpr const char* dtype_names[] = {"float64", "float32", "bfloat16", "float16"};

}  // namespace tae
