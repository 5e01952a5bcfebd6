// In a short pass, a weight's gradient takes a few microseconds to compute, and as long again to launch and to read
// back for the norm. Nothing in the backward pass waits for it, so several are put off and made together.
#pragma once

#include "ir/parameters.h"
#include "passes/target.h"

namespace lmsmith {

// Wherever the target offers WeightGradients. How they are grouped changes no bit.
void group_weight_gradients(Ops& ops, const Target& target);

// Where every one of the `passes` finishes a stretch of the gradients in such groups, has those sum its squares, and
// spares the routine `clip` from reading it. No other routine may change the gradients.
void measure_in_groups(Program& program, const Parameters& parameters, const std::vector<int>& passes, int clip);

}  // namespace lmsmith
