// Layers with their parameters, which models are written in. Parameters have GGUF's names.
#pragma once

#include <string>

#include "models/model.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/embed.h"

namespace lmsmith {

constexpr double kDeviation = 0.02;  // of new weights: GPT-2's, which most later models kept

struct LinearOptions {
  Init init;
  bool bias = false;
  std::vector<int64_t> parts;  // see Parameter
};

// A recorder, and the prefix of the parameters that are declared through it.
class Layers {
 public:
  Layers(Recorder& recorder, const ModelConfig& config, std::string prefix = {})
      : recorder_(recorder), config_(config), prefix_(std::move(prefix)) {}

  operator Recorder&() const { return recorder_; }  // NOLINT(google-explicit-constructor): ops take it as it is
  const ModelConfig& config() const { return config_; }
  Layers block(int64_t index) const { return {recorder_, config_, "blk." + std::to_string(index) + "."}; }

  Tensor parameter(Parameter parameter) const;
  Tensor vector(const std::string& name, int64_t size, const Init& init) const;
  // One row a token, padded so that the head's products suit the matrix units.
  Tensor vocabulary_table(const std::string& name, Role role, const Init& init, int64_t width = 0) const;

  Tensor linear(const std::string& name, const Tensor& x, int64_t outputs, const LinearOptions& options) const;
  Tensor layer_norm(const std::string& name, const Tensor& x) const;
  Tensor rms_norm(const std::string& name, const Tensor& x) const;

  Heads heads() const { return {config_.heads, config_.kv_heads, config_.head_size}; }
  Tensor qkv(const Tensor& x, LinearOptions options) const;
  Tensor rotary(const Tensor& qkv, const HeadNorm& norm, bool has_window = false) const;

  // x + dropout(branch)
  Tensor residual(const Tensor& x, const Tensor& branch) const;

 private:
  Recorder& recorder_;
  const ModelConfig& config_;
  std::string prefix_;
};

}  // namespace lmsmith
