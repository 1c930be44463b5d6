// From tokens back to rows: each row of a result is the sum of a term over the real tokens that use that row.
//
// Without an index that is one token or none. With one, a row's tokens are neighbours in `order`, and a frequent word
// has thousands. So `order` is cut into *stretches* of 32, and a first kernel sums each stretch that belongs to one row
// alone. The second has at most 62 tokens of a row left to add to its stretches. The order of the sum depends on the
// index alone.
//
// A Term<T> has a `width`, the type `Result` of the result's elements, and a call (token, column) that gives a quad. A
// thread has one quad of one stretch or row, so threads never meet.
#pragma once

#include "launch.cuh"
#include "layout.cuh"

namespace tae {
namespace {  // each file that includes this gets kernels of its own

constexpr int kStretch = 32;

// The rows of the scratch array `stretches`, which has the term's width.
__host__ __device__ inline int64_t count_stretches(const Layout& layout) {
  return layout.index ? layout.tokens / kStretch : 0;
}

// This thread's place in a matrix whose quads are dealt out one to a thread. The last threads lie past its last row.
struct Place {
  int64_t row;
  int column;

  __device__ explicit Place(int width) {
    const int64_t quad = int64_t{blockIdx.x} * kTileThreads + threadIdx.x, quads = ceil_div(width, kQuad);
    row = quad / quads;
    column = static_cast<int>(quad - row * quads) * kQuad;
  }

  static int64_t blocks(int64_t rows, int width) { return ceil_div(rows * ceil_div(width, kQuad), kTileThreads); }
};

template <class Real, class Element>
__device__ __forceinline__ void add_range(Quad<Real>& sum, int64_t first, int64_t end, Element element) {
#pragma unroll 4
  for (int64_t at = first; at < end; ++at) add_quad(sum, Real(1), element(at));
}

// The term that stands in a matrix with a row for each token.
template <class T>
struct ByToken {
  using Result = T;
  int width;
  const T* matrix;

  __device__ Quad<Wide<T>> operator()(int64_t token, int column) const {
    return load_quad(matrix + token * width, column, width);
  }
};

template <class T, template <class> class Term>
__global__ void __launch_bounds__(kTileThreads) sum_stretches_kernel(Layout layout, Term<T> term, Wide<T>* stretches) {
  const Place place(term.width);
  if (place.row >= count_stretches(layout)) return;
  const int64_t* tokens = layout.order + place.row * kStretch;
  if (row_of(layout, tokens[0]) != row_of(layout, tokens[kStretch - 1])) return;  // and no row will read it
  Quad<Wide<T>> sum = {};
  add_range(sum, 0, kStretch, [&](int64_t at) { return term(tokens[at], place.column); });
  store_quad(sum, stretches + place.row * term.width, place.column, term.width);
}

template <class T, template <class> class Term>
__global__ void __launch_bounds__(kTileThreads, resident_blocks<T>(8))
    sum_rows_kernel(Layout layout, Term<T> term, const Wide<T>* stretches, typename Term<T>::Result* result, bool add) {
  using Real = Wide<T>;
  const Place place(term.width);
  if (place.row >= layout.rows) return;
  result += place.row * term.width;
  Quad<Real> sum = {};
  if (is_used(layout, place.row)) {
    const Quad<Real> before = add ? load_quad(result, place.column, term.width) : Quad<Real>{};
    if (layout.index) {
      const int64_t first = layout.starts[place.row], end = layout.starts[place.row + 1];
      const int64_t first_stretch = ceil_div(first, kStretch), end_stretch = end / kStretch;
      const bool has_stretches = first_stretch < end_stretch;
      const auto of_token = [&](int64_t at) { return term(layout.order[at], place.column); };
      add_range(sum, first, has_stretches ? first_stretch * kStretch : end, of_token);
      add_range(sum, first_stretch, end_stretch,
                [&](int64_t stretch) { return load_quad(stretches + stretch * term.width, place.column, term.width); });
      add_range(sum, has_stretches ? end_stretch * kStretch : end, end, of_token);
    } else {
      sum = term(place.row, place.column);
    }
    add_quad(sum, Real(1), before);
  }
  store_quad(sum, result, place.column, term.width);
}

// Fills `result`, [R, width], or with `add` adds to it. Either way a row that no real token uses becomes 0.
template <class T, template <class> class Term>
void sum_by_row(const Call& call, const Term<T>& term, Wide<T>* stretches, typename Term<T>::Result* result, bool add) {
  if (count_stretches(call)) {
    launch(call, sum_stretches_kernel<T, Term>, Place::blocks(count_stretches(call), term.width), kTileThreads, call,
           term, stretches);
  }
  launch(call, sum_rows_kernel<T, Term>, Place::blocks(call.rows, term.width), kTileThreads, call, term, stretches,
         result, add);
}

}  // namespace
}  // namespace tae
