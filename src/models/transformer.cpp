#include "models/transformer.h"

#include <algorithm>
#include <cmath>

#include "core/portable.h"
#include "ops/columns.h"

namespace lmsmith {
namespace {

Tensor styled_norm(const Layers& net, const TransformerStyle& style, const std::string& name, const Tensor& x) {
  return style.layer_norm ? net.layer_norm(name, x) : net.rms_norm(name, x);
}

class TransformerBlock {
 public:
  TransformerBlock(const Layers& net, const TransformerStyle& style, int64_t layer)
      : net_(net.block(layer)), config_(net.config()), style_(style), layer_(layer) {}

  Tensor operator()(const Tensor& x) const {
    const Tensor y = net_.residual(x, post_norm("post_attention_norm", self_attention(pre_norm("attn_norm", x))));
    return net_.residual(y, post_norm("post_ffw_norm", mlp(pre_norm("ffn_norm", style_.parallel ? x : y))));
  }

 private:
  Tensor self_attention(const Tensor& x) const {
    Heads heads = net_.heads();
    heads.window = config_.windows.empty() ? 0 : config_.windows[layer_];
    const bool rope = !style_.learned_positions && (config_.rope_layers.empty() || config_.rope_layers[layer_] != 0);

    Tensor qkv = net_.qkv(x, {.init = Init::normal(kDeviation), .bias = style_.qkv_bias});
    if (style_.qk_norm == QkNorm::all_heads) {
      const int64_t kv = heads.keys * heads.size;
      const auto [q, k, v] = split_columns(net_, qkv, {heads.key_column(), kv, kv});
      qkv = concat_columns(net_, {net_.rms_norm("attn_q_norm", q), net_.rms_norm("attn_k_norm", k), v});
    }
    if (rope) qkv = net_.rotary(qkv, head_norm(), heads.window > 0);
    return project_out("attn_output", attention(net_, qkv, heads));
  }

  HeadNorm head_norm() const {
    if (style_.qk_norm != QkNorm::each_head) return {};
    return {.enabled = true,
            .epsilon = static_cast<float>(config_.norm_epsilon),
            .query_gain = net_.vector("attn_q_norm.weight", config_.head_size, Init::constant(1)),
            .key_gain = net_.vector("attn_k_norm.weight", config_.head_size, Init::constant(1))};
  }

  Tensor mlp(const Tensor& x) const {
    const bool gated = is_gated(style_.activation);
    LinearOptions inward{.init = Init::normal(kDeviation), .bias = style_.other_biases};
    if (gated) inward.parts = {config_.hidden, config_.hidden};
    const Tensor up = net_.linear(gated ? "ffn_gate_up" : "ffn_up", x, (gated ? 2 : 1) * config_.hidden, inward);
    return project_out("ffn_down", activate(net_, style_.activation, up));
  }

  Tensor project_out(const std::string& name, const Tensor& x) const {
    const Init init = Init::normal(kDeviation / std::sqrt(2 * config_.layers));
    return net_.linear(name, x, config_.width, {.init = init, .bias = style_.other_biases});
  }

  Tensor pre_norm(const std::string& name, const Tensor& x) const {
    return style_.pre_norm ? styled_norm(net_, style_, name, x) : x;
  }
  Tensor post_norm(const std::string& name, const Tensor& x) const {
    return style_.post_norm ? styled_norm(net_, style_, name, x) : x;
  }

  Layers net_;
  const ModelConfig& config_;
  const TransformerStyle& style_;
  int64_t layer_;
};

}  // namespace

Head transformer(const Layers& net, const TransformerStyle& style) {
  const ModelConfig& c = net.config();
  const Init init = Init::normal(kDeviation);
  const Tensor tokens = net.vocabulary_table("token_embd", Role::embedding, init);
  Tensor positions;
  if (style.learned_positions)
    positions = net.parameter({"position_embd.weight", c.context, c.width, Role::embedding, init});

  Tensor x = embed(net, tokens, positions);
  if (style.scaled_embedding) x = scale(net, x, static_cast<float>(std::sqrt(c.width)));
  x = dropout(net, x);
  for (int64_t layer = 0; layer < c.layers; ++layer) x = TransformerBlock(net, style, layer)(x);
  x = styled_norm(net, style, "output_norm", x);
  return {x, c.tied ? tokens : net.vocabulary_table("output", Role::head, init), {.vocab = c.vocab}};
}

void complete_gated_mlp(ModelConfig& c) {
  if (c.hidden == 0) c.hidden = round_up(8 * c.width / 3, c.width < 256 ? 16 : 128);
}

std::vector<int64_t> for_each_layer(const ModelConfig& config, const std::function<int64_t(int64_t)>& value) {
  std::vector<int64_t> values(std::clamp<int64_t>(config.layers, 0, kMostLayers));
  for (int64_t layer = 0; layer < std::ssize(values); ++layer) values[layer] = value(layer);
  return values;
}

}  // namespace lmsmith
