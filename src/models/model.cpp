#include "models/model.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/fail.h"
#include "core/portable.h"
#include "models/family.h"
#include "models/layers.h"

namespace lmsmith {

Family LMSMITH_FAMILIES;  // one function for each folder, listed by CMakeLists.txt

namespace {

constexpr int64_t kUsualHeadSize = 64;
constexpr int64_t kLargestDimension = int64_t{1} << 24;

void check_range(std::string_view what, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) refuse("{} is {}; use a value from {} to {}", what, value, least, most);
}

// The most heads that are each at least the usual size, and of an even size where channels rotate in pairs.
int64_t default_heads(int64_t width, bool rope) {
  int64_t heads = std::max<int64_t>(width / kUsualHeadSize, 1);
  while (heads > 1 && width % (rope ? 2 * heads : heads) != 0) --heads;
  return heads;
}

int64_t nearest_divisor(int64_t n, int64_t wanted) {
  int64_t divisor = std::min(n, wanted);
  while (n % divisor != 0) --divisor;
  return divisor;
}

void complete_heads(ModelConfig& c, bool rope) {
  if (c.head_size == 0 && c.width % c.heads != 0) {
    refuse("--heads {} does not divide --width {}; use --heads {} or --width {}", c.heads, c.width,
           nearest_divisor(c.width, c.heads), round_up(c.width, c.heads));
  }
  if (c.head_size == 0) c.head_size = c.width / c.heads;
  check_range("the width of all heads together", c.heads * c.head_size, 1, kLargestDimension);
  if (c.heads % c.kv_heads != 0) {
    refuse("--kv-heads {} does not divide --heads {}; use --kv-heads {}", c.kv_heads, c.heads,
           nearest_divisor(c.heads, c.kv_heads));
  }
  if (rope && c.head_size % 2 != 0) {
    refuse(
        "{} rotates channels in pairs, but --width {} over --heads {} gives heads of {}; use --width {} or --model "
        "gpt2",
        c.family, c.width, c.heads, c.head_size, round_up(c.width, 2 * c.heads));
  }
}

void check_positions(const ModelConfig& c) {
  for (const std::vector<int64_t>* list : {&c.windows, &c.rope_layers}) {
    if (!list->empty()) check_range("the length of a list of layers", std::ssize(*list), c.layers, c.layers);
  }
  if (std::ranges::any_of(c.windows, [&](int64_t window) { return window != 0 && window != c.window(); }))
    refuse("the layers have windows of several lengths; use one");
  if (c.rope_size > c.head_size || c.rope_size % 2 != 0)
    refuse("{} channels of a head of {} cannot rotate in pairs; use an even part", c.rope_size, c.head_size);
  if (!c.rope_scaling || c.rope_scaling->kind != RopeScaling::Kind::longrope) return;
  check_range("the context under LongRoPE", c.context, 1, c.rope_scaling->original_context);
  const int64_t pairs = c.rotated_channels() / 2;
  for (const std::vector<double>* factors : {&c.rope_scaling->short_factors, &c.rope_scaling->long_factors})
    check_range("the number of LongRoPE's factors", std::ssize(*factors), pairs, pairs);
}

}  // namespace

const std::vector<Family>& families() {
  static const std::vector<Family> kFamilies{LMSMITH_FAMILIES};
  return kFamilies;
}

const Family& family_named(std::string_view name) {
  const auto found = std::ranges::find(families(), name, &Family::name);
  if (found != families().end()) return *found;
  std::vector<std::string_view> names;
  for (const Family& family : families()) {
    names.push_back(family.name);
    for (const Preset& preset : family.presets) names.push_back(preset.name);
  }
  refuse("--model {} is not known; use one of {}", name, fmt::join(names, ", "));
}

const Preset* preset_named(std::string_view name) {
  for (const Family& family : families()) {
    const auto found = std::ranges::find(family.presets, name, &Preset::name);
    if (found != family.presets.end()) return &*found;
  }
  return nullptr;
}

bool ModelConfig::recurrent() const { return family_named(family).recurrent; }

int64_t ModelConfig::window() const { return windows.empty() ? 0 : std::ranges::max(windows); }

ModelConfig named_model(std::string_view name) {
  const Preset* preset = preset_named(name);
  return preset != nullptr ? preset->config : ModelConfig{.family = std::string(family_named(name).name)};
}

ModelConfig default_model() { return {.family = "llama", .qk_norm = true}; }

ModelConfig completed(ModelConfig c) {
  const Family& family = family_named(c.family);
  check_range("--layers", c.layers, 1, kMostLayers);
  check_range("--width", c.width, 1, kLargestDimension);
  check_range("--vocab", c.vocab, 1, kLargestDimension);
  check_range("--seq", c.context, 1, kLargestDimension);
  check_range("--heads", c.heads, 0, kLargestDimension);
  check_range("--kv-heads", c.kv_heads, 0, kLargestDimension);
  check_range("the head size", c.head_size, 0, kLargestDimension);
  check_range("the feed-forward width", c.hidden, 0, kLargestDimension);
  if (const bool norm = c.qk_norm && !family.takes_qk_norm; norm || (c.tied && !family.takes_tied))
    refuse("{} is for --model llama, not {}; leave it out", norm ? "--qk-norm" : "--tied", c.family);
  if (c.heads == 0) c.heads = default_heads(c.width, family.rope);
  if (c.kv_heads == 0) c.kv_heads = c.heads;
  family.complete(c);
  complete_heads(c, family.rope);
  if (c.hidden == 0) c.hidden = 4 * c.width;
  if (c.norm_epsilon == 0) c.norm_epsilon = 1e-5;
  if (family.rope && c.rope_base == 0) c.rope_base = 10000;
  check_positions(c);
  return c;
}

Head forward(Recorder& recorder, const ModelConfig& config) {
  return family_named(config.family).forward(Layers(recorder, config));
}

Parameters parameters_of(const ModelConfig& config) {
  return Recorder::declared_by([&](Recorder& recorder) { forward(recorder, config); });
}

}  // namespace lmsmith
