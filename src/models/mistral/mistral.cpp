// Mistral (Jiang et al., 2023): Llama with a sliding window.
#include "models/transformer_formats.h"

namespace lmsmith {
namespace {

Head mistral(const Layers& net) { return transformer(net, {}); }

ModelConfig read_mistral(const Fields& json) {
  ModelConfig c = read_llama_keys(json, {.family = "mistral", .context = 131072, .kv_heads = 8, .norm_epsilon = 1e-6});
  read_one_window(json, c, 4096);
  return c;
}

}  // namespace

Family mistral_family() {
  return {.name = "mistral",
          .forward = mistral,
          .complete = complete_gated_mlp,
          .rope = true,
          .takes_tied = true,
          .hf = {{"mistral", "MistralForCausalLM", read_mistral, write_with_one_window, llama_layout_of, true}},
          .gguf = {llama_gguf()}};
}

}  // namespace lmsmith
