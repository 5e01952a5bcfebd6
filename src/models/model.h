// The model families, their shapes and their presets.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/recorder.h"
#include "models/rope.h"
#include "ops/loss.h"

namespace lmsmith {

// All that decides what a set of weights computes. A 0 is filled in by `completed`.
struct ModelConfig {
  std::string family;  // see family.h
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
  bool recurrent() const;
  bool operator==(const ModelConfig&) const = default;
};

// `name` is a family, which sets nothing else, or a preset such as "gpt2-124m". An unknown name is an InputError.
ModelConfig named_model(std::string_view name);
ModelConfig default_model();  // for a run that names none

// With the family's defaults in place of zeros. A shape that cannot be is an InputError that names the flags.
ModelConfig completed(ModelConfig config);

// These take a completed config. One function records training, evaluation and decoding.
Head forward(Recorder& recorder, const ModelConfig& config);
Parameters parameters_of(const ModelConfig& config);

// The work of one token in training, forward and backward, with attention counted as causal: what MFU counts.
double training_flops_per_token(const ModelConfig& config, int64_t length);

}  // namespace lmsmith
