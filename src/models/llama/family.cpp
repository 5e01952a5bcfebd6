#include "models/family.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/portable.h"
#include "models/llama/llama.h"

namespace lmsmith {
namespace {

// SwiGLU has three matrices, and at this width about the parameters of a plain MLP's two.
void complete_llama(ModelConfig& c) {
  if (c.hidden == 0) c.hidden = round_up(8 * c.width / 3, c.width < 256 ? 16 : 128);
}

// Transformers 4 has "rope_theta" beside "rope_scaling"; 5 has all of it in "rope_parameters".
void read_rope(const Fields& json, ModelConfig& c) {
  json.allow_only("partial_rotary_factor", {"1"});
  c.rope_base = json.positive("rope_theta", 10000);
  const char* key = json.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  if (!json.has(key)) return;
  const Fields rope = json.object(key);
  const char* type = rope.has("rope_type") ? "rope_type" : "type";
  rope.allow_only(type, {R"("default")", R"("llama3")"});
  rope.allow_only("partial_rotary_factor", {"1"});
  c.rope_base = rope.positive("rope_theta", c.rope_base);
  if (rope.text(type, "default") != "llama3") return;
  c.rope_scaling = rope_scaling_from(rope);
  c.rope_scaling->original_context = json.count("original_max_position_embeddings", c.rope_scaling->original_context);
}

ModelConfig read_llama(const Fields& json) {
  json.allow_only("hidden_act", {R"("silu")", R"("swish")"});
  json.allow_only("attention_bias", {"false"});
  json.allow_only("mlp_bias", {"false"});
  ModelConfig c{.family = "llama",
                .layers = json.count("num_hidden_layers"),
                .width = json.count("hidden_size"),
                .vocab = json.count("vocab_size"),
                .context = json.count("max_position_embeddings", 2048),
                .heads = json.count("num_attention_heads"),
                .kv_heads = json.count("num_key_value_heads", 0),
                .head_size = json.count("head_dim", 0),
                .hidden = json.count("intermediate_size"),
                .norm_epsilon = json.positive("rms_norm_eps", 1e-6),
                .tied = json.flag("tie_word_embeddings", false)};
  read_rope(json, c);
  return c;
}

ModelConfig read_qwen3(const Fields& json) {
  json.allow_only("use_sliding_window", {"false"});
  ModelConfig c = read_llama(json);
  c.qk_norm = true;
  c.head_size = json.count("head_dim", 128);
  c.context = json.count("max_position_embeddings", 32768);
  return c;
}

// With Transformers 4's rotary settings, which 5 reads too.
Json write_llama(const ModelConfig& c) {
  return {{"num_hidden_layers", c.layers},
          {"hidden_size", c.width},
          {"max_position_embeddings", c.context},
          {"num_attention_heads", c.heads},
          {"num_key_value_heads", c.kv_heads},
          {"head_dim", c.head_size},
          {"intermediate_size", c.hidden},
          {"rms_norm_eps", c.norm_epsilon},
          {"hidden_act", "silu"},
          {"rope_theta", c.rope_base},
          {"rope_scaling", c.rope_scaling ? rope_scaling_to_json(*c.rope_scaling) : Json()}};
}

Layout llama_layout() {
  return {"layers.",
          {{"token_embd", {"embed_tokens"}},
           {"attn_norm", {"input_layernorm"}},
           {"attn_qkv", {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}},
           {"attn_q_norm", {"self_attn.q_norm"}},
           {"attn_k_norm", {"self_attn.k_norm"}},
           {"attn_output", {"self_attn.o_proj"}},
           {"ffn_norm", {"post_attention_layernorm"}},
           {"ffn_gate_up", {"mlp.gate_proj", "mlp.up_proj"}},
           {"ffn_down", {"mlp.down_proj"}},
           {"output_norm", {"norm"}},
           {"output", {"lm_head"}}}};
}

GgufExtras llama_gguf(const ModelConfig& c) {
  GgufExtras extras{{{"attention.head_count_kv", c.kv_heads},
                     {"attention.key_length", c.head_size},
                     {"attention.value_length", c.head_size},
                     {"attention.layer_norm_rms_epsilon", c.norm_epsilon},
                     {"rope.dimension_count", c.head_size},
                     {"rope.freq_base", c.rope_base}}};
  if (!c.rope_scaling) return extras;
  std::vector<float> divisors(c.head_size / 2);
  std::ranges::transform(rope_frequencies(c.rope_base, c.head_size),
                         rope_frequencies(c.rope_base, c.head_size, c.rope_scaling), divisors.begin(), std::divides{});
  extras.tensors.push_back({"rope_freqs.weight", {c.head_size / 2}, divisors});
  return extras;
}

}  // namespace

Family llama_family() {
  const Layout split{"blk.", {{"attn_qkv", {"attn_q", "attn_k", "attn_v"}}, {"ffn_gate_up", {"ffn_gate", "ffn_up"}}}};
  const auto plain = [](const ModelConfig& c) { return !c.qk_norm; };
  const auto normed = [](const ModelConfig& c) { return c.qk_norm; };
  const auto unscaled = [](const ModelConfig& c) { return !c.rope_scaling; };
  return {.name = "llama",
          .forward = llama,
          .complete = complete_llama,
          .rope = true,
          .takes_qk_norm = true,
          .takes_tied = true,
          .hf = {{"llama", "LlamaForCausalLM", read_llama, write_llama, "model.", llama_layout(), {".inv_freq"}, plain},
                 {"qwen3", "Qwen3ForCausalLM", read_qwen3, write_llama, "model.", llama_layout(), {}, normed, true}},
          .gguf = {{"llama", llama_gguf, split, true, plain}, {"qwen3", llama_gguf, split, false, unscaled}}};
}

}  // namespace lmsmith
