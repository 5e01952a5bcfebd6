#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "core/fail.h"

namespace lmsmith {
namespace {

// Pairs that turn only a few times within the original context are slowed by `factor`; fast ones are left alone.
double stretched(double frequency, const RopeScaling& scaling) {
  const double turns = static_cast<double>(scaling.original_context) * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp(
      (turns - scaling.low_frequency_factor) / (scaling.high_frequency_factor - scaling.low_frequency_factor), 0., 1.);
  return frequency * (kept + (1 - kept) / scaling.factor);
}

}  // namespace

std::vector<double> rope_frequencies(double base, int64_t head_size, const std::optional<RopeScaling>& scaling) {
  std::vector<double> frequencies;
  for (int64_t channel = 0; channel < head_size; channel += 2) {
    const double plain = std::pow(base, -static_cast<double>(channel) / static_cast<double>(head_size));
    frequencies.push_back(scaling ? stretched(plain, *scaling) : plain);
  }
  return frequencies;
}

RopeScaling rope_scaling_from(const Fields& fields) {
  const RopeScaling scaling{fields.positive("factor"), fields.positive("low_freq_factor"),
                            fields.positive("high_freq_factor"), fields.count("original_max_position_embeddings")};
  if (scaling.high_frequency_factor <= scaling.low_frequency_factor) {
    refuse("{}: \"high_freq_factor\" is {}, not above \"low_freq_factor\" {}; mend or replace it", fields.source(),
           scaling.high_frequency_factor, scaling.low_frequency_factor);
  }
  return scaling;
}

Json rope_scaling_to_json(const RopeScaling& scaling) {
  return {{"rope_type", "llama3"},
          {"factor", scaling.factor},
          {"low_freq_factor", scaling.low_frequency_factor},
          {"high_freq_factor", scaling.high_frequency_factor},
          {"original_max_position_embeddings", scaling.original_context}};
}

}  // namespace lmsmith
