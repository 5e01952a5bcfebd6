// llm.c's batches, lines and files, on lmsmith's training loop.
#pragma once

#include <functional>
#include <string_view>

#include "compat/llmc/options.h"
#include "lmsmith/train.h"

namespace lmsmith::llmc {

using Print = std::function<void(std::string_view text)>;

// `print` gets what llm.c prints on standard output, on rank 0.
Ending run(const Options& options, const Print& print);

}  // namespace lmsmith::llmc
