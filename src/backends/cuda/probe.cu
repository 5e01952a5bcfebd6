// Finds out which of this build's code the driver loads for the card.
#include "backends/cuda/card.h"
#include "backends/cuda/context.h"

namespace lmsmith::cuda {
namespace {

__global__ void probe_kernel() {}

}  // namespace

int compiled_capability() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(probe_kernel)),
        "loading this build's kernels");
  return attributes.ptxVersion;
}

}  // namespace lmsmith::cuda
