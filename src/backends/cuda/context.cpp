#include "backends/cuda/context.h"

#include <algorithm>

#include "core/fail.h"
#include "core/portable.h"

namespace lmsmith::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kDefaultSharedBytes = 48 * 1024;

// Of a block. It goes by capability, so that a GPU that is held to an older one's kernels has no more than that one.
size_t most_shared_bytes(int capability) {
  if (capability < 70) return kDefaultSharedBytes;
  if (capability < 80) return (capability == 75 ? 64 : 96) * kKiB;
  return (capability == 90 ? 227 : 99) * kKiB;
}

const char* remedy_for(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) return "free the GPU of other programs, or set a lower --memory-limit";
  return "`lmsmith doctor` checks the driver, the GPU and this build";
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed
  fail("CUDA failed while {}: {}; {}", what, cudaGetErrorString(status), remedy_for(status));
}

unsigned Fit::blocks_for(int64_t items) const { return std::clamp<int64_t>(ceil_div(items, threads), 1, blocks); }

Fit fit_kernel(const Context& context, const void* kernel, int64_t threads, int shared_bytes,
               int shared_bytes_per_thread) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int most = std::min(attributes.maxThreadsPerBlock, context.max_block) / kWarp * kWarp;
  const auto fitted = static_cast<int>(std::clamp<int64_t>(round_up(threads, kWarp), kWarp, most));
  const int shared = shared_bytes + fitted * shared_bytes_per_thread;
  if (shared + attributes.sharedSizeBytes > most_shared_bytes(context.abilities.capability))
    fail("a kernel needs {} bytes of shared memory, which is more than this GPU has; `lmsmith doctor` names the GPU",
         shared);
  if (shared + attributes.sharedSizeBytes > kDefaultSharedBytes && shared > attributes.maxDynamicSharedSizeBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared), "reserving shared memory");
  }
  int resident = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, fitted, shared), "sizing a launch");
  return {fitted, int64_t{std::max(resident, 1)} * context.abilities.multiprocessors};
}

}  // namespace lmsmith::cuda
