// GPT-2 (Radford et al., 2019).
#include "models/gpt2/gpt2.h"

#include <cmath>

namespace lmsmith {
namespace {

Tensor gpt2_block(const Layers& net, Tensor x) {
  const ModelConfig& c = net.config();
  const LinearOptions inward{.init = Init::normal(kDeviation), .bias = true};
  const LinearOptions outward{.init = Init::normal(kDeviation / std::sqrt(2 * c.layers)), .bias = true};

  const Tensor attended = attention(net, net.qkv(net.layer_norm("attn_norm", x), inward), net.heads());
  x = net.residual(x, net.linear("attn_output", attended, c.width, outward));

  const Tensor up = net.linear("ffn_up", net.layer_norm("ffn_norm", x), c.hidden, inward);
  return net.residual(x, net.linear("ffn_down", activate(net, Activation::gelu, up), c.width, outward));
}

}  // namespace

Head gpt2(const Layers& net) {
  const ModelConfig& c = net.config();
  const Init init = Init::normal(kDeviation);
  const Tensor tokens = net.vocabulary_table("token_embd", Role::embedding, init);
  const Tensor positions = net.parameter({"position_embd.weight", c.context, c.width, Role::embedding, init});

  Tensor x = dropout(net, embed(net, tokens, positions));
  for (int64_t layer = 0; layer < c.layers; ++layer) x = gpt2_block(net.block(layer), x);
  return {net.layer_norm("output_norm", x), tokens, {.vocab = c.vocab}};
}

}  // namespace lmsmith
