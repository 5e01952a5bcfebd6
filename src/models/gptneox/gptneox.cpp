// GPT-NeoX (Black et al., 2022) and Pythia: attention and the MLP side by side, and RoPE on a part of each head.
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "models/transformer_formats.h"

namespace lmsmith {
namespace {

Head gptneox(const Layers& net) {
  return transformer(net, {.activation = net.config().tanh_gelu ? Activation::gelu : Activation::exact_gelu,
                           .layer_norm = true,
                           .qkv_bias = true,
                           .other_biases = true,
                           .parallel = !net.config().sequential});
}

void complete_gptneox(ModelConfig& c) {
  if (c.kv_heads != c.heads)
    refuse("gptneox has as many key heads as query heads; drop --kv-heads {} or use --model llama", c.kv_heads);
  if (c.head_size != 0 && !heads_fill_width(c)) refuse("the heads of gptneox must fill its width; change their size");
}

ModelConfig read_gptneox(const Fields& json) {
  json.allow_only("hidden_act", {R"("gelu")", R"("gelu_new")", R"("gelu_pytorch_tanh")", R"("gelu_fast")"});
  json.allow_only("attention_bias", {"true"});
  ModelConfig c = read_shape(json, {.family = "gptneox", .context = 2048});
  c.norm_epsilon = json.positive("layer_norm_eps", 1e-5);
  c.sequential = !json.flag("use_parallel_residual", true);
  c.tanh_gelu = json.text("hidden_act", "gelu") != "gelu";
  read_rope(json, c, {.base = "rotary_emb_base", .share = "rotary_pct", .usual_share = 0.25});
  return c;
}

Json write_gptneox(const ModelConfig& c) {
  Json json = write_llama_keys(c);
  for (const char* key : {"num_key_value_heads", "head_dim", "rms_norm_eps", "rope_theta"}) json.erase(key);
  json.update({{"hidden_act", c.tanh_gelu ? "gelu_fast" : "gelu"},
               {"layer_norm_eps", c.norm_epsilon},
               {"use_parallel_residual", !c.sequential},
               {"rotary_emb_base", c.rope_base},
               {"rotary_pct", rope_share(c)}});
  return json;
}

// Each head's query, key and value lie together.
Layout gptneox_layout(const ModelConfig& c) {
  return {"layers.",
          {{"token_embd", {"embed_in"}},
           {"attn_norm", {"input_layernorm"}},
           {"attn_qkv", {"attention.query_key_value"}},
           {"attn_output", {"attention.dense"}},
           {"ffn_norm", {"post_attention_layernorm"}},
           {"ffn_up", {"mlp.dense_h_to_4h"}},
           {"ffn_down", {"mlp.dense_4h_to_h"}},
           {"output_norm", {"final_layer_norm"}},
           {"output", {"embed_out"}}},
          [within_heads = partial_rope_order(c), size = c.head_size, width = c.width](int64_t row) {
            const int64_t stacked = row / size % 3 * width + row / (3 * size) * size + row % size;
            return within_heads ? within_heads(stacked) : stacked;
          }};
}

GgufExtras gptneox_gguf(const ModelConfig& c) {
  GgufExtras extras = rope_transformer_gguf(c, "attention.layer_norm_epsilon");
  extras.keys.emplace_back("use_parallel_residual", !c.sequential);
  return extras;
}

}  // namespace

Family gptneox_family() {
  const HfArchitecture hf{.model_type = "gpt_neox",
                          .class_name = "GPTNeoXForCausalLM",
                          .read_config = read_gptneox,
                          .write_config = write_gptneox,
                          .layout = gptneox_layout,
                          .body_prefix = "gpt_neox.",
                          .head = "embed_out.weight",
                          .buffers = {".inv_freq", ".attention.bias", ".attention.masked_bias"}};
  return {.name = "gptneox",
          .forward = gptneox,
          .complete = complete_gptneox,
          .rope = true,
          .takes_tied = true,
          .hf = {hf},
          .gguf = {{"gptneox", gptneox_gguf,
                    [](const ModelConfig& c) {
                      return Layout{"blk.", {}, partial_rope_order(c)};
                    },
                    [](const ModelConfig& c) { return has_gguf_rope(c) && !c.tied; }}}};
}

}  // namespace lmsmith
