// Loads and stores of four neighbouring columns of a matrix. Each row takes one vector instruction where its address is
// aligned, and four scalar ones elsewhere.
#pragma once

#include "numbers.cuh"

namespace tae {

constexpr int kVecSize = 4;

template <class T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Vec4 {
  T at[kVecSize];
};

// Whether four more columns exist at `corner`, and are aligned for a vector instruction in every row.
template <class T>
__device__ __forceinline__ bool can_vectorize(const T* corner, int64_t stride, int columns_left) {
  return columns_left >= kVecSize &&
         (reinterpret_cast<std::uintptr_t>(corner) | stride * sizeof(T)) % alignof(Vec4<T>) == 0;
}

// The row numbers 0, 1, 2, ..., for a matrix that is read without an index.
struct ConsecutiveRows {
  __device__ int64_t operator[](int r) const { return r; }
};

// Sets vecs[r].at[c] = matrix[rows[r] * stride + column + c]. Where bit r of `row_mask` is clear, and from the column
// `num_columns` on, nothing is read and the value is 0. That keeps a NaN in the padding out of every sum.
template <int kRows, class T, class RowNumbers>
__device__ __forceinline__ void load_vec4_rows(Vec4<T> (&vecs)[kRows], const T* matrix, int64_t stride,
                                               const RowNumbers& rows, unsigned row_mask, int column, int num_columns) {
  const T* corner = matrix + column;
  const T* starts[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    starts[r] = corner + rows[r] * stride;
    vecs[r] = {};
  }
  if (can_vectorize(corner, stride, num_columns - column)) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (row_mask >> r & 1) vecs[r] = *reinterpret_cast<const Vec4<T>*>(starts[r]);
    }
  } else {
    // Unrolled, this rare path would raise the kernel's register count. Registers cannot be indexed by the `c` of a
    // loop that is not unrolled, so each turn shifts the elements left and appends the new one.
#pragma unroll 1
    for (int c = 0; c < kVecSize; ++c) {
      const unsigned mask = column + c < num_columns ? row_mask : 0;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const T element = mask >> r & 1 ? starts[r][c] : T{};
        vecs[r] = {{vecs[r].at[1], vecs[r].at[2], vecs[r].at[3], element}};
      }
    }
  }
}

// Loads as above, and casts to the accumulation type. All loads are issued before the first is used.
template <int kRows, class T, class RowNumbers>
__device__ __forceinline__ void load_vec4_rows(Acc<T> (&values)[kRows][kVecSize], const T* matrix, int64_t stride,
                                               const RowNumbers& rows, unsigned row_mask, int column, int num_columns) {
  Vec4<T> vecs[kRows];
  load_vec4_rows(vecs, matrix, stride, rows, row_mask, column, num_columns);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int c = 0; c < kVecSize; ++c) values[r][c] = upcast(vecs[r].at[c]);
  }
}

// Loads as either of the above, from the first rows of `matrix`.
template <class Values, class T>
__device__ __forceinline__ void load_vec4_rows(Values& values, const T* matrix, int64_t stride, unsigned row_mask,
                                               int column, int num_columns) {
  load_vec4_rows(values, matrix, stride, ConsecutiveRows(), row_mask, column, num_columns);
}

// Sets matrix[r * stride + column + c] = values[r][c], where bit r of `row_mask` is set and the column exists.
template <int kRows, class T>
__device__ __forceinline__ void store_vec4_rows(const Acc<T> (&values)[kRows][kVecSize], T* matrix, int64_t stride,
                                                unsigned row_mask, int column, int num_columns) {
  T* row = matrix + column;
  Vec4<T> vecs[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int c = 0; c < kVecSize; ++c) vecs[r].at[c] = downcast<T>(values[r][c]);
  }
  if (can_vectorize(row, stride, num_columns - column)) {
#pragma unroll
    for (int r = 0; r < kRows; ++r, row += stride) {
      if (row_mask >> r & 1) *reinterpret_cast<Vec4<T>*>(row) = vecs[r];
    }
  } else {
    // As in the load, this loop is not unrolled, so each turn stores the first element and shifts the others left.
#pragma unroll 1
    for (int c = 0; c < kVecSize && column + c < num_columns; ++c) {
      T* element = row + c;
#pragma unroll
      for (int r = 0; r < kRows; ++r, element += stride) {
        if (row_mask >> r & 1) *element = vecs[r].at[0];
        vecs[r] = {{vecs[r].at[1], vecs[r].at[2], vecs[r].at[3], vecs[r].at[3]}};
      }
    }
  }
}

// Four elements of one row, from `column` on, with zeros from `num_columns` on.
template <class T>
__device__ __forceinline__ Vec4<Acc<T>> load_vec4(const T* row, int column, int num_columns) {
  Acc<T> values[1][kVecSize];
  load_vec4_rows(values, row, /*stride=*/0, /*row_mask=*/1, column, num_columns);
  return {{values[0][0], values[0][1], values[0][2], values[0][3]}};
}

template <class T>
__device__ __forceinline__ void store_vec4(Vec4<Acc<T>> vec, T* row, int column, int num_columns) {
  const Acc<T> values[1][kVecSize] = {{vec.at[0], vec.at[1], vec.at[2], vec.at[3]}};
  store_vec4_rows(values, row, /*stride=*/0, /*row_mask=*/1, column, num_columns);
}

// sum += factor * vec
template <class Float>
__device__ __forceinline__ void add_scaled(Vec4<Float>& sum, Float factor, Vec4<Float> vec) {
#pragma unroll
  for (int c = 0; c < kVecSize; ++c) sum.at[c] += factor * vec.at[c];
}

}  // namespace tae
