// The lmsmith library: train, load, evaluate, generate and tokenize. Failures are thrown as lmsmith::Error.
#pragma once

#include "lmsmith/error.h"
#include "lmsmith/flags.h"
#include "lmsmith/model.h"
#include "lmsmith/train.h"

namespace lmsmith {

const char* version();  // such as "0.1.0"

// Stops the notices and progress bars on standard error. Warnings are still printed.
void set_quiet(bool quiet);

// Sends them to `write` instead, which may be called from any thread; an empty one restores standard error. With
// `redraws`, a progress bar is drawn again and again on one line, after a carriage return.
void set_log_writer(std::function<void(std::string_view)> write, bool redraws = false);

// While this thread downloads, prepares data, loads weights, evaluates or exports, it often calls `check`, which may
// throw to give that up. From a run's first step on, only its hooks can stop it.
void set_interruption_check(std::function<void()> check);

}  // namespace lmsmith
