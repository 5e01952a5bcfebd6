// The frequencies of rotary position embeddings (RoPE; Su et al., 2021).
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "io/json.h"

namespace lmsmith {

class Fields;

// A way to stretch RoPE over `factor` times the context that a model was first trained on.
struct RopeScaling {
  enum class Kind : uint8_t {
    llama3,    // slows the pairs that turn few times within the original context, and leaves the fast ones
    linear,    // slows them all (Chen et al., 2023)
    dynamic,   // changes nothing within the model's context, which lmsmith never exceeds
    yarn,      // as llama3, with another ramp, and sharpens attention (Peng et al., 2023)
    longrope,  // a factor for each pair (Ding et al., 2024); the long ones apply only past the original context
  };

  double factor = 8;
  double slow_turns = 1;  // where the ramp starts and ends
  double fast_turns = 4;
  int64_t original_context = 8192;
  Kind kind = Kind::llama3;
  double attention_factor = 1;  // on the rotated channels of queries and keys
  std::vector<double> short_factors, long_factors;

  double usual_attention_factor() const;
  bool operator==(const RopeScaling&) const = default;
};

// Radians a position, for each pair of the `channels` that rotate.
std::vector<double> rope_frequencies(double base, int64_t channels, const std::optional<RopeScaling>& scaling = {});

// Under the names of Hugging Face, which ours share. `context` stands in for what they leave out, and an
// `original_context` other than 0 overrides theirs.
std::optional<RopeScaling> rope_scaling_from(const Fields& fields, int64_t context, int64_t original_context = 0);
Json rope_scaling_to_json(const RopeScaling& scaling);

}  // namespace lmsmith
