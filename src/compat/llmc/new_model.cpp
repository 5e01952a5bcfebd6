#include "compat/llmc/new_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/fail.h"
#include "formats/llmc_state.h"

namespace lmsmith::llmc {
namespace {

constexpr uint32_t kSeed = 42;
constexpr int kGroup = 16;  // values that are transformed together

struct Descriptor {
  std::string_view name;
  int64_t layers, width, heads;
};

constexpr std::array<Descriptor, 16> kDescriptors{{
    {"d6", 6, 384, 6},
    {"d12", 12, 768, 12},
    {"d24", 24, 1024, 16},
    {"d36", 36, 1280, 20},
    {"d48", 48, 1600, 25},
    {"d60", 60, 1920, 30},
    {"d72", 72, 2880, 30},
    {"d84", 84, 3456, 36},
    {"gpt3:c384", 6, 384, 6},
    {"gpt3:c768", 12, 768, 12},
    {"gpt3:c1024", 24, 1024, 16},
    {"gpt3:c1536", 24, 1536, 16},
    {"gpt3:c2048", 24, 2048, 16},
    {"gpt3:c2560", 32, 2560, 32},
    {"gpt3:c4096", 32, 4096, 32},
    {"gpt3:c12288", 96, 12288, 96},
}};

// Box and Muller's transform, with the roundings of PyTorch's CPU kernel.
void fill_group(Twister& twister, float deviation, float* values) {
  for (int j = 0; j < kGroup; ++j) values[j] = static_cast<float>(twister.draw() & 0xFFFFFF) * 0x1p-24F;
  for (int j = 0; j < kGroup / 2; ++j) {
    const float radius = std::sqrt(-2 * std::log(1 - values[j] + 1e-12F));
    const auto angle = static_cast<float>(2 * std::numbers::pi * values[j + kGroup / 2]);
    values[j] = radius * std::cos(angle) * deviation;
    values[j + kGroup / 2] = radius * std::sin(angle) * deviation;
  }
}

}  // namespace

ModelConfig described_model(std::string_view descriptor) {
  const std::string_view name = descriptor.substr(descriptor.starts_with("gpt2:d") ? 5 : 0);
  std::vector<std::string_view> known;
  for (const Descriptor& d : kDescriptors) {
    if (d.name == name)
      return completed({"gpt2", d.layers, d.width, 50257, name.starts_with('d') ? 1024 : 2048, d.heads});
    known.push_back(d.name);
  }
  refuse("-e {} is not known; give a .bin file, a model's folder or hub name, or one of {}", descriptor,
         fmt::join(known, ", "));
}

WeightSource initial_weights(const ModelConfig& config) {
  // gpt2 declares its matrices in the order in which llm.c draws them.
  std::map<std::string, int64_t> starts;
  int64_t total = 0;
  const Parameters parameters = parameters_of(config);
  for (const Parameter& parameter : parameters.list()) {
    if (parameter.init.kind != Init::Kind::normal) continue;
    if (parameter.size() % kGroup != 0) fail("llm.c's initial weights need a width that {} divides", kGroup);
    starts[parameter.name] = total;
    total += parameter.size();
  }
  return [starts, twister = Twister(kSeed), drawn = int64_t{0}](const Parameter& parameter, float* values) mutable {
    const auto scale = static_cast<float>(parameter.init.scale);
    if (parameter.init.kind != Init::Kind::normal) return std::fill(values, values + parameter.size(), scale);
    const int64_t start = starts.at(parameter.name);
    if (drawn > start) std::tie(twister, drawn) = std::pair(Twister(kSeed), 0);
    for (; drawn < start; ++drawn) twister.draw();
    for (int64_t i = 0; i < parameter.size(); i += kGroup) fill_group(twister, scale, values + i);
    drawn += parameter.size();
  };
}

}  // namespace lmsmith::llmc
