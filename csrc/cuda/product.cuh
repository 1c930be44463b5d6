// A matrix product by one warp, with a result of 32 x 32. float16 and bfloat16 take tensor cores from sm_80 on.
//
// The axis that is summed over is called the depth, and each step takes 32 of it. The lanes load both factors from
// global memory, a piece each, and stage them in the warp's own shared memory, where every lane can read all of them.
// No warp ever waits for another.
#pragma once

#include "launch.cuh"
#include "tile.cuh"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define TAE_TENSOR_CORES
#include <mma.h>
#endif

namespace tae {

// Whether a factor's rows or its columns in global memory are the depth.
enum class Depth { rows, columns };

// The first row and column of this lane's piece, 8 rows x 4 columns, of a 32 x 32 matrix. The pieces are arranged so
// that neighbouring lanes stage into the same row of shared memory.
template <Depth kDepth = Depth::rows>
struct LanePiece {
  const int row = (kDepth == Depth::rows ? lane_index() / 8 : lane_index() % 4) * kSliceSize;
  const int column = (kDepth == Depth::rows ? lane_index() % 8 : lane_index() / 4) * kVecSize;
};

template <class T>
using FactorPiece = Vec4<T>[kSliceSize];
template <class Float>
using ResultPiece = Float[kSliceSize][kVecSize];

// A matrix of 32 rows in shared memory. Each row is padded, which spreads a column over the memory's banks.
//
// Tensor cores restrict the pitch, the distance between two rows. The CUDA C++ guide asks for a multiple of 16 bytes.
// The PTX manual ("Matrix Storage for WMMA") asks for a multiple of the fragment that a lane holds, which is 16 bytes
// for bfloat16, and 32 bytes for float16 and for the float accumulator.
template <class T, int kColumns, int kPadding>
struct alignas(32) SharedMatrix {
  static constexpr int kPitch = kColumns + kPadding;  // in elements
  Vec4<T> at[kTileSize][kPitch / kVecSize];
};

// A row holds one depth of the left factor and then of the right factor, so that both share one padding.
template <class T>
using SharedFactors = SharedMatrix<T, 2 * kTileSize, std::is_same_v<T, __half> ? 16 : sizeof(T) == 2 ? 8 : 4>;
constexpr int kRightFactor = kTileSize / kVecSize;  // The right factor starts at this Vec4 of a row.

// Only tensor cores pass their result through shared memory.
using SharedResult = SharedMatrix<float, kTileSize, 8>;

// The shared memory of a block whose warps each compute a product.
template <class T>
struct ProductShared {
  static constexpr int kWarps = sizeof(T) == 8 ? 2 : 4;  // Four warps of doubles would need over 48 KB.
  union OfWarp {
    SharedFactors<T> factors;
    SharedResult result;
  } warps[kWarps];
};

// Which of a launch's products this warp computes. In the last block it may be past the last product.
template <class T>
__device__ __forceinline__ int64_t product_index() {
  return int64_t{blockIdx.x} * ProductShared<T>::kWarps + warp_index();
}

// Launches a kernel with a warp for each product.
template <class T, class... Parameters>
void launch_products(const Call& call, void (*kernel)(Parameters...), int64_t num_products,
                     typename TypeIdentity<Parameters>::Type... arguments) {
  constexpr int kWarps = ProductShared<T>::kWarps;
  launch<ProductShared<T>>(call, kernel, ceil_div(num_products, kWarps), kWarps * kWarpSize, arguments...);
}

// The running sums of a product. Without tensor cores, each lane sums its own piece of the result.
template <class T, class = void>
struct Accumulator {
  using Shared = typename ProductShared<T>::OfWarp;
  ResultPiece<Acc<T>> sums = {};

  __device__ void add(const Shared& shared) {
    const LanePiece<> piece;
#pragma unroll 8
    for (int depth = 0; depth < kTileSize; ++depth) {
      const Vec4<T>* left_start = &shared.factors.at[depth][piece.row / kVecSize];
      const Vec4<T> left[2] = {left_start[0], left_start[1]};
      const Vec4<T> right = shared.factors.at[depth][kRightFactor + piece.column / kVecSize];
#pragma unroll
      for (int r = 0; r < kSliceSize; ++r) {
#pragma unroll
        for (int c = 0; c < kVecSize; ++c) {
          sums[r][c] += upcast(left[r / kVecSize].at[r % kVecSize]) * upcast(right.at[c]);
        }
      }
    }
  }

  __device__ void read(Shared&, ResultPiece<Acc<T>>& result) const {
#pragma unroll
    for (int r = 0; r < kSliceSize; ++r) {
#pragma unroll
      for (int c = 0; c < kVecSize; ++c) result[r][c] = sums[r][c];
    }
  }
};

#ifdef TAE_TENSOR_CORES
// With tensor cores the sums are 2 x 2 fragments of 16 x 16 floats. CUDA does not document which lane holds which
// element of a fragment, so the result reaches the lanes through shared memory.
template <class T>
struct Accumulator<T, std::enable_if_t<sizeof(T) == 2>> {
  using Shared = typename ProductShared<T>::OfWarp;
  static constexpr int kSide = 16;
  template <class Use, class Element, class Order = void>
  using Fragment = nvcuda::wmma::fragment<Use, kSide, kSide, kSide, Element, Order>;
  Fragment<nvcuda::wmma::accumulator, float> sums[2][2];

  __device__ Accumulator() {
#pragma unroll
    for (int i = 0; i < 4; ++i) nvcuda::wmma::fill_fragment(sums[i / 2][i % 2], 0.0f);
  }

  __device__ void add(const Shared& shared) {
    namespace wmma = nvcuda::wmma;
#pragma unroll
    for (int depth = 0; depth < kTileSize; depth += kSide) {
      Fragment<wmma::matrix_a, T, wmma::col_major> left[2];
      Fragment<wmma::matrix_b, T, wmma::row_major> right[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Vec4<T>* corner = &shared.factors.at[depth][i * kSide / kVecSize];
        wmma::load_matrix_sync(left[i], corner[0].at, SharedFactors<T>::kPitch);
        wmma::load_matrix_sync(right[i], corner[kRightFactor].at, SharedFactors<T>::kPitch);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) wmma::mma_sync(sums[i / 2][i % 2], left[i / 2], right[i % 2], sums[i / 2][i % 2]);
    }
  }

  __device__ void read(Shared& shared, ResultPiece<float>& result) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* corner = shared.result.at[i / 2 * kSide][i % 2 * kSide / kVecSize].at;
      nvcuda::wmma::store_matrix_sync(corner, sums[i / 2][i % 2], SharedResult::kPitch, nvcuda::wmma::mem_row_major);
    }
    __syncwarp();  // Every lane has stored its elements of the result.
    const LanePiece<> piece;
#pragma unroll
    for (int r = 0; r < kSliceSize; ++r) {
      const Vec4<float> vec = shared.result.at[piece.row + r][piece.column / kVecSize];
#pragma unroll
      for (int c = 0; c < kVecSize; ++c) result[r][c] = vec.at[c];
    }
  }
};
#endif

// A product whose factors are multiplied as T and summed as Acc<T>. The whole warp calls each function.
// The left factor arrives as `Left`, which is either T or, for the attention, Acc<T>. It is then rounded to T.
template <class T, class Left>
class WarpProduct {
  // A long document's attention would underflow in float16. It is at most 1, so this scale cannot overflow it.
  static constexpr float kScale = std::is_same_v<T, __half> && !std::is_same_v<Left, T> ? 0x1p15f : 1.0f;

 public:
  // Adds one step of 32 depths. `left` is this lane's LanePiece<kLeft>, and `right` its LanePiece<kRight>.
  template <Depth kLeft, Depth kRight>
  __device__ __forceinline__ void add(const FactorPiece<Left>& left, const FactorPiece<T>& right) {
    stage<kLeft>(shared_.factors, 0, left);
    stage<kRight>(shared_.factors, kRightFactor, right);
    __syncwarp();  // Every lane has staged its pieces.
    accumulator_.add(shared_);
    __syncwarp();  // Every lane has read the factors, so the next ones or the result may take their place.
  }

  // Gives this lane's LanePiece<> of the result. No `add` may follow.
  __device__ __forceinline__ void read(ResultPiece<Acc<T>>& result) {
    accumulator_.read(shared_, result);
#pragma unroll
    for (int i = 0; i < kSliceSize * kVecSize; ++i) result[i / kVecSize][i % kVecSize] *= 1 / kScale;
  }

 private:
  // Copies this lane's piece into the rows of `factors`, from their Vec4 number `first_vec` on. A piece whose columns
  // are the depth is transposed on the way.
  template <Depth kDepth, class Element>
  __device__ __forceinline__ static void stage(SharedFactors<T>& factors, int first_vec,
                                               const FactorPiece<Element>& loaded) {
    constexpr bool kTransposes = kDepth == Depth::columns;
    const LanePiece<kDepth> piece;
#pragma unroll
    for (int i = 0; i < kSliceSize; ++i) {
      Vec4<T> vec;  // This is row i of the piece, or when transposing one half of its column i / 2.
#pragma unroll
      for (int c = 0; c < kVecSize; ++c) {
        const Element element = kTransposes ? loaded[i % 2 * kVecSize + c].at[i / 2] : loaded[i].at[c];
        if constexpr (std::is_same_v<Element, T>) {
          vec.at[c] = element;
        } else {
          vec.at[c] = downcast<T>(kScale * element);
        }
      }
      if constexpr (kTransposes) {
        factors.at[piece.column + i / 2][first_vec + piece.row / kVecSize + i % 2] = vec;
      } else {
        factors.at[piece.row + i][first_vec + piece.column / kVecSize] = vec;
      }
    }
  }

  typename ProductShared<T>::OfWarp& shared_ = shared_memory<ProductShared<T>>().warps[warp_index()];
  Accumulator<T> accumulator_;
};

}  // namespace tae
