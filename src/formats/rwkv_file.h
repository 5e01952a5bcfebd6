// The .pth files of RWKV-LM and RWKV-X.
#pragma once

#include "formats/model_file.h"

namespace lmsmith {

// The file holds tensors alone, so the model's shape is read from theirs.
Model load_rwkv(const fs::path& file);

bool rwkv_expresses(const ModelConfig& config);
void export_rwkv(const Model& model, const fs::path& file, DType dtype);

}  // namespace lmsmith
