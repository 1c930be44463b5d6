// Asks whether this build's kernels load on the current device. All files are built for the same architectures, so one
// empty kernel answers for them all.
#include <cuda_runtime.h>

#include "call.h"

namespace tae {
namespace {

__global__ void probe_kernel() {}

}  // namespace

std::pair<std::string, std::string> probe() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe_kernel);
  return {cudaGetErrorName(error), cudaGetErrorString(error)};
}

}  // namespace tae
