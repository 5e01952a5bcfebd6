#include "models/model.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/fail.h"
#include "core/portable.h"
#include "models/rwkv.h"

namespace lmsmith {
namespace {

constexpr int64_t kUsualHeadSize = 64;
constexpr int64_t kLargestDimension = int64_t{1} << 24;
constexpr int64_t kMostLayers = 1024;

struct Family {
  std::string_view name;
  Head (*forward)(const Layers&);
  bool rotary;
};

constexpr std::array kFamilies{Family{"gpt2", gpt2, false}, Family{"llama", llama, true},
                               Family{"speedrun", speedrun, true}, Family{"rwkv7", rwkv7, false},
                               Family{"rwkvx", rwkvx, false}};

struct Preset {
  std::string_view name;
  const char* family;
  int64_t layers, width;
};

// All have GPT-2's vocabulary and context, and heads of the usual size.
constexpr std::array kPresets{Preset{"gpt2-124m", "gpt2", 12, 768}, Preset{"gpt2-355m", "gpt2", 24, 1024},
                              Preset{"gpt2-774m", "gpt2", 36, 1280}, Preset{"gpt2-1558m", "gpt2", 48, 1600}};

const Family& family_named(std::string_view name) {
  const auto* found = std::ranges::find(kFamilies, name, &Family::name);
  if (found == kFamilies.end()) refuse("--model {} is not known; use one of {}", name, fmt::join(model_names(), ", "));
  return *found;
}

void check_range(std::string_view what, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) refuse("{} is {}; use a value from {} to {}", what, value, least, most);
}

// The most heads that are each at least the usual size, and of an even size where channels turn in pairs.
int64_t default_heads(int64_t width, bool rotary) {
  int64_t heads = std::max<int64_t>(width / kUsualHeadSize, 1);
  while (heads > 1 && width % (rotary ? 2 * heads : heads) != 0) --heads;
  return heads;
}

int64_t nearest_divisor(int64_t n, int64_t wanted) {
  int64_t divisor = std::min(n, wanted);
  while (n % divisor != 0) --divisor;
  return divisor;
}

void complete_heads(ModelConfig& c, bool rotary) {
  if (c.heads == 0) c.heads = default_heads(c.width, rotary);
  if (c.kv_heads == 0) c.kv_heads = c.heads;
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
  if (c.family == "gpt2" && c.kv_heads != c.heads) {
    refuse("gpt2 has as many key heads as query heads; drop --kv-heads {} or use --model llama", c.kv_heads);
  }
  if (rotary && c.head_size % 2 != 0) {
    refuse(
        "{} turns channels in pairs, but --width {} over --heads {} gives heads of {}; use --width {} or --model gpt2",
        c.family, c.width, c.heads, c.head_size, round_up(c.width, 2 * c.heads));
  }
}

}  // namespace

ModelConfig named_model(std::string_view name) {
  const auto* preset = std::ranges::find(kPresets, name, &Preset::name);
  if (preset == kPresets.end()) return {.family = std::string(family_named(name).name)};
  return {.family = preset->family, .layers = preset->layers, .width = preset->width, .vocab = 50257, .context = 1024};
}

std::vector<std::string> model_names() {
  std::vector<std::string> names;
  names.reserve(kFamilies.size() + kPresets.size());
  for (const Family& family : kFamilies) names.emplace_back(family.name);
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  return names;
}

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
  if (c.recurrent()) complete_rwkv(c);
  complete_heads(c, family.rotary);

  // Llama's layer has three matrices, and at this width about the parameters of the others' two.
  if (c.hidden == 0) c.hidden = c.family == "llama" ? round_up(8 * c.width / 3, c.width < 256 ? 16 : 128) : 4 * c.width;
  if (c.norm_epsilon == 0) c.norm_epsilon = 1e-5;
  if (family.rotary && c.rope_base == 0) c.rope_base = 10000;
  if (c.family == "gpt2") c.tied = true;
  return c;
}

Head forward(Recorder& recorder, const ModelConfig& config) {
  return family_named(config.family).forward(Layers(recorder, config));
}

Parameters parameters_of(const ModelConfig& config) {
  return Recorder::declared_by([&](Recorder& recorder) { forward(recorder, config); });
}

double training_flops_per_token(const ModelConfig& config, int64_t length) {
  Program scrap;
  Parameters parameters = parameters_of(config);
  parameters.allocate(scrap, false);
  Recorder recorder(scrap, parameters,
                    {.tokens = scrap.allocate(length, 1, DType::i32, Purpose::state), .length = length});
  logits(recorder, forward(recorder, config));
  double flops = 0;
  for (const Op& op : recorder.ops()) flops += op.flops();
  return 3 * flops / static_cast<double>(length);  // each product forward is two backward
}

}  // namespace lmsmith
