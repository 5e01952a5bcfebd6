// Llama (Touvron et al., 2023), and with QK-norm Qwen3.
#include "models/llama/llama.h"

#include <cmath>

namespace lmsmith {
namespace {

HeadNorm head_norm(const Layers& net) {
  const ModelConfig& c = net.config();
  if (!c.qk_norm) return {};
  return {.enabled = true,
          .epsilon = static_cast<float>(c.norm_epsilon),
          .query_gain = net.vector("attn_q_norm.weight", c.head_size, Init::constant(1)),
          .key_gain = net.vector("attn_k_norm.weight", c.head_size, Init::constant(1))};
}

Tensor llama_block(const Layers& net, Tensor x) {
  const ModelConfig& c = net.config();
  const Init inward = Init::normal(kDeviation);
  const LinearOptions outward{.init = Init::normal(kDeviation / std::sqrt(2 * c.layers))};

  const Tensor qkv = net.qkv(net.rms_norm("attn_norm", x), {.init = inward});
  const Tensor attended = attention(net, net.rotary(qkv, head_norm(net)), net.heads());
  x = net.residual(x, net.linear("attn_output", attended, c.width, outward));

  const Tensor gate_up = net.linear("ffn_gate_up", net.rms_norm("ffn_norm", x), 2 * c.hidden,
                                    {.init = inward, .parts = {c.hidden, c.hidden}});
  return net.residual(x, net.linear("ffn_down", activate(net, Activation::swiglu, gate_up), c.width, outward));
}

}  // namespace

Head llama(const Layers& net) {
  const ModelConfig& c = net.config();
  const Tensor tokens = net.vocabulary_table("token_embd", Role::embedding, Init::normal(kDeviation));

  Tensor x = dropout(net, embed(net, tokens));
  for (int64_t layer = 0; layer < c.layers; ++layer) x = llama_block(net.block(layer), x);
  x = net.rms_norm("output_norm", x);
  return {
      x, c.tied ? tokens : net.vocabulary_table("output", Role::head, Init::normal(kDeviation)), {.vocab = c.vocab}};
}

}  // namespace lmsmith
