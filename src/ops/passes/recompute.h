// Trades time for memory: the backward pass makes activations again instead of keeping them.
#pragma once

#include "ops/program.h"

namespace lmsmith {

enum class Recompute : uint8_t {
  none,
  selective,  // the results of ops that do no work on the matrix units, such as norms and activations
  full,       // all but what passes from one block to the next
};

// `ops` is a forward pass of `forward_size` ops and then its backward pass, not yet fused.
Ops recompute(Program& program, Ops ops, size_t forward_size, Recompute level);

}  // namespace lmsmith
