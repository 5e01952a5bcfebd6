// Spares a token shift the mixes that only thin products read, as RWKV's low-rank pairs do.
//
// Each mix is as large as the layer's input, and is written and read again both ways. Folded into the weights, all of
// them become one product of the unshifted input, and what is shifted is its narrow result.
#pragma once

#include "ir/recorder.h"
#include "passes/target.h"

namespace lmsmith {

// Rewrites a forward pass before its backward pass is recorded, where the target offers JoinShifted.
void fold_mixes(Recorder& recorder, const Target& target);

// In the backward pass, gives each join the two gradients of every product after it, where the target offers that.
void fuse_low_rank_gradients(Ops& ops, const Target& target);

}  // namespace lmsmith
