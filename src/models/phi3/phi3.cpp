// Phi-3 and Phi-4 (Abdin et al., 2024): Llama with a sliding window, LongRoPE or partial rotation.
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "models/transformer_formats.h"

namespace lmsmith {
namespace {

Head phi3(const Layers& net) { return transformer(net, {}); }

ModelConfig read_phi3(const Fields& json) {
  ModelConfig c = read_llama_keys(json, {.family = "phi3", .context = 4096, .norm_epsilon = 1e-5},
                                  {.usual_share = 1, .usual_original_context = 4096});
  if (c.rope_scaling && c.rope_scaling->kind != RopeScaling::Kind::longrope)
    refuse("{} scales RoPE in a way that phi3 does not have; use \"longrope\" or none", json.source());
  read_one_window(json, c, 0);
  return c;
}

// Transformers 4 wants nothing in "rope_scaling" that follows from the other keys.
Json write_phi3(const ModelConfig& c) {
  Json json = write_with_one_window(c);
  json["partial_rotary_factor"] = rope_share(c);
  json["original_max_position_embeddings"] = c.rope_scaling ? c.rope_scaling->original_context : c.context;
  if (!c.rope_scaling) return json;
  Json& scaling = json["rope_scaling"];
  scaling["type"] = "longrope";
  for (const char* key : {"rope_type", "factor", "original_max_position_embeddings"}) scaling.erase(key);
  return json;
}

Layout phi3_layout(const ModelConfig& c) {
  Layout layout = llama_layout({{"attn_qkv", {"self_attn.qkv_proj"}}, {"ffn_gate_up", {"mlp.gate_up_proj"}}});
  layout.qkv_order = partial_rope_order(c);
  return layout;
}

Layout phi3_gguf_layout(const ModelConfig& c) { return {"blk.", {{"ffn_gate_up", {"ffn_up"}}}, partial_rope_order(c)}; }

GgufExtras phi3_gguf(const ModelConfig& c) {
  GgufExtras extras = llama_gguf_keys(c);
  if (!c.rope_scaling) return extras;
  const RopeScaling& s = *c.rope_scaling;
  extras.keys.emplace_back("rope.scaling.original_context_length", s.original_context);
  extras.keys.emplace_back("rope.scaling.attn_factor", s.attention_factor);
  const auto add = [&](const char* name, const std::vector<double>& factors) {
    extras.tensors.push_back({name, {std::ssize(factors)}, {factors.begin(), factors.end()}});
  };
  add("rope_factors_long.weight", s.long_factors);
  add("rope_factors_short.weight", s.short_factors);
  return extras;
}

}  // namespace

Family phi3_family() {
  return {.name = "phi3",
          .forward = phi3,
          .complete = complete_gated_mlp,
          .rope = true,
          .takes_tied = true,
          .hf = {{"phi3", "Phi3ForCausalLM", read_phi3, write_phi3, phi3_layout, true}},
          .gguf = {{"phi3", phi3_gguf, phi3_gguf_layout, heads_fill_width}}};
}

}  // namespace lmsmith
