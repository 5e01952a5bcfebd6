// OLMo 2 (Team OLMo, 2025): norms after the branches, and on the queries and keys of all heads together.
#include "models/transformer_formats.h"

namespace lmsmith {
namespace {

Head olmo2(const Layers& net) {
  return transformer(net, {.pre_norm = false, .post_norm = true, .qk_norm = QkNorm::all_heads});
}

ModelConfig read_olmo2(const Fields& json) {
  return read_llama_keys(json, {.family = "olmo2", .context = 2048, .norm_epsilon = 1e-5});
}

}  // namespace

Family olmo2_family() {
  return {.name = "olmo2",
          .forward = olmo2,
          .complete = complete_gated_mlp,
          .rope = true,
          .takes_tied = true,
          .hf = {{"olmo2", "Olmo2ForCausalLM", read_olmo2, write_llama_keys, llama_layout_of}},
          .gguf = {{"olmo2", llama_gguf_keys, unstacked_gguf_layout,
                    [](const ModelConfig& c) { return has_gguf_rope(c) && heads_fill_width(c) && !c.tied; }}}};
}

}  // namespace lmsmith
