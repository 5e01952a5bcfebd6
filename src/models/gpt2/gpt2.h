#pragma once

#include "models/model.h"

namespace lmsmith {

ModelConfig gpt2_shape(int64_t layers, int64_t width, int64_t vocab = 50257, int64_t context = 1024, int64_t heads = 0);

}  // namespace lmsmith
