// SR4 and SR4-W: which tensors have their state packed, and the ops that update them.
#pragma once

#include "optim/groups.h"

namespace lmsmith {

// Allocates the group's state, lists it in `states` and records the update.
void record_sr4(Recorder& recorder, const Group& group, const OptimizerConfig& config,
                std::vector<OptimizerState>& states);

}  // namespace lmsmith
