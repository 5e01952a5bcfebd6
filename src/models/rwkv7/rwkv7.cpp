// RWKV-7 (Peng et al., 2025), with the initial values of its authors' code.
#include <cmath>

#include "models/rwkv7/rwkv7.h"
#include "ops/matmul.h"
#include "ops/rwkv.h"

namespace lmsmith {
namespace {

using namespace wkv;

constexpr float kMaxLogitPenalty = 1e-4F;

double ratio(int64_t a, int64_t b) { return b == 0 ? 0 : static_cast<double>(a) / static_cast<double>(b); }

// A mix starts by taking its low channels from the token before, and its high ones from this token.
Mixed shifted(const Layers& net, const std::string& name, const Tensor& x, const std::vector<double>& powers) {
  const Init init = Init::from([=](int64_t i) { return 1 - std::pow(ratio(i % x.cols, x.cols), powers[i / x.cols]); });
  return token_shift(net, x, net.parameter({name + ".weight", std::ssize(powers), x.cols, Role::vector, init}));
}

Tensor low_rank(const Layers& net, const std::string& name, const Tensor& x, int64_t rank, Activation between) {
  const auto times = [&](const Tensor& in, const char* which, int64_t outputs, const Init& init) {
    Recorder& r = net;
    const Tensor weight =
        net.parameter({"time_mix_" + name + which + ".weight", outputs, in.cols, Role::low_rank, init});
    const Tensor out = r.temporary(in.rows, outputs);
    r.emit(Matmul{.a = in, .b = weight, .out = out, .transpose_b = true, .full_precision = true});
    return out;
  };
  Tensor narrow = times(x, "1", rank, Init::constant(0));
  if (between != Activation::none) narrow = activate(net, between, narrow);
  return times(narrow, "2", x.cols, Init::orthogonal(0.1 * std::sqrt(std::max(1.0, ratio(rank, x.cols)))));
}

Vectors time_mix_vectors(const Layers& net, int64_t layer) {
  const ModelConfig& c = net.config();
  const auto across = [width = c.width](int64_t n) { return ratio(n, width - 1) - 0.5; };
  const auto zigzag = [](int64_t n) {
    const double z = 2 * ratio(n % kHead, kHead - 1) - 1;
    return z * std::abs(z);
  };
  const double power = 1 + std::pow(ratio(layer, c.layers - 1), 0.3);
  const auto vector = [&](const std::string& name, std::function<double(int64_t)> value, float rate_scale = 1) {
    return net.parameter(
        {.name = "time_mix_" + name, .cols = c.width, .init = Init::from(std::move(value)), .rate_scale = rate_scale});
  };
  return {
      vector(
          "w0.weight", [=](int64_t n) { return -5.5 + 6 * std::pow(across(n) + 0.5, power) + 2.5 * zigzag(n); }, 2),
      vector("a0.weight", [=](int64_t n) { return -0.19 + 0.3 * zigzag(n) + 0.4 * across(n); }),
      layer == 0 ? Tensor{} : vector("v0.weight", [=](int64_t n) { return 0.73 - 0.4 * across(n); }),
      vector("k_k.weight", [=](int64_t n) { return 0.71 - 0.1 * across(n); }),
      net.vector("time_mix_k_a.weight", c.width, Init::constant(1.02)),
      net.vector("time_mix_r_k.weight", c.width, Init::constant(-0.04)),
      net.vector("time_mix_ln.weight", c.width, Init::constant(std::pow(ratio(layer + 1, c.layers), 0.7))),
      net.vector("time_mix_ln.bias", c.width, Init::constant(0)),
  };
}

Tensor time_mix(const Layers& net, const Tensor& x, int64_t layer, Tensor& first_value) {
  const ModelConfig& c = net.config();
  const double h = 1 - ratio(layer, c.layers);
  const auto [r, w, k, v, a, g] =
      shifted(net, "time_mix_lerp_fused", x, {0.2 * h, 0.9 * h, 0.7 * h, 0.7 * h, 0.9 * h, 0.2 * h});
  Inputs in;
  in[kReceptance] = net.linear("time_mix_receptance", r, c.width, {Init::orthogonal(1)});
  in[kKey] = net.linear("time_mix_key", k, c.width, {Init::orthogonal(0.1)});
  in[kValue] = net.linear("time_mix_value", v, c.width, {Init::orthogonal(1)});
  if (layer == 0) {
    first_value = in[kValue];
  } else {
    in[kFirstValue] = first_value;
    in[kBlend] = low_rank(net, "v", v, c.value_rank, Activation::none);
  }
  in[kDecay] = low_rank(net, "w", w, c.decay_rank, Activation::tanh);
  in[kRate] = low_rank(net, "a", a, c.rate_rank, Activation::none);
  in[kGate] = low_rank(net, "g", g, c.gate_rank, Activation::sigmoid);
  return net.linear("time_mix_output", wkv7(net, in, time_mix_vectors(net, layer)), c.width, {Init::constant(0)});
}

}  // namespace

Tensor channel_mix(const Layers& net, const std::string& name, const Tensor& x, double height, const Init& key_init) {
  const Tensor mixed = shifted(net, name + "_lerp_k", x, {std::pow(height, 4)})[0];
  const Tensor key =
      activate(net, Activation::relu2, net.linear(name + "_key", mixed, net.config().hidden, {key_init}));
  return net.linear(name + "_value", key, x.cols, {Init::constant(0)});
}

Head rwkv_stack(const Layers& net, const std::function<Tensor(const Layers&, int64_t, const Tensor&)>& after_block) {
  const ModelConfig& c = net.config();
  const Tensor tokens = net.vocabulary_table("token_embd", Role::embedding, Init::uniform(1e-4));
  Tensor x = dropout(net, net.layer_norm("token_embd_norm", embed(net, tokens)));
  Tensor first_value;
  for (int64_t layer = 0; layer < c.layers; ++layer) {
    const Layers block = net.block(layer);
    const double height = 1 - ratio(layer, c.layers);
    x = net.residual(x, time_mix(block, block.layer_norm("attn_norm", x), layer, first_value));
    x = net.residual(
        x, channel_mix(block, "channel_mix", block.layer_norm("attn_norm_2", x), height, Init::orthogonal(1)));
    x = after_block(block, layer, x);
  }
  x = net.layer_norm("output_norm", x);
  const Init head = Init::orthogonal(0.5 * std::sqrt(std::max(1.0, ratio(c.vocab, c.width))));
  return {
      x, net.vocabulary_table("output", Role::head, head), {.vocab = c.vocab, .max_logit_penalty = kMaxLogitPenalty}};
}

}  // namespace lmsmith
