#include "backends/device.h"

#include <algorithm>

#include "backends/machine.h"
#include "backends/open.h"
#include "core/fail.h"
#include "core/units.h"
#include "dist/rank_device.h"

namespace lmsmith {

std::string Device::description() const {
  const DeviceInfo& info = backend->info();
  if (info.kind != DeviceKind::cpu) return fmt::format("{}, {}", info.name, name_of(precision));
  return fmt::format("CPU ({}), {}, {}", info.name, counted(info.threads, "thread"), name_of(precision));
}

Device open_device(const DeviceOptions& options) {
  dist::Ranks alone;
  return open_device(options, alone);
}

Device open_device(const DeviceOptions& options, dist::Ranks& ranks) {
  constexpr int kMostThreads = 4096;
  if (options.threads < 0 || options.threads > kMostThreads) {
    refuse("--threads must be from 1 to {}, or 0 for every usable core, not {}", kMostThreads, options.threads);
  }
  const bool automatic = options.precision.empty();
  const Precision wanted = automatic ? Precision::fp32 : parse_precision(options.precision);
  const dist::DeviceLayer layer{[] { return static_cast<int>(survey_driver().gpus.size()); }, open_backend};
  Device device{.backend = dist::open_for_rank(ranks, layer, options.device, options.threads)};
  const DeviceInfo& info = device.backend->info();
  device.precision = automatic ? info.fastest : wanted;
  if (std::ranges::count(info.precisions, device.precision) == 0) {
    std::string offered;
    for (const Precision p : info.precisions) offered += fmt::format("{}{}", offered.empty() ? "" : ", ", name_of(p));
    refuse("{} cannot compute in {}; give --precision one of {}", info.name, options.precision, offered);
  }
  return device;
}

}  // namespace lmsmith
