// Checks the offsets and the index in one launch, with the conditions and messages of `Tokens.check` in
// tae_fast/tokens.py. A failed assert ends the CUDA context, so the kernels that are queued behind this one never run.
#include <algorithm>

#include "launch.cuh"
#include "layout.cuh"

namespace tae {
namespace {

// Each thread checks one offset and one token. Every failed assert prints a line, so only lane 0 of a warp asserts.
__global__ void __launch_bounds__(kTileThreads) check_layout_kernel(Layout layout) {
  const int64_t item = int64_t{blockIdx.x} * kTileThreads + threadIdx.x;
  const bool falls = item < layout.num_documents && first_token_of(layout, item + 1) < first_token_of(layout, item);
  const int64_t row = layout.index && item < layout.num_tokens ? row_of(layout, item) : 0;
  const unsigned any_falls = __ballot_sync(kFullMask, falls);
  const unsigned any_outside = __ballot_sync(kFullMask, row < 0 || row >= layout.num_rows);
  if (lane_index() != 0) return;
  TAE_DEVICE_ASSERT(item != 0 || first_token_of(layout, 0) == 0,
                    "offsets must start at 0. They are the B + 1 boundaries of B documents, "
                    "not their lengths or their ends.");
  TAE_DEVICE_ASSERT(!any_falls,
                    "offsets must never fall. They are the B + 1 boundaries of B documents, not their lengths.");
  TAE_DEVICE_ASSERT(item != 0 || first_token_of(layout, layout.num_documents) == layout.num_tokens,
                    "offsets must end at the number of tokens. They are the B + 1 boundaries of B documents: "
                    "to B offsets in EmbeddingBag's style, append that number.");
  TAE_DEVICE_ASSERT(!any_outside,
                    "index must lie in [0, R), where R is the number of rows, but holds a value outside.");
}

}  // namespace

void check_layout(const Call& call) {
  const int64_t threads = std::max(call.num_documents, call.index ? call.num_tokens : 0);
  launch(call, check_layout_kernel, ceil_div(threads, kTileThreads), kTileThreads, call);
}

}  // namespace tae
