// Qwen2 and Qwen2.5 (Yang et al., 2024): Llama with biases on queries, keys and values.
#include "models/transformer_formats.h"

namespace lmsmith {
namespace {

Head qwen2(const Layers& net) { return transformer(net, {.qkv_bias = true}); }

ModelConfig read_qwen2(const Fields& json) {
  json.allow_only("hidden_act", {R"("silu")", R"("swish")"});
  ModelConfig c = read_shape(json, {.family = "qwen2", .context = 32768, .norm_epsilon = 1e-6});
  read_rope(json, c);
  read_optional_windows(json, c);
  return c;
}

}  // namespace

Family qwen2_family() {
  return {.name = "qwen2",
          .forward = qwen2,
          .complete = complete_gated_mlp,
          .rope = true,
          .takes_tied = true,
          .hf = {{"qwen2", "Qwen2ForCausalLM", read_qwen2, write_with_optional_windows, llama_layout_of, true}},
          .gguf = {{"qwen2", llama_gguf_keys, unstacked_gguf_layout,
                    [](const ModelConfig& c) { return has_gguf_rope(c) && heads_fill_width(c); }}}};
}

}  // namespace lmsmith
