// Trades time for memory: the backward pass makes activations again instead of keeping them.
#pragma once

#include "ir/program.h"

namespace lmsmith {

enum class Recompute : uint8_t {
  none,
  selective,  // what is cheap for its size, such as the results of norms and activations
  full,       // all but the residual stream
};

// In every routine that has a backward pass. It comes after fusion and repeats the fused ops, so no bit changes.
// Up to `kept_bytes` of the results of products are kept all the same.
void recompute(Program& program, Ops& ops, Recompute level, int64_t kept_bytes = 0);

}  // namespace lmsmith
