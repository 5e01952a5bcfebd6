#include "models/layers.h"

#include <cmath>

#include "core/portable.h"
#include "ops/matmul.h"
#include "ops/norm.h"
#include "ops/ternary.h"

namespace lmsmith {
namespace {

constexpr int64_t kVocabularyMultiple = 128;

}  // namespace

Tensor Layers::parameter(Parameter parameter) const {
  parameter.name = prefix_ + parameter.name;
  return recorder_.parameter(std::move(parameter));
}

Tensor Layers::vector(const std::string& name, int64_t size, const Init& init) const {
  return parameter({name, 1, size, Role::vector, init});
}

Tensor Layers::vocabulary_table(const std::string& name, Role role, const Init& init, int64_t width) const {
  const int64_t padding = round_up(config_.vocab, kVocabularyMultiple) - config_.vocab;
  return parameter({name + ".weight", config_.vocab, width > 0 ? width : config_.width, role, init, {}, padding});
}

Tensor Layers::linear(const std::string& name, const Tensor& x, int64_t outputs, const LinearOptions& options) const {
  Parameter matrix{name + ".weight", outputs, x.cols, Role::matrix, options.init, options.parts};
  matrix.ternary = config_.ternary;
  const Tensor weight = parameter(std::move(matrix));
  const Tensor bias =
      options.bias ? parameter({name + ".bias", 1, outputs, Role::vector, Init::constant(0), options.parts}) : Tensor{};
  return lmsmith::linear(recorder_, config_.ternary ? quantise_rows(recorder_, x) : x, weight, bias);
}

Tensor Layers::layer_norm(const std::string& name, const Tensor& x) const {
  const Tensor gain = vector(name + ".weight", x.cols, Init::constant(1));
  const Tensor bias = vector(name + ".bias", x.cols, Init::constant(0));
  return lmsmith::layer_norm(recorder_, x, gain, bias, static_cast<float>(config_.norm_epsilon));
}

Tensor Layers::rms_norm(const std::string& name, const Tensor& x) const {
  const Tensor gain = vector(name + ".weight", x.cols, Init::constant(1));
  return lmsmith::rms_norm(recorder_, x, gain, static_cast<float>(config_.norm_epsilon));
}

Tensor Layers::qkv(const Tensor& x, LinearOptions options) const {
  const Heads h = heads();
  options.parts = {h.queries * h.size, h.keys * h.size, h.keys * h.size};
  return linear("attn_qkv", x, h.columns(), options);
}

// A pair that is not to rotate has a frequency of 0. Factors on the scores are put on both queries and keys here.
Tensor Layers::rotary(const Tensor& qkv, const HeadNorm& norm, bool has_window) const {
  const ModelConfig& c = config_;
  const bool local = has_window && c.window_rope_base > 0;
  const std::optional<RopeScaling> scaling = local ? std::nullopt : c.rope_scaling;
  std::vector<double> frequencies =
      rope_frequencies(local ? c.window_rope_base : c.rope_base, c.rotated_channels(), scaling);
  const double ratio = c.query_scalar > 0 ? static_cast<double>(c.head_size) / static_cast<double>(c.query_scalar) : 1;
  const double scale = std::pow(ratio, 0.25);
  std::vector<double> scales(frequencies.size(), scale * (scaling ? scaling->attention_factor : 1));
  frequencies.resize(c.head_size / 2, 0);
  scales.resize(c.head_size / 2, scale);
  return lmsmith::rotary(recorder_, qkv, heads(), frequencies, norm, scales);
}

Tensor Layers::residual(const Tensor& x, const Tensor& branch) const {
  return add(recorder_, x, dropout(recorder_, branch));
}

}  // namespace lmsmith
