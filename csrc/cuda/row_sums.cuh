// Sums a gradient from tokens back to rows: each row gets the sum of a term over the real tokens that use it.
//
// Without an index that is one token or none. With one, a row's tokens are neighbours in `order`, and a frequent word
// has thousands. So `order` is cut into *segments* of 32 tokens, and a first kernel sums each segment whose tokens all
// use one row. A second kernel adds a row's segments to its remaining tokens, of which there are at most 62. The order
// of the sum depends on the index alone.
//
// The term is a struct Term<T> with a `width`, a type `Result` for the result's elements, and an operator
// (token, column) that returns four columns of that token's term. Each thread computes four columns of one segment or
// row, so no thread waits for another.
#pragma once

#include "launch.cuh"
#include "layout.cuh"

namespace tae {
namespace {  // Each file that includes this one gets its own copy of the kernels.

constexpr int kSegmentSize = 32;

// The number of rows of the scratch array `segment_sums`, which is as wide as the term.
__host__ __device__ inline int64_t count_segments(const Layout& layout) {
  return layout.index ? layout.num_tokens / kSegmentSize : 0;
}

// This thread's row and first column, in a launch with a thread for every four columns of a matrix. The last threads of
// the launch may lie past the last row.
struct ThreadPosition {
  int64_t row;
  int column;

  __device__ explicit ThreadPosition(int width) {
    const int64_t thread = int64_t{blockIdx.x} * kTileThreads + threadIdx.x;
    const int64_t threads_per_row = ceil_div(width, kVecSize);
    row = thread / threads_per_row;
    column = static_cast<int>(thread - row * threads_per_row) * kVecSize;
  }

  // How many blocks such a launch needs.
  static int64_t count_blocks(int64_t num_rows, int width) {
    return ceil_div(num_rows * ceil_div(width, kVecSize), kTileThreads);
  }
};

// Adds element(begin) to element(end - 1) to `sum`, in that order.
template <class Float, class Element>
__device__ __forceinline__ void add_range(Vec4<Float>& sum, int64_t begin, int64_t end, Element element) {
#pragma unroll 4
  for (int64_t i = begin; i < end; ++i) add_scaled(sum, Float(1), element(i));
}

// A term that is read from a matrix with a row for each token.
template <class T>
struct StoredTerm {
  using Result = T;
  int width;
  const T* matrix;

  __device__ Vec4<Acc<T>> operator()(int64_t token, int column) const {
    return load_vec4(matrix + token * width, column, width);
  }
};

template <class T, template <class> class Term>
__global__ void __launch_bounds__(kTileThreads) sum_segments_kernel(Layout layout, Term<T> term, Acc<T>* segment_sums) {
  const ThreadPosition thread(term.width);
  if (thread.row >= count_segments(layout)) return;
  const int64_t* tokens = layout.order + thread.row * kSegmentSize;
  // A segment that spans several rows is left unwritten, and `sum_rows_kernel` never reads it.
  if (row_of(layout, tokens[0]) != row_of(layout, tokens[kSegmentSize - 1])) return;
  Vec4<Acc<T>> sum = {};
  add_range(sum, 0, kSegmentSize, [&](int64_t i) { return term(tokens[i], thread.column); });
  store_vec4(sum, segment_sums + thread.row * term.width, thread.column, term.width);
}

template <class T, template <class> class Term>
__global__ void __launch_bounds__(kTileThreads, min_resident_blocks<T>(8))
    sum_rows_kernel(Layout layout, Term<T> term, const Acc<T>* segment_sums, typename Term<T>::Result* result,
                    bool add) {
  using Float = Acc<T>;
  const ThreadPosition thread(term.width);
  if (thread.row >= layout.num_rows) return;
  result += thread.row * term.width;
  Vec4<Float> sum = {};
  if (is_used(layout, thread.row)) {
    const Vec4<Float> previous = add ? load_vec4(result, thread.column, term.width) : Vec4<Float>{};
    if (layout.index) {
      const int64_t begin = layout.starts[thread.row], end = layout.starts[thread.row + 1];
      const int64_t begin_segment = ceil_div(begin, kSegmentSize), end_segment = end / kSegmentSize;
      const bool has_segments = begin_segment < end_segment;
      const auto token_term = [&](int64_t i) { return term(layout.order[i], thread.column); };
      const auto segment_sum = [&](int64_t segment) {
        return load_vec4(segment_sums + segment * term.width, thread.column, term.width);
      };
      // These add the tokens before the row's whole segments, then those segments, and then the tokens after them.
      add_range(sum, begin, has_segments ? begin_segment * kSegmentSize : end, token_term);
      add_range(sum, begin_segment, end_segment, segment_sum);
      add_range(sum, has_segments ? end_segment * kSegmentSize : end, end, token_term);
    } else {
      sum = term(thread.row, thread.column);
    }
    add_scaled(sum, Float(1), previous);
  }
  store_vec4(sum, result, thread.column, term.width);
}

// Fills `result`, [R, width], or with `add` adds to it. Either way a row that no real token uses becomes 0.
template <class T, template <class> class Term>
void sum_by_row(const Call& call, const Term<T>& term, Acc<T>* segment_sums, typename Term<T>::Result* result,
                bool add) {
  if (count_segments(call)) {
    const int64_t blocks = ThreadPosition::count_blocks(count_segments(call), term.width);
    launch(call, sum_segments_kernel<T, Term>, blocks, kTileThreads, call, term, segment_sums);
  }
  const int64_t blocks = ThreadPosition::count_blocks(call.num_rows, term.width);
  launch(call, sum_rows_kernel<T, Term>, blocks, kTileThreads, call, term, segment_sums, result, add);
}

}  // namespace
}  // namespace tae
