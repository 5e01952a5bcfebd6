// llm.c's training loop, on lmsmith's training step.
#pragma once

#include <functional>
#include <string_view>

#include "compat/llmc/options.h"
#include "platform/process.h"

namespace lmsmith::llmc {

using Print = std::function<void(std::string_view text)>;

// `print` gets what llm.c prints on standard output, on rank 0. Returns the signal that stopped the run early, if one
// did.
os::StopRequest run(const Options& options, const Print& print);

}  // namespace lmsmith::llmc
