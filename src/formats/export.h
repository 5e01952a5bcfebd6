// Writing a model for other programs.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/model_file.h"
#include "io/output.h"

namespace lmsmith {

std::vector<std::string> export_format_names();
// An unknown name is an InputError. For refusing it before a model is fetched.
void check_export_format(std::string_view name);

// The formats that can express a model of this config, such as {"hf", "gguf"}; none for speedrun.
std::vector<std::string> export_formats_of(const ModelConfig& config);

// `dtype` is f32, bf16 or f16. A model or type that the format cannot express is an InputError, and nothing is written.
// The model's own files count among the inputs of `to`.
void export_model(const Model& model, std::string_view format, Destination to, DType dtype);

}  // namespace lmsmith
