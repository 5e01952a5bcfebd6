// ZeRO: which weights each rank updates, and an update cut down to one rank's.
#pragma once

#include <set>

#include "optim/optimizer.h"
#include "passes/data_parallel.h"

namespace lmsmith {

// Evenly by the optimizer's state, and between SR4's blocks. Muon's matrices and ternary ones stay whole.
Shares share_out(const Parameters& parameters, const OptimizerConfig& config, int rank, int ranks);

// Leaves of `update`, which was recorded with this `Pass::owned`, the part that moves those weights, bit for bit as the
// whole would. The buffers that no other routine needs shrink to what it touches, and are returned.
std::set<int32_t> keep_share(Program& program, Ops& update, const Parameters& parameters, const Range& owned);

}  // namespace lmsmith
