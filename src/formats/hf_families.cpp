#include "formats/hf_families.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "formats/native.h"

namespace lmsmith {
namespace {

// The fallbacks throughout are Transformers' own, since it may leave out a setting that has its default.
ModelConfig read_gpt2(const Fields& json) {
  json.allow_only("activation_function", {R"("gelu_new")", R"("gelu_pytorch_tanh")", R"("gelu_fast")"});
  json.allow_only("scale_attn_weights", {"true"});
  json.allow_only("scale_attn_by_inverse_layer_idx", {"false"});
  json.allow_only("add_cross_attention", {"false"});
  json.allow_only("tie_word_embeddings", {"true"});
  return {.family = "gpt2",
          .layers = json.count("n_layer", 12),
          .width = json.count("n_embd", 768),
          .vocab = json.count("vocab_size", 50257),
          .context = json.count("n_positions", json.count("n_ctx", 1024)),
          .heads = json.count("n_head", 12),
          .hidden = json.count("n_inner", 0),
          .norm_epsilon = json.positive("layer_norm_epsilon", 1e-5)};
}

Json write_gpt2(const ModelConfig& c) {
  return {{"n_layer", c.layers},
          {"n_embd", c.width},
          {"n_positions", c.context},
          {"n_head", c.heads},
          {"n_inner", c.hidden},
          {"layer_norm_epsilon", c.norm_epsilon},
          {"activation_function", "gelu_new"},
          {"attn_pdrop", 0.0},
          {"embd_pdrop", 0.0},
          {"resid_pdrop", 0.0}};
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
  if (rope.text(type, "default") == "llama3") c.rope_scaling = rope_scaling_from(rope);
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

Layout gpt2_layout() {
  return {"h.",
          {{"token_embd", {"wte"}},
           {"position_embd", {"wpe"}},
           {"attn_norm", {"ln_1"}},
           {"attn_qkv", {"attn.c_attn"}, Arrangement::transposed},
           {"attn_output", {"attn.c_proj"}, Arrangement::transposed},
           {"ffn_norm", {"ln_2"}},
           {"ffn_up", {"mlp.c_fc"}, Arrangement::transposed},
           {"ffn_down", {"mlp.c_proj"}, Arrangement::transposed},
           {"output_norm", {"ln_f"}}}};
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

bool is_gpt2(const ModelConfig& c) { return c.family == "gpt2"; }
bool is_llama(const ModelConfig& c) { return c.family == "llama" && !c.qk_norm; }
bool is_qwen3(const ModelConfig& c) { return c.family == "llama" && c.qk_norm; }

const std::vector<HfFamily>& families() {
  static const std::vector<HfFamily> kFamilies{
      {"gpt2",
       "GPT2LMHeadModel",
       is_gpt2,
       read_gpt2,
       write_gpt2,
       "transformer.",
       gpt2_layout(),
       {".attn.bias", ".attn.masked_bias"}},
      {"llama", "LlamaForCausalLM", is_llama, read_llama, write_llama, "model.", llama_layout(), {".inv_freq"}},
      {"qwen3", "Qwen3ForCausalLM", is_qwen3, read_qwen3, write_llama, "model.", llama_layout(), {}},
  };
  return kFamilies;
}

}  // namespace

const HfFamily& hf_family_of(const Fields& config) {
  const std::string type = config.text("model_type");
  std::vector<std::string_view> known;
  for (const HfFamily& family : families()) {
    if (family.model_type == type) return family;
    known.push_back(family.model_type);
  }
  refuse("{}: \"model_type\" is \"{}\", which lmsmith does not implement; use a model of one of the types {}",
         config.source(), type, fmt::join(known, ", "));
}

const HfFamily* hf_family_of(const ModelConfig& config) {
  const auto found = std::ranges::find_if(families(), [&](const HfFamily& family) { return family.expresses(config); });
  return found == families().end() ? nullptr : &*found;
}

}  // namespace lmsmith
