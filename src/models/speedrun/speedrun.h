// What the two speedrun families share.
#pragma once

#include "models/layers.h"

namespace lmsmith {

struct SpeedrunOptions {
  double head_gain = 0;  // the first value of the gains of normalised queries and keys; 0 for no gains
  bool shifts = false;   // each feed-forward layer's input is mixed with that of the token before
};

Head speedrun_stack(const Layers& net, const SpeedrunOptions& options);

}  // namespace lmsmith
