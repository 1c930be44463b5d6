// `Tokens.check` in one launch, with the messages of tae_fast/tokens.py. A failed assert ends the CUDA context, so the
// kernels that are queued behind this one never run.
#include <algorithm>

#include "launch.cuh"
#include "layout.cuh"

namespace tae {
namespace {

// A thread for each offset and each token. One lane speaks for its warp, since every failed assert prints a line.
__global__ void __launch_bounds__(kTileThreads) check_layout_kernel(Layout layout) {
  const int64_t at = int64_t{blockIdx.x} * kTileThreads + threadIdx.x;
  const bool falls = at < layout.documents && first_token(layout, at + 1) < first_token(layout, at);
  const int64_t row = layout.index && at < layout.tokens ? row_of(layout, at) : 0;
  const unsigned falling = __ballot_sync(kAllLanes, falls);
  const unsigned outside = __ballot_sync(kAllLanes, row < 0 || row >= layout.rows);
  if (lane_index() != 0) return;
  TAE_DEVICE_ASSERT(at != 0 || first_token(layout, 0) == 0,
                    "offsets must start at 0. They are the B + 1 boundaries of B documents, "
                    "not their lengths or their ends.");
  TAE_DEVICE_ASSERT(!falling,
                    "offsets must never fall. They are the B + 1 boundaries of B documents, not their lengths.");
  TAE_DEVICE_ASSERT(at != 0 || first_token(layout, layout.documents) == layout.tokens,
                    "offsets must end at the number of tokens. They are the B + 1 boundaries of B documents: "
                    "to B offsets in EmbeddingBag's style, append that number.");
  TAE_DEVICE_ASSERT(!outside, "index must lie in [0, R), where R is the number of rows, but holds a value outside.");
}

}  // namespace

void check_layout(const Call& call) {
  const int64_t threads = std::max(call.documents, call.index ? call.tokens : 0);
  launch(call, check_layout_kernel, ceil_div(threads, kTileThreads), kTileThreads, call);
}

}  // namespace tae
