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

constexpr int64_t kMostLayers = 1024;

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

  // What only published models set. Here 0 and empty mean the usual.
  std::vector<int64_t> windows;      // for each layer, the last positions that it attends to; 0 for all
  std::vector<int64_t> rope_layers;  // for each layer, 0 if it has no RoPE
  int64_t rope_size = 0;             // the channels of a head that rotate
  double window_rope_base = 0;       // of the layers with a window, whose RoPE is then never scaled
  int64_t query_scalar = 0;          // in place of the head size, by whose root attention divides its scores
  bool sequential = false;           // GPT-NeoX's MLP follows attention, and is not beside it
  bool tanh_gelu = false;            // its GELU is the approximate one

  int64_t window() const;  // of the layers that have one
  int64_t rotated_channels() const { return rope_size > 0 ? rope_size : head_size; }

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

}  // namespace lmsmith
