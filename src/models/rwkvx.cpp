// RWKV-X (Hou et al., 2025): RWKV-7 with a block of sparse attention after every third layer.
#include <algorithm>
#include <cmath>

#include "models/rwkv.h"
#include "ops/sparse_attention.h"

namespace lmsmith {
namespace {

constexpr int64_t kLayersPerSparseBlock = 3;

// Both branches end in zeros, so a new block changes nothing.
Tensor sparse_block(const Layers& net, Tensor x, double height) {
  const int64_t width = x.cols;
  const std::string prefix = kSparsePrefix;
  const Init inward = Init::uniform(0.5 / std::sqrt(width));
  Init small_keys = inward;
  small_keys.part_scales = {1, 0.1, 1};

  const Tensor qkv = net.linear(prefix + "qkv", net.layer_norm(prefix + "norm", x), 3 * width,
                                {.init = small_keys, .parts = {width, width, width}});
  x = net.residual(x, net.linear(prefix + "output", sparse_attention(net, qkv), width, {Init::constant(0)}));
  return net.residual(x, channel_mix(net, prefix + "mix", net.layer_norm(prefix + "norm_2", x), height, inward));
}

}  // namespace

std::vector<int64_t> layers_before_sparse_blocks(const ModelConfig& config) {
  std::vector<int64_t> layers;
  const int64_t stride = std::clamp<int64_t>(config.layers, 1, kLayersPerSparseBlock);
  for (int64_t end = stride; config.family == "rwkvx" && end <= config.layers; end += stride) layers.push_back(end - 1);
  return layers;
}

Head rwkvx(const Layers& net) {
  const std::vector<int64_t> places = layers_before_sparse_blocks(net.config());
  return rwkv_stack(net, [&](const Layers& block, int64_t layer, const Tensor& x) {
    const auto place = std::ranges::find(places, layer);
    if (place == places.end()) return x;
    return sparse_block(block, x,
                        1 - static_cast<double>(place - places.begin()) / static_cast<double>(net.config().layers));
  });
}

}  // namespace lmsmith
