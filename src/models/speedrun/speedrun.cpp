// A transformer for reaching a loss quickly from scratch, after the records of modded-nanogpt.
#include <cmath>

#include "models/family.h"
#include "models/layers.h"
#include "ops/norm.h"

namespace lmsmith {
namespace {

constexpr float kSoftCap = 15;

Tensor normalised(const Layers& net, const Tensor& x) {
  return rms_norm(net, x, {}, static_cast<float>(net.config().norm_epsilon));
}

Tensor speedrun_block(const Layers& net, Tensor x) {
  const ModelConfig& c = net.config();
  const LinearOptions inward{.init = Init::uniform(1 / std::sqrt(c.width))};
  const LinearOptions outward{.init = Init::constant(0)};  // every block starts as the identity
  const HeadNorm unit_heads{.enabled = true, .epsilon = static_cast<float>(c.norm_epsilon)};

  const Tensor qkv = net.rotary(net.qkv(normalised(net, x), inward), unit_heads);
  x = net.residual(x, net.linear("attn_output", attention(net, qkv, net.heads()), c.width, outward));

  const Tensor up = net.linear("ffn_up", normalised(net, x), c.hidden, inward);
  return net.residual(x, net.linear("ffn_down", activate(net, Activation::relu2, up), c.width, outward));
}

Head speedrun(const Layers& net) {
  const ModelConfig& c = net.config();
  const Tensor tokens = net.vocabulary_table("token_embd", Role::embedding, Init::normal(1));

  Tensor x = dropout(net, normalised(net, embed(net, tokens)));
  for (int64_t layer = 0; layer < c.layers; ++layer) x = speedrun_block(net.block(layer), x);
  x = normalised(net, x);
  return {x, net.vocabulary_table("output", Role::head, Init::constant(0)), {.vocab = c.vocab, .soft_cap = kSoftCap}};
}

}  // namespace

Family speedrun_family() { return {.name = "speedrun", .forward = speedrun, .rope = true}; }

}  // namespace lmsmith
