#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "models/rwkv7/rwkv7.h"
#include "ops/rwkv.h"

namespace lmsmith {
namespace {

Head rwkv7(const Layers& net) {
  return rwkv_stack(net, [](const Layers&, int64_t, const Tensor& x) { return x; });
}

// RWKV-LM's ranks in place of zeros.
void complete_rwkv(ModelConfig& c) {
  using wkv::kHead;
  if (c.width % kHead != 0) {
    refuse("{} has heads of {} channels, which do not fill --width {}; use --width {}", c.family, kHead, c.width,
           round_up(c.width, kHead));
  }
  for (const int64_t heads : {c.heads, c.kv_heads, c.head_size == 0 ? 0 : c.width / c.head_size}) {
    if (heads == 0 || heads * kHead == c.width) continue;
    refuse("{} has heads of {} channels, so --width {} makes {} of them, not {}; leave out --heads and --kv-heads",
           c.family, kHead, c.width, c.width / kHead, heads);
  }
  const auto complete = [&](int64_t& rank, double share) {
    if (rank == 0) rank = 32 * std::max<int64_t>(std::llrint(share * std::sqrt(c.width) / 32), 1);
    if (rank > 4 * c.width)
      refuse("a low-rank pair of rank {} is too wide for --width {}; use a lower rank", rank, c.width);
  };
  complete(c.decay_rank, 2.5);
  complete(c.rate_rank, 2.5);
  complete(c.value_rank, 1.7);
  complete(c.gate_rank, 5);
}

// A name that starts with the first starts with the second in RWKV-LM's files. The first match counts.
constexpr std::array<std::pair<std::string_view, std::string_view>, 10> kBeginnings{{
    {"token_embd_norm", "blocks.0.ln0"},
    {"token_embd", "emb"},
    {"output_norm", "ln_out"},
    {"output", "head"},
    {"attn_norm_2", "ln2"},
    {"attn_norm", "ln1"},
    {"time_mix_ln", "att.ln_x"},
    {"time_mix_", "att."},
    {"channel_mix_lerp_k", "ffn.x_k"},
    {"channel_mix_", "ffn."},
}};

std::string rwkv7_pth_name(const ModelConfig& /*config*/, std::string_view name) {
  const size_t layer = name.starts_with("blk.") ? name.find('.', 4) + 1 : 0;
  const std::string block = layer == 0 ? "" : fmt::format("blocks{}", name.substr(3, layer - 3));
  name.remove_prefix(layer);
  const auto* beginning = std::ranges::find_if(kBeginnings, [&](const auto& b) { return name.starts_with(b.first); });
  return fmt::format("{}{}{}", block, beginning->second, name.substr(beginning->first.size()));
}

GgufExtras rwkv7_gguf(const ModelConfig& c) {
  return {{{"attention.layer_norm_epsilon", c.norm_epsilon},
           {"wkv.head_size", c.head_size},
           {"attention.decay_lora_rank", c.decay_rank},
           {"attention.iclr_lora_rank", c.rate_rank},
           {"attention.value_residual_mix_lora_rank", c.value_rank},
           {"attention.gate_lora_rank", c.gate_rank}},
          // llama.cpp never uses these, but wants them, and shaped like the rate's.
          {{"blk.0.time_mix_v0.weight", {c.width}},
           {"blk.0.time_mix_v1.weight", {c.rate_rank, c.width}},
           {"blk.0.time_mix_v2.weight", {c.width, c.rate_rank}}}};
}

}  // namespace

Family rwkv7_family() {
  return {.name = "rwkv7",
          .forward = rwkv7,
          .complete = complete_rwkv,
          .recurrent = true,
          .training = {.muon = false, .beta2 = 0.99, .epsilon = 1e-18},  // the slowest decays have tiny gradients
          .gguf = {{"rwkv7", rwkv7_gguf}},
          .pth_name = rwkv7_pth_name};
}

}  // namespace lmsmith
