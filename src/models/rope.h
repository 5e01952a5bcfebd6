// The frequencies of rotary position embeddings (RoPE; Su et al., 2021).
#pragma once

#include <vector>

#include "io/fields.h"

namespace lmsmith {

// Llama 3's stretching of the slow rotary frequencies.
struct RopeScaling {
  double factor = 8;
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  int64_t original_context = 8192;

  bool operator==(const RopeScaling&) const = default;
};

// Radians a position, for each pair of a head's channels.
std::vector<double> rope_frequencies(double base, int64_t head_size, const std::optional<RopeScaling>& scaling = {});

// Under the names of Hugging Face, which ours share.
RopeScaling rope_scaling_from(const Fields& fields);
Json rope_scaling_to_json(const RopeScaling& scaling);

}  // namespace lmsmith
