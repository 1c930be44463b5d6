// CUDA's matrix functions for a warp, with the conditions that the C++ guide and the PTX manual put on their arguments.
// Here a lane holds half a row of the result, and all of each factor that this needs.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Order = void>
struct fragment {
  static_assert(M == 16 && N == 16 && K == 16);
  static constexpr int kRows = std::is_same_v<Use, matrix_b> ? 16 : 1, kColumns = std::is_same_v<Use, matrix_a> ? 16 : 8;
  float at[kRows][kColumns];

  static int first_row() { return kRows == 16 ? 0 : threadIdx.x % 32 / 2; }
  static int first_column() { return kColumns == 16 ? 0 : threadIdx.x % 2 * 8; }
};

using Sums = fragment<accumulator, 16, 16, 16, float>;

// The bytes that a GPU's lane holds of a 16 x 16 matrix: 16 float16, 8 bfloat16, or 8 floats of the accumulator.
template <class T>
constexpr unsigned kFragmentBytes = (std::is_same_v<T, __half> ? 16 : 8) * sizeof(T);

// The whole warp must call with one address, and that meeting orders no memory. The C++ guide aligns the matrix to 32
// bytes and its rows to 16. The PTX manual is stricter, and aligns each row to the size of a fragment.
template <class T>
void check(const T* corner, unsigned pitch, int line) {
  const std::uint64_t address = reinterpret_cast<std::uintptr_t>(corner);
  if (emulation::warp_exchange(~0u, address, line)[0] != address) emulation::fail("a warp's lanes name two matrices");
  if (address % 32 || pitch * sizeof(T) % kFragmentBytes<T>) emulation::fail("a matrix for tensor cores is misaligned");
}

inline float as_float(__half x) { return __half2float(x); }
inline float as_float(__nv_bfloat16 x) { return __bfloat162float(x); }

inline void fill_fragment(Sums& sums, float value) {
  for (float& sum : sums.at[0]) sum = value;
}

template <class Use, class T, class Order>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Order>& factor, const T* corner, unsigned pitch,
                      int line = __builtin_LINE()) {
  check(corner, pitch, line);
  for (int r = 0; r < factor.kRows; ++r) {
    for (int c = 0; c < factor.kColumns; ++c) {
      const int row = factor.first_row() + r, column = factor.first_column() + c;
      factor.at[r][c] = as_float(corner[std::is_same_v<Order, row_major> ? row * pitch + column : column * pitch + row]);
    }
  }
}

// Tensor cores round their sums towards zero.
template <class Left, class Right>
void mma_sync(Sums& result, const Left& left, const Right& right, const Sums& before) {
  for (int c = 0; c < result.kColumns; ++c) {
    double exact = before.at[0][c];
    for (int depth = 0; depth < 16; ++depth) exact += double{left.at[0][depth]} * right.at[depth][c];
    const float nearest = static_cast<float>(exact);
    result.at[0][c] = std::fabs(nearest) > std::fabs(exact) ? std::nextafter(nearest, 0.0f) : nearest;
  }
}

inline void store_matrix_sync(float* corner, const Sums& sums, unsigned pitch, layout_t, int line = __builtin_LINE()) {
  check(corner, pitch, line);
  for (int c = 0; c < sums.kColumns; ++c) corner[sums.first_row() * pitch + sums.first_column() + c] = sums.at[0][c];
}

}  // namespace nvcuda::wmma
