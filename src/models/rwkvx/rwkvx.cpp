// RWKV-X (Hou et al., 2025): RWKV-7 with a block of sparse attention after every third layer.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "models/rwkv7/rwkv7.h"
#include "ops/sparse_attention.h"

namespace lmsmith {
namespace {

constexpr int64_t kLayersPerSparseBlock = 3;
constexpr std::string_view kSparsePrefix = "sparse_";

// Both branches end in zeros, so a new block changes nothing.
Tensor sparse_block(const Layers& net, Tensor x, double height) {
  const int64_t width = x.cols;
  const std::string prefix(kSparsePrefix);
  const Init inward = Init::uniform(0.5 / std::sqrt(width));
  Init small_keys = inward;
  small_keys.part_scales = {1, 0.1, 1};

  const Tensor qkv = net.linear(prefix + "qkv", net.layer_norm(prefix + "norm", x), 3 * width,
                                {.init = small_keys, .parts = {width, width, width}});
  x = net.residual(x, net.linear(prefix + "output", sparse_attention(net, qkv), width, {Init::constant(0)}));
  return net.residual(x, channel_mix(net, prefix + "mix", net.layer_norm(prefix + "norm_2", x), height, inward));
}

std::vector<int64_t> layers_before_sparse_blocks(const ModelConfig& config) {
  std::vector<int64_t> layers;
  const int64_t stride = std::clamp<int64_t>(config.layers, 1, kLayersPerSparseBlock);
  for (int64_t end = stride; end <= config.layers; end += stride) layers.push_back(end - 1);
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

// RWKV-7's names go under "rwkv.", and the sparse blocks, which name their layers alike, under "moba.".
std::string rwkvx_pth_name(const ModelConfig& config, std::string_view name) {
  static const auto kInner = rwkv7_family().pth_name;
  const size_t at = name.find(kSparsePrefix);
  if (at == std::string_view::npos) return "rwkv." + kInner(config, name);
  const std::string part(name.substr(at + kSparsePrefix.size()));
  const char* like = part.starts_with("norm") ? "attn_" : part.starts_with("mix") ? "channel_" : "time_mix_";
  const int64_t layer = std::stoll(std::string(name.substr(name.find('.') + 1)));
  return fmt::format("moba.{}.{}", layer / kLayersPerSparseBlock, kInner(config, like + part));
}

std::string rwkvx_remark(int64_t seq) {
  constexpr int64_t kDense = int64_t{sparse::kBudget} * sparse::kChunk;
  if (seq > kDense) return {};
  return fmt::format("at --seq {} rwkvx's attention is dense: it is sparse only beyond {} tokens", seq, kDense);
}

}  // namespace

Family rwkvx_family() {
  Family family = rwkv7_family();
  family.extends = std::exchange(family.name, "rwkvx");
  family.forward = rwkvx;
  family.remark = rwkvx_remark;
  family.gguf.clear();
  family.pth_name = rwkvx_pth_name;
  family.pth_remark = fmt::format("does not say how its attention was cut up; lmsmith reads {} chunks of {} tokens",
                                  sparse::kBudget, sparse::kChunk);
  return family;
}

}  // namespace lmsmith
