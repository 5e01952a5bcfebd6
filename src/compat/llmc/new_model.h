// The models that llm.c makes from a descriptor, with its initial weights.
#pragma once

#include <string_view>

#include "models/model.h"

namespace lmsmith::llmc {

// "d12", "gpt2:d12" or "gpt3:c768". Any other is an InputError that lists the known ones.
ModelConfig described_model(std::string_view descriptor);

// PyTorch's normal draws from seed 42, on one stream. It is fastest when asked in the order of declaration.
WeightSource initial_weights(const ModelConfig& config);

}  // namespace lmsmith::llmc
