#include "runtime/budget.h"

#include <limits>

#include "core/portable.h"
#include "core/units.h"
#include "platform/os.h"

namespace lmsmith {
namespace {

// What is taken after the plan is made: kernels that load on first use, and the libraries' own buffers.
constexpr int64_t kLaterOnGpu = 40 * kMiB;
constexpr int64_t kLaterOnCpu = 48 * kMiB;
constexpr int64_t kAssumedReserve = 768 * kMiB;

int64_t reserve_of(const Backend& backend) {
  return backend.memory().process + (backend.info().kind == DeviceKind::cuda ? kLaterOnGpu : kLaterOnCpu);
}

}  // namespace

Budget Budget::of(const Backend& backend, int64_t memory_limit, int local_ranks) {
  const bool gpu = backend.info().kind == DeviceKind::cuda;
  const MemoryUse use = backend.memory();
  const int64_t available = use.free / (gpu ? 1 : local_ranks) + use.process;
  const bool from_limit = memory_limit > 0 && memory_limit < available;
  return {.gpu = gpu,
          .device = from_limit ? memory_limit : available,
          .reserve = reserve_of(backend),
          .host = os::available_memory() / local_ranks,
          .from_limit = from_limit};
}

Budget Budget::of_another_gpu(int64_t memory_limit, const Backend* here) {
  return {.gpu = true,
          .device = memory_limit,
          .reserve = here == nullptr ? kAssumedReserve : reserve_of(*here),
          .host = std::numeric_limits<int64_t>::max(),
          .from_limit = true,
          .assumed = here == nullptr};
}

}  // namespace lmsmith
