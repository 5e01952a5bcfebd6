// The lmsmith library: train, load, evaluate, generate and tokenize. Failures are thrown as lmsmith::Error.
#pragma once

#include "lmsmith/error.h"
#include "lmsmith/model.h"
#include "lmsmith/train.h"

namespace lmsmith {

const char* version();  // such as "0.1.0"

// Stops the notices and progress bars on standard error. Warnings are still printed.
void set_quiet(bool quiet);

}  // namespace lmsmith
