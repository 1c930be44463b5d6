// A matrix product by one warp: 32 x 32 results, 32 deep at a step. The half types take tensor cores from sm_80 on.
//
// At each step the lanes load both factors from global memory, a piece each, and *stage* them in the warp's own shared
// memory, where every lane can read all of them. Warps never meet.
#pragma once

#include "launch.cuh"
#include "tile.cuh"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define TAE_TENSOR_CORES
#include <mma.h>
#endif

namespace tae {

// Which way the depth, the axis that is summed over, runs through a factor in global memory.
enum class Depth { down, across };

// A lane's 8 rows x 4 columns of a 32 x 32 matrix. Neighbouring lanes then stage into one line of shared memory.
template <Depth kDepth = Depth::down>
struct Piece {
  const int row = (kDepth == Depth::down ? lane_index() / 8 : lane_index() % 4) * kWarpTokens;
  const int column = (kDepth == Depth::down ? lane_index() % 8 : lane_index() / 4) * kQuad;
};

template <class T>
using FactorPiece = Quad<T>[kWarpTokens];
template <class Real>
using ResultPiece = Real[kWarpTokens][kQuad];

// A matrix of 32 rows in shared memory. Each row is padded, which spreads a column over the memory's banks.
//
// Tensor cores restrict the pitch, the distance between two rows. The CUDA C++ guide asks for a multiple of 16 bytes.
// The PTX manual ("Matrix Storage for WMMA") asks for a multiple of the fragment that a lane holds, which is 16 bytes
// for bfloat16, and 32 bytes for float16 and for the float accumulator.
template <class T, int kColumns, int kPadding>
struct alignas(32) SharedMatrix {
  static constexpr int kPitch = kColumns + kPadding;  // in elements
  Quad<T> at[kTile][kPitch / kQuad];
};

// A row holds one depth of the left factor and then of the right factor, so that both share one padding.
template <class T>
using SharedFactors = SharedMatrix<T, 2 * kTile, std::is_same_v<T, __half> ? 16 : sizeof(T) == 2 ? 8 : 4>;
constexpr int kRightFactor = kTile / kQuad;  // the quad of a row at which the right factor starts

// Only tensor cores pass their result through shared memory.
using SharedResult = SharedMatrix<float, kTile, 8>;

template <class T>
struct ProductShared {
  static constexpr int kWarps = sizeof(T) == 8 ? 2 : 4;
  union Own {
    SharedFactors<T> factors;
    SharedResult result;
  } warps[kWarps];
};

// A kernel of products has a warp for each 32 x 32 of its results. The last block may have warps to spare.
template <class T>
__device__ __forceinline__ int64_t product_number() {
  return int64_t{blockIdx.x} * ProductShared<T>::kWarps + warp_index();
}

template <class T, class... Parameters>
void launch_products(const Call& call, void (*kernel)(Parameters...), int64_t products,
                     typename Exactly<Parameters>::Type... arguments) {
  constexpr int kWarps = ProductShared<T>::kWarps;
  launch<ProductShared<T>>(call, kernel, ceil_div(products, kWarps), kWarps * kLanes, arguments...);
}

// Without tensor cores a lane sums its own piece of the result.
template <class T, class = void>
struct Sums {
  using Own = typename ProductShared<T>::Own;
  ResultPiece<Wide<T>> sums = {};

  __device__ void add(const Own& own) {
    const Piece<> piece;
#pragma unroll 8
    for (int depth = 0; depth < kTile; ++depth) {
      const Quad<T>* lefts = &own.factors.at[depth][piece.row / kQuad];
      const Quad<T> left[2] = {lefts[0], lefts[1]}, right = own.factors.at[depth][kRightFactor + piece.column / kQuad];
#pragma unroll
      for (int r = 0; r < kWarpTokens; ++r) {
#pragma unroll
        for (int c = 0; c < kQuad; ++c) sums[r][c] += widen(left[r / kQuad].at[r % kQuad]) * widen(right.at[c]);
      }
    }
  }

  __device__ void read(Own&, ResultPiece<Wide<T>>& result) const {
#pragma unroll
    for (int r = 0; r < kWarpTokens; ++r) {
#pragma unroll
      for (int c = 0; c < kQuad; ++c) result[r][c] = sums[r][c];
    }
  }
};

#ifdef TAE_TENSOR_CORES
// With them the result is 2 x 2 fragments of 16 x 16 floats. Which lane holds which element is not documented, so the
// result goes through shared memory.
template <class T>
struct Sums<T, std::enable_if_t<sizeof(T) == 2>> {
  using Own = typename ProductShared<T>::Own;
  static constexpr int kSide = 16;
  template <class Use, class Element, class Order = void>
  using Fragment = nvcuda::wmma::fragment<Use, kSide, kSide, kSide, Element, Order>;
  Fragment<nvcuda::wmma::accumulator, float> sums[2][2];

  __device__ Sums() {
#pragma unroll
    for (int at = 0; at < 4; ++at) nvcuda::wmma::fill_fragment(sums[at / 2][at % 2], 0.0f);
  }

  __device__ void add(const Own& own) {
    namespace wmma = nvcuda::wmma;
#pragma unroll
    for (int depth = 0; depth < kTile; depth += kSide) {
      Fragment<wmma::matrix_a, T, wmma::col_major> left[2];
      Fragment<wmma::matrix_b, T, wmma::row_major> right[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Quad<T>* corner = &own.factors.at[depth][half * kSide / kQuad];
        wmma::load_matrix_sync(left[half], corner[0].at, SharedFactors<T>::kPitch);
        wmma::load_matrix_sync(right[half], corner[kRightFactor].at, SharedFactors<T>::kPitch);
      }
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        wmma::mma_sync(sums[at / 2][at % 2], left[at / 2], right[at % 2], sums[at / 2][at % 2]);
      }
    }
  }

  __device__ void read(Own& own, ResultPiece<float>& result) const {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      nvcuda::wmma::store_matrix_sync(own.result.at[at / 2 * kSide][at % 2 * kSide / kQuad].at, sums[at / 2][at % 2],
                                      SharedResult::kPitch, nvcuda::wmma::mem_row_major);
    }
    __syncwarp();  // every lane has stored its part of the result
    const Piece<> piece;
#pragma unroll
    for (int r = 0; r < kWarpTokens; ++r) {
      const Quad<float> quad = own.result.at[piece.row + r][piece.column / kQuad];
#pragma unroll
      for (int c = 0; c < kQuad; ++c) result[r][c] = quad.at[c];
    }
  }
};
#endif

// The whole warp calls each function. The factors are multiplied as T, and the sums are wide.
// The left factor comes as `Left`: T, or the wide attention, which is rounded to T.
template <class T, class Left>
class Product {
  // The attention is at most 1. Scaled so, that of a long document stays among float16's normal numbers.
  static constexpr float kScale = std::is_same_v<T, __half> && !std::is_same_v<Left, T> ? 0x1p15f : 1.0f;

 public:
  // Each factor is this lane's `Piece` for that depth.
  template <Depth kLeft, Depth kRight>
  __device__ __forceinline__ void add(const FactorPiece<Left>& left, const FactorPiece<T>& right) {
    stage<kLeft>(own_.factors, 0, left);
    stage<kRight>(own_.factors, kRightFactor, right);
    __syncwarp();  // every lane has staged its pieces
    sums_.add(own_);
    __syncwarp();  // every lane has read the factors, so the next ones or the result may take their place
  }

  // This lane's `Piece<>` of the result. It ends the product.
  __device__ __forceinline__ void read(ResultPiece<Wide<T>>& result) {
    sums_.read(own_, result);
#pragma unroll
    for (int at = 0; at < kWarpTokens * kQuad; ++at) result[at / kQuad][at % kQuad] *= 1 / kScale;
  }

 private:
  template <Depth kDepth, class Element>
  __device__ __forceinline__ static void stage(SharedFactors<T>& factors, int first_quad, const FactorPiece<Element>& quads) {
    constexpr bool kDown = kDepth == Depth::down;
    const Piece<kDepth> piece;
#pragma unroll
    for (int at = 0; at < kWarpTokens; ++at) {  // a row of the piece, or the upper or lower half of a column
      Quad<T> quad;
#pragma unroll
      for (int c = 0; c < kQuad; ++c) {
        const Element element = kDown ? quads[at].at[c] : quads[at % 2 * kQuad + c].at[at / 2];
        if constexpr (std::is_same_v<Element, T>) {
          quad.at[c] = element;
        } else {
          quad.at[c] = narrow<T>(kScale * element);
        }
      }
      if constexpr (kDown) {
        factors.at[piece.row + at][first_quad + piece.column / kQuad] = quad;
      } else {
        factors.at[piece.column + at / 2][first_quad + piece.row / kQuad + at % 2] = quad;
      }
    }
  }

  typename ProductShared<T>::Own& own_ = shared_memory<ProductShared<T>>().warps[warp_index()];
  Sums<T> sums_;
};

}  // namespace tae
