// What the styles of transformer share in Hugging Face's and GGUF's files. Most took it over from Llama.
#pragma once

#include "models/family.h"
#include "models/transformer.h"

namespace lmsmith {

// `usual` has the family, and what Transformers assumes where a key is left out.
ModelConfig read_shape(const Fields& json, ModelConfig usual);

// Transformers 4 has the base beside "rope_scaling"; 5 has all of it in "rope_parameters".
struct RopeKeys {
  const char* base = "rope_theta";
  const char* share = "partial_rotary_factor";
  double usual_share = 0;  // 0 where whole heads must rotate
  int64_t usual_original_context = 0;
};
void read_rope(const Fields& json, ModelConfig& config, const RopeKeys& keys = {});
// From one such object alone.
void read_rope_parameters(const Fields& rope, ModelConfig& config, int64_t original_context = 0);

// The shape and RoPE of a model with SwiGLU and no biases but its style's.
ModelConfig read_llama_keys(const Fields& json, const ModelConfig& usual, const RopeKeys& keys = {});
Json write_llama_keys(const ModelConfig& config);
double rope_share(const ModelConfig& config);

// For a key whose null means 0, and whose absence does not.
int64_t nullable_count(const Fields& json, const char* key, int64_t usual);

// "layer_types" says which layers have the window, or else `usually(layer)`.
void read_windows(const Fields& json, ModelConfig& config, int64_t window, const std::function<bool(int64_t)>& usually);
Json layer_types_of(const ModelConfig& config);
// For all layers, or none.
void read_one_window(const Fields& json, ModelConfig& config, int64_t usual);
Json write_with_one_window(const ModelConfig& config);
// Qwen's keys, of which "use_sliding_window" turns the others on.
void read_optional_windows(const Fields& json, ModelConfig& config);
Json write_with_optional_windows(const ModelConfig& config);

// `changes` take the place of Llama's names.
Layout llama_layout(std::vector<Renaming> changes = {});
Layout llama_layout_of(const ModelConfig& config);
// Our RoPE pairs channel j with j + size / 2, and theirs with j + rope_size / 2. Empty if that is the same.
Layout::RowOrder partial_rope_order(const ModelConfig& config);

GgufExtras rope_transformer_gguf(const ModelConfig& config, const char* epsilon_key);
GgufExtras llama_gguf_keys(const ModelConfig& config);
Layout unstacked_gguf_layout(const ModelConfig& config);
Layout interleaved_gguf_layout(const ModelConfig& config);  // for a RoPE that pairs channels 2j and 2j + 1
GgufArchitecture llama_gguf();

bool has_gguf_rope(const ModelConfig& config);  // its scaling, if any, is one that llama.cpp has for every architecture
bool heads_fill_width(const ModelConfig& config);

}  // namespace lmsmith
