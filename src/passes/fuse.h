// Merges neighbouring ops into one, wherever the target has a kernel for the result.
#pragma once

#include "ir/program.h"
#include "passes/target.h"

namespace lmsmith {

// In every routine: an Add into the op before it, an activation or its derivative into a Matmul, and byproducts into
// the op that writes their source. Outputs that nothing reads any longer are discarded.
void fuse(Program& program, const Target& target);

}  // namespace lmsmith
