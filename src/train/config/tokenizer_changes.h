// --add-tokens and --chat-template.
#pragma once

#include <optional>

#include "formats/model_file.h"
#include "lmsmith/options.h"

namespace lmsmith {

// For a new run. The model that it starts from gets a row for each new token, at the mean of the old tokens' rows.
Tokenizer with_requested_changes(Tokenizer tokenizer, const TrainOptions& options, std::optional<Model>& start);

}  // namespace lmsmith
