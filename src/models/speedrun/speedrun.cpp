// A transformer for reaching a loss quickly from scratch, after the records of modded-nanogpt.
#include "models/speedrun/speedrun.h"

#include <cmath>

#include "models/family.h"
#include "ops/norm.h"
#include "ops/rwkv.h"

namespace lmsmith {
namespace {

constexpr float kSoftCap = 15;

Tensor normalised(const Layers& net, const Tensor& x) {
  return rms_norm(net, x, {}, static_cast<float>(net.config().norm_epsilon));
}

Tensor with_token_before(const Layers& net, const Tensor& x) {
  const Parameter mix{.name = "ffn_shift.weight", .cols = x.cols, .init = Init::constant(0.5), .rate_scale = 5};
  return token_shift(net, x, net.parameter(mix))[0];
}

Tensor speedrun_block(const Layers& net, Tensor x, const SpeedrunOptions& options) {
  const ModelConfig& c = net.config();
  const LinearOptions inward{.init = Init::uniform(1 / std::sqrt(c.width))};
  const LinearOptions outward{.init = Init::constant(0)};  // every block starts as the identity
  const auto gain = [&](const char* name) {
    return options.head_gain == 0 ? Tensor{} : net.vector(name, c.head_size, Init::constant(options.head_gain));
  };
  const HeadNorm heads{true, static_cast<float>(c.norm_epsilon), gain("attn_q_norm.weight"),
                       gain("attn_k_norm.weight")};

  const Tensor qkv = net.rotary(net.qkv(normalised(net, x), inward), heads);
  x = net.residual(x, net.linear("attn_output", attention(net, qkv, net.heads()), c.width, outward));

  const Tensor in = normalised(net, x);
  const Tensor up = net.linear("ffn_up", options.shifts ? with_token_before(net, in) : in, c.hidden, inward);
  return net.residual(x, net.linear("ffn_down", activate(net, Activation::relu2, up), c.width, outward));
}

}  // namespace

Head speedrun_stack(const Layers& net, const SpeedrunOptions& options) {
  const ModelConfig& c = net.config();
  const Tensor tokens = net.vocabulary_table("token_embd", Role::embedding, Init::normal(1));

  Tensor x = dropout(net, normalised(net, embed(net, tokens)));
  for (int64_t layer = 0; layer < c.layers; ++layer) x = speedrun_block(net.block(layer), x, options);
  x = normalised(net, x);
  return {x, net.vocabulary_table("output", Role::head, Init::constant(0)), {.vocab = c.vocab, .soft_cap = kSoftCap}};
}

Family speedrun_family() {
  return {.name = "speedrun", .forward = [](const Layers& net) { return speedrun_stack(net, {}); }, .rope = true};
}

}  // namespace lmsmith
