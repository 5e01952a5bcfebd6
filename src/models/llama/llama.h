#pragma once

#include "models/layers.h"

namespace lmsmith {

Head llama(const Layers& net);

}  // namespace lmsmith
