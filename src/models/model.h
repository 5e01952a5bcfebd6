// The model families, their shapes and their presets.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/recorder.h"
#include "ops/loss.h"

namespace lmsmith {

// Llama 3's stretching of the slow rotary frequencies.
struct RopeScaling {
  double factor = 8;
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  int64_t original_context = 8192;

  bool operator==(const RopeScaling&) const = default;
};

// All that decides what a set of weights computes. A 0 is filled in by `completed`.
struct ModelConfig {
  std::string family;  // gpt2, llama, speedrun, rwkv7 or rwkvx
  int64_t layers = 0;
  int64_t width = 0;
  int64_t vocab = 0;
  int64_t context = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t hidden = 0;  // the feed-forward layer's width
  double norm_epsilon = 0;
  bool tied = false;     // the head is the token embedding; always so in gpt2
  bool qk_norm = false;  // llama only, where it gives Qwen3's layout
  double rope_base = 0;
  std::optional<RopeScaling> rope_scaling;
  bool ternary = false;                                                  // the blocks' linear layers
  int64_t decay_rank = 0, rate_rank = 0, value_rank = 0, gate_rank = 0;  // of RWKV's low-rank pairs

  // It carries a state from token to token, so it reads texts of any length, and `context` only records its training.
  bool recurrent() const { return family.starts_with("rwkv"); }
  bool operator==(const ModelConfig&) const = default;
};

// `name` is a family, which sets nothing else, or a preset such as "gpt2-124m". The fields that follow from others
// stay 0, so that flags can still change the shape. An unknown name is an InputError that lists the known ones.
ModelConfig named_model(std::string_view name);
std::vector<std::string> model_names();

// With the family's defaults in place of zeros. A shape that cannot be is an InputError that names the flags.
ModelConfig completed(ModelConfig config);

// These take a completed config. One function records training, evaluation and decoding.
Head forward(Recorder& recorder, const ModelConfig& config);
Parameters parameters_of(const ModelConfig& config);

// Radians a position, for each pair of a head's channels.
std::vector<double> rotary_frequencies(const ModelConfig& config);

// The work of one token in training, forward and backward, with attention counted as causal: what MFU counts.
double training_flops_per_token(const ModelConfig& config, int64_t length);

}  // namespace lmsmith
