// lmsmith's own model folder: every parameter under its own name, and every field of the config.
#pragma once

#include "formats/model_file.h"
#include "io/fields.h"

namespace lmsmith {

bool is_native(const Fields& config);
Model load_native(const fs::path& folder, const Fields& config);

// `completed`, with errors that name the file that the config came from.
ModelConfig completed_from(const ModelConfig& config, std::string_view source);

// What the size of a vocabulary suggests, for a model that comes with no tokenizer.
Tokenizer assumed_tokenizer(int64_t vocab);
Tokenizer tokenizer_in(const fs::path& folder, int64_t vocab);

}  // namespace lmsmith
