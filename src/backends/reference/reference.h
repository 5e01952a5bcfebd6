// The oracle: the plainest scalar loops, in double. Each op means what its kernel here does.
#pragma once

#include <memory>

#include "runtime/backend.h"

namespace lmsmith {

std::unique_ptr<Backend> open_reference();

}  // namespace lmsmith
