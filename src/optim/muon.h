// Muon (Jordan et al., 2024): momentum, made nearly orthogonal by a Newton-Schulz iteration.
#pragma once

#include "optim/groups.h"

namespace lmsmith {

// `momentum` has an element for each of the group's.
void record_muon(Recorder& recorder, const Group& group, const Tensor& momentum);

}  // namespace lmsmith
