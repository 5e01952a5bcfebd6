// GPT-2 (Radford et al., 2019).
#include "models/gpt2/gpt2.h"

#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "models/family.h"
#include "models/transformer.h"

namespace lmsmith {
namespace {

Head gpt2(const Layers& net) {
  return transformer(net, {.activation = Activation::gelu,
                           .layer_norm = true,
                           .qkv_bias = true,
                           .other_biases = true,
                           .learned_positions = true});
}

void complete_gpt2(ModelConfig& c) {
  if (c.kv_heads != c.heads)
    refuse("gpt2 has as many key heads as query heads; drop --kv-heads {} or use --model llama", c.kv_heads);
  c.tied = true;
}

// Transformers takes the names that other architectures use too, and lets them win.
ModelConfig read_gpt2(const Fields& json) {
  json.allow_only("activation_function", {R"("gelu_new")", R"("gelu_pytorch_tanh")", R"("gelu_fast")"});
  json.allow_only("scale_attn_weights", {"true"});
  json.allow_only("scale_attn_by_inverse_layer_idx", {"false"});
  json.allow_only("add_cross_attention", {"false"});
  json.allow_only("tie_word_embeddings", {"true"});
  return {.family = "gpt2",
          .layers = json.count("num_hidden_layers", json.count("n_layer", 12)),
          .width = json.count("hidden_size", json.count("n_embd", 768)),
          .vocab = json.count("vocab_size", 50257),
          .context = json.count("max_position_embeddings", json.count("n_positions", json.count("n_ctx", 1024))),
          .heads = json.count("num_attention_heads", json.count("n_head", 12)),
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

Layout gpt2_layout(const ModelConfig& /*config*/) {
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

GgufExtras gpt2_gguf(const ModelConfig& c) { return {{{"attention.layer_norm_epsilon", c.norm_epsilon}}}; }

}  // namespace

ModelConfig gpt2_shape(int64_t layers, int64_t width, int64_t vocab, int64_t context, int64_t heads) {
  return {"gpt2", layers, width, vocab, context, heads};
}

Family gpt2_family() {
  const HfArchitecture hf{.model_type = "gpt2",
                          .class_name = "GPT2LMHeadModel",
                          .read_config = read_gpt2,
                          .write_config = write_gpt2,
                          .layout = gpt2_layout,
                          .body_prefix = "transformer.",
                          .buffers = {".attn.bias", ".attn.masked_bias"}};
  return {.name = "gpt2",
          .forward = gpt2,
          .complete = complete_gpt2,
          .takes_tied = true,
          .training = {.muon = false},
          .presets = {{"gpt2-124m", gpt2_shape(12, 768), "gpt2", false},
                      {"gpt2-355m", gpt2_shape(24, 1024), "gpt2", false},
                      {"gpt2-774m", gpt2_shape(36, 1280), "gpt2", false},
                      {"gpt2-1558m", gpt2_shape(48, 1600), "gpt2", false}},
          .hf = {hf},
          .gguf = {{"gpt2", gpt2_gguf}}};
}

}  // namespace lmsmith
