// The device that each rank takes.
#pragma once

#include "dist/ranks.h"
#include "runtime/backend.h"

namespace lmsmith::dist {

// All that a rank asks of the machine's devices.
struct DeviceLayer {
  std::function<int()> count_gpus;  // those that this process may see; it opens none
  std::function<std::unique_ptr<Backend>(const std::string& device, int threads)> open;
};

// "auto" and "cuda" mean the GPU of the rank's number on its machine, or the only one where its launcher shows it just
// one. With `threads` 0, the ranks of a machine share its cores. The back end has joined the ranks.
std::unique_ptr<Backend> open_for_rank(Ranks& ranks, const DeviceLayer& layer, const std::string& device, int threads);

}  // namespace lmsmith::dist
