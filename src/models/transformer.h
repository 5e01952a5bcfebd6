// The decoder-only transformer that most families are a style of.
#pragma once

#include "models/layers.h"

namespace lmsmith {

enum class QkNorm : uint8_t { none, each_head, all_heads };

// The defaults are Llama's (Touvron et al., 2023).
struct TransformerStyle {
  Activation activation = Activation::swiglu;
  bool layer_norm = false;  // in place of RMSNorm
  bool pre_norm = true;     // on the input of each branch
  bool post_norm = false;   // on its output, before that joins the residual stream
  QkNorm qk_norm = QkNorm::none;
  bool qkv_bias = false;
  bool other_biases = false;
  bool parallel = false;           // the MLP reads the block's input, as attention does
  bool learned_positions = false;  // in place of RoPE
  bool scaled_embedding = false;   // by the root of the width
};

Head transformer(const Layers& net, const TransformerStyle& style);

// A gated MLP has three matrices, and at this width about the parameters of a plain one's two.
void complete_gated_mlp(ModelConfig& config);

// `value(layer)` for each layer of a config that may not have been checked yet.
std::vector<int64_t> for_each_layer(const ModelConfig& config, const std::function<int64_t(int64_t)>& value);

}  // namespace lmsmith
