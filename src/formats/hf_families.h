// The Hugging Face architectures that are one of our families: their config.json and their tensors' names.
#pragma once

#include <string_view>
#include <vector>

#include "formats/fields.h"
#include "formats/layout.h"
#include "models/model.h"

namespace lmsmith {

constexpr std::string_view kHfHead = "lm_head.weight";

struct HfFamily {
  std::string_view model_type;
  std::string_view architecture;
  bool (*expresses)(const ModelConfig&);
  ModelConfig (*read_config)(const Fields&);
  Json (*write_config)(const ModelConfig&);
  std::string_view body_prefix;  // before every name but the head's; a model saved without its head has none
  Layout layout;
  std::vector<std::string_view> buffers;  // the ends of the names of stored tensors that are not weights
};

// An unknown "model_type" is an InputError.
const HfFamily& hf_family_of(const Fields& config);
// Null if there is none.
const HfFamily* hf_family_of(const ModelConfig& config);

}  // namespace lmsmith
