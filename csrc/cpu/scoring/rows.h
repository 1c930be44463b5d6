// Products with the rows of a matrix, which the encoder and the head share.
#pragma once

#include "../dtypes.h"
#include "kernels.h"

namespace tae::TAE_INSTRUCTION_SET {
namespace {

using Floats = Vec<float>;
constexpr Index step = lanes<float>;  // A loop over floats advances by one vector.

TAE_INLINE Floats get(const float* source) { return read<Floats>(source, step); }
TAE_INLINE void put(float* target, Floats x) { write(target, x, step); }

// Calls `body` with a pointer of the table's own dtype to one of its rows.
template <class Body>
TAE_INLINE auto with_row(const Table& table, Index row, Index width, const Body& body) {
  if (table.is_float16) return body(static_cast<const Float16*>(table.rows) + row * width);
  return body(static_cast<const float*>(table.rows) + row * width);
}

template <class Stored>
TAE_INLINE float dot(const Stored* x, const float* y, Index width) {
  Floats sums{};
  for (Index i = 0; i < width; i += step) sums += load(x + i, width - i) * load(y + i, width - i);
  return sum<float>(sums);
}

// product = matrix @ x, for a matrix of [rows, width]. `product` is written up to the next whole vector.
void multiply(const float* matrix, Index rows, Index width, const float* x, float* product) {
  for (Index first = 0; first < rows; first += step) {
    Floats sums[step]{};
    for (Index i = 0; i < width; i += step) {
      const Floats factor = load(x + i, width - i);
      TAE_UNROLL
      for (Index row = 0; row < step; ++row)  // Lanes past the last row repeat it.
        sums[row] += factor * load(matrix + min(first + row, rows - 1) * width + i, width - i);
    }
    put(product + first, sum_each<float>(sums));
  }
}

}  // namespace
}  // namespace tae::TAE_INSTRUCTION_SET
