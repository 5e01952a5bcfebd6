// SmolLM3 (Bakouch et al., 2025): Llama with no RoPE in every fourth layer (NoPE).
#include <algorithm>
#include <nlohmann/json.hpp>

#include "models/transformer_formats.h"

namespace lmsmith {
namespace {

Head smollm3(const Layers& net) { return transformer(net, {}); }

std::vector<int64_t> rope_in_all_but_every(const ModelConfig& c, int64_t interval = 4) {
  return for_each_layer(c, [&](int64_t layer) { return (layer + 1) % interval != 0 ? 1 : 0; });
}

void complete_smollm3(ModelConfig& c) {
  complete_gated_mlp(c);
  if (c.rope_layers.empty()) c.rope_layers = rope_in_all_but_every(c);
}

ModelConfig read_smollm3(const Fields& json) {
  ModelConfig c = read_llama_keys(
      json,
      {.family = "smollm3", .context = 32768, .kv_heads = 4, .norm_epsilon = 1e-6, .tied = true, .rope_base = 2e6});
  const std::vector<int64_t> listed = json.integers("no_rope_layers");  // despite its name, 1 means RoPE
  c.rope_layers = rope_in_all_but_every(c, json.count("no_rope_layer_interval", 4));
  if (listed.size() > c.rope_layers.size()) {
    std::copy_n(listed.begin(), c.rope_layers.size(), c.rope_layers.begin());
  } else if (!listed.empty()) {
    c.rope_layers = listed;
  }
  const int64_t window = json.flag("use_sliding_window", false) ? json.count("sliding_window", 0) : 0;
  read_windows(json, c, window,
               [&](int64_t layer) { return layer < std::ssize(c.rope_layers) && c.rope_layers[layer] == 0; });
  return c;
}

Json write_smollm3(const ModelConfig& c) {
  Json json = write_with_optional_windows(c);
  json["no_rope_layers"] = c.rope_layers;
  return json;
}

bool gguf_holds_smollm3(const ModelConfig& c) { return has_gguf_rope(c) && c.rope_layers == rope_in_all_but_every(c); }

}  // namespace

Family smollm3_family() {
  return {.name = "smollm3",
          .forward = smollm3,
          .complete = complete_smollm3,
          .rope = true,
          .takes_tied = true,
          .hf = {{"smollm3", "SmolLM3ForCausalLM", read_smollm3, write_smollm3, llama_layout_of, true}},
          .gguf = {{"smollm3", llama_gguf_keys, interleaved_gguf_layout, gguf_holds_smollm3}}};
}

}  // namespace lmsmith
