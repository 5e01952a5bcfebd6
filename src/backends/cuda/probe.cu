// Finds out which of this build's code the driver loads for the GPU.
#include "backends/cuda/context.h"
#include "backends/cuda/gpu.h"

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
