// Loads and stores of four neighbouring columns in several rows: one vector instruction a row where alignment allows.
#pragma once

#include "numbers.cuh"

namespace tae {

constexpr int kQuad = 4;

template <class T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
  T at[kQuad];
};

template <class T>
__device__ __forceinline__ bool whole_and_aligned(const T* corner, int64_t stride, int columns_left) {
  return columns_left >= kQuad &&
         (reinterpret_cast<std::uintptr_t>(corner) | stride * sizeof(T)) % alignof(Quad<T>) == 0;
}

// Row numbers for a matrix that is read without an index.
struct Consecutive {
  __device__ int64_t operator[](int r) const { return r; }
};

// quads[r].at[c] = matrix[rows[r] * stride + column + c]. Where bit r of `wanted` is clear, or from `width` on, nothing
// is read and the value is 0. This is what keeps junk in the padding out of every sum.
template <int Rows, class T, class RowNumbers>
__device__ __forceinline__ void load_quads(Quad<T> (&quads)[Rows], const T* matrix, int64_t stride,
                                           const RowNumbers& rows, unsigned wanted, int column, int width) {
  const T* corner = matrix + column;
  const T* starts[Rows];
#pragma unroll
  for (int r = 0; r < Rows; ++r) starts[r] = corner + rows[r] * stride, quads[r] = {};
  if (whole_and_aligned(corner, stride, width - column)) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      if (wanted >> r & 1) quads[r] = *reinterpret_cast<const Quad<T>*>(starts[r]);
    }
  } else {
    // A column enters on the right at each turn. Unrolled, this rare path would set the kernel's register count.
#pragma unroll 1
    for (int c = 0; c < kQuad; ++c) {
      const unsigned inside = column + c < width ? wanted : 0;
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        const T element = inside >> r & 1 ? starts[r][c] : T{};
        quads[r] = {{quads[r].at[1], quads[r].at[2], quads[r].at[3], element}};
      }
    }
  }
}

// The same, widened. All loads are issued before the first is used.
template <int Rows, class T, class RowNumbers>
__device__ __forceinline__ void load_quads(Wide<T> (&values)[Rows][kQuad], const T* matrix, int64_t stride,
                                           const RowNumbers& rows, unsigned wanted, int column, int width) {
  Quad<T> quads[Rows];
  load_quads(quads, matrix, stride, rows, wanted, column, width);
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
#pragma unroll
    for (int c = 0; c < kQuad; ++c) values[r][c] = widen(quads[r].at[c]);
  }
}

template <class Values, class T>
__device__ __forceinline__ void load_quads(Values& values, const T* matrix, int64_t stride, unsigned wanted, int column,
                                           int width) {
  load_quads(values, matrix, stride, Consecutive(), wanted, column, width);
}

// The reverse: writes the rows whose bit is set, up to `width`.
template <int Rows, class T>
__device__ __forceinline__ void store_quads(const Wide<T> (&values)[Rows][kQuad], T* matrix, int64_t stride,
                                            unsigned rows, int column, int width) {
  T* row = matrix + column;
  Quad<T> quads[Rows];
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
#pragma unroll
    for (int c = 0; c < kQuad; ++c) quads[r].at[c] = narrow<T>(values[r][c]);
  }
  if (whole_and_aligned(row, stride, width - column)) {
#pragma unroll
    for (int r = 0; r < Rows; ++r, row += stride) {
      if (rows >> r & 1) *reinterpret_cast<Quad<T>*>(row) = quads[r];
    }
  } else {
#pragma unroll 1
    for (int c = 0; c < kQuad && column + c < width; ++c) {  // a column leaves on the left at each turn
      T* element = row + c;
#pragma unroll
      for (int r = 0; r < Rows; ++r, element += stride) {
        if (rows >> r & 1) *element = quads[r].at[0];
        quads[r] = {{quads[r].at[1], quads[r].at[2], quads[r].at[3], quads[r].at[3]}};
      }
    }
  }
}

template <class T>
__device__ __forceinline__ Quad<Wide<T>> load_quad(const T* vector, int column, int width) {
  Wide<T> values[1][kQuad];
  load_quads(values, vector, 0, 1, column, width);
  return {{values[0][0], values[0][1], values[0][2], values[0][3]}};
}

template <class T>
__device__ __forceinline__ void store_quad(Quad<Wide<T>> quad, T* vector, int column, int width) {
  const Wide<T> values[1][kQuad] = {{quad.at[0], quad.at[1], quad.at[2], quad.at[3]}};
  store_quads(values, vector, 0, 1, column, width);
}

template <class Real>
__device__ __forceinline__ void add_quad(Quad<Real>& sum, Real factor, Quad<Real> quad) {
#pragma unroll
  for (int c = 0; c < kQuad; ++c) sum.at[c] += factor * quad.at[c];
}

template <class Real>
__device__ __forceinline__ Real dot_quad(Quad<Real> left, const Real (&right)[kQuad]) {
  return (left.at[0] * right[0] + left.at[1] * right[1]) + (left.at[2] * right[2] + left.at[3] * right[3]);
}

}  // namespace tae
