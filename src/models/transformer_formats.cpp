#include "models/transformer_formats.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/fail.h"

namespace lmsmith {
namespace {

bool scales_by(const ModelConfig& c, RopeScaling::Kind kind) { return c.rope_scaling && c.rope_scaling->kind == kind; }

// Applies an order of one head's channels to each query and key head.
template <class Order>
Layout::RowOrder within_rotated_heads(const ModelConfig& c, Order order) {
  return [order, size = c.head_size, end = (c.heads + c.kv_heads) * c.head_size](int64_t row) {
    return row < end ? row - row % size + order(row % size) : row;
  };
}

// llama.cpp has no keys for Llama 3's scaling, and takes what each frequency is divided by.
GgufExtras gguf_with_divisors(const ModelConfig& c) {
  GgufExtras extras = llama_gguf_keys(c);
  if (!scales_by(c, RopeScaling::Kind::llama3)) return extras;
  std::vector<float> divisors(c.head_size / 2);
  std::ranges::transform(rope_frequencies(c.rope_base, c.head_size),
                         rope_frequencies(c.rope_base, c.head_size, c.rope_scaling), divisors.begin(), std::divides{});
  extras.tensors.push_back({"rope_freqs.weight", {c.head_size / 2}, divisors});
  return extras;
}

}  // namespace

int64_t nullable_count(const Fields& json, const char* key, int64_t usual) {
  return json.count(key, json.json().contains(key) ? 0 : usual);
}

ModelConfig read_shape(const Fields& json, ModelConfig c) {
  const auto read = [&](const char* key, int64_t& value) {
    value = value > 0 ? json.count(key, value) : json.count(key);
  };
  read("num_hidden_layers", c.layers);
  read("hidden_size", c.width);
  read("vocab_size", c.vocab);
  read("max_position_embeddings", c.context);
  read("num_attention_heads", c.heads);
  read("intermediate_size", c.hidden);
  c.kv_heads = nullable_count(json, "num_key_value_heads", c.kv_heads);
  c.head_size = json.count("head_dim", c.head_size);
  c.norm_epsilon = json.positive("rms_norm_eps", c.norm_epsilon);
  c.tied = json.flag("tie_word_embeddings", c.tied);
  return c;
}

void read_rope_parameters(const Fields& rope, ModelConfig& c, int64_t original_context) {
  c.rope_base = rope.positive("rope_theta", c.rope_base);
  c.rope_scaling = rope_scaling_from(rope, c.context, original_context);
  // A longer text would change the frequencies of all its positions.
  if (c.rope_scaling && c.rope_scaling->kind == RopeScaling::Kind::longrope)
    c.context = std::min(c.context, c.rope_scaling->original_context);
}

void read_rope(const Fields& json, ModelConfig& c, const RopeKeys& keys) {
  if (keys.usual_share == 0) json.allow_only(keys.share, {"1"});
  double share = json.positive(keys.share, keys.usual_share == 0 ? 1 : keys.usual_share);
  c.rope_base = json.positive(keys.base, c.rope_base == 0 ? 10000 : c.rope_base);
  const bool older = json.has("rope_scaling") && !json.json()["rope_scaling"].empty();
  if (older || json.has("rope_parameters")) {
    const Fields rope = json.object(older ? "rope_scaling" : "rope_parameters");
    if (keys.usual_share == 0) rope.allow_only("partial_rotary_factor", {"1"});
    share = rope.positive("partial_rotary_factor", share);
    read_rope_parameters(rope, c, json.count("original_max_position_embeddings", keys.usual_original_context));
  }
  if (share == 1) return;
  const int64_t head_size = c.head_size > 0 ? c.head_size : c.width / c.heads;
  const double channels = static_cast<double>(head_size) * share;
  if (share > 1 || channels < 2)
    refuse("{} rotates {} of each head's channels, which cannot be; mend or replace it", json.source(), share);
  c.rope_size = static_cast<int64_t>(std::min(channels, 1e9));
}

ModelConfig read_llama_keys(const Fields& json, const ModelConfig& usual, const RopeKeys& keys) {
  json.allow_only("hidden_act", {R"("silu")", R"("swish")"});
  json.allow_only("attention_bias", {"false"});
  json.allow_only("mlp_bias", {"false"});
  ModelConfig c = read_shape(json, usual);
  read_rope(json, c, keys);
  return c;
}

// With Transformers 4's keys for RoPE, which 5 reads too.
Json write_llama_keys(const ModelConfig& c) {
  Json json{{"num_hidden_layers", c.layers},
            {"hidden_size", c.width},
            {"max_position_embeddings", c.context},
            {"num_attention_heads", c.heads},
            {"num_key_value_heads", c.kv_heads},
            {"head_dim", c.head_size},
            {"intermediate_size", c.hidden},
            {"rms_norm_eps", c.norm_epsilon},
            {"hidden_act", "silu"},
            {"rope_theta", c.rope_base},
            {"rope_scaling", c.rope_scaling ? rope_scaling_to_json(*c.rope_scaling) : Json()}};
  if (c.rope_scaling && c.rope_scaling->kind == RopeScaling::Kind::longrope) {
    json["max_position_embeddings"] =
        std::llround(c.rope_scaling->factor * static_cast<double>(c.rope_scaling->original_context));
  }
  return json;
}

double rope_share(const ModelConfig& c) {
  const auto channels = static_cast<double>(c.rotated_channels());
  const auto size = static_cast<double>(c.head_size);
  const double share = channels / size;
  return share * size < channels ? std::nextafter(share, 1) : share;  // readers round down
}

void read_windows(const Fields& json, ModelConfig& c, int64_t window, const std::function<bool(int64_t)>& usually) {
  if (window == 0) return;
  const Json types = json.json().value("layer_types", Json());
  c.windows = for_each_layer(c, [&](int64_t layer) {
    const bool listed = types.is_array() && layer < std::ssize(types);
    return (listed ? types[layer] == "sliding_attention" : usually(layer)) ? window : 0;
  });
}

Json layer_types_of(const ModelConfig& c) {
  Json types = Json::array();
  for (int64_t layer = 0; layer < c.layers; ++layer)
    types.push_back(!c.windows.empty() && c.windows[layer] > 0 ? "sliding_attention" : "full_attention");
  return types;
}

void read_one_window(const Fields& json, ModelConfig& c, int64_t usual) {
  const int64_t window = nullable_count(json, "sliding_window", usual);
  if (window > 0) c.windows = for_each_layer(c, [&](int64_t) { return window; });
}

Json write_with_one_window(const ModelConfig& c) {
  Json json = write_llama_keys(c);
  json["sliding_window"] = c.window() > 0 ? Json(c.window()) : Json();
  return json;
}

void read_optional_windows(const Fields& json, ModelConfig& c) {
  if (!json.flag("use_sliding_window", false)) return;
  const int64_t first = json.integer("max_window_layers", 28);
  read_windows(json, c, nullable_count(json, "sliding_window", 4096), [&](int64_t layer) { return layer >= first; });
}

Json write_with_optional_windows(const ModelConfig& c) {
  Json json = write_llama_keys(c);
  if (c.window() > 0)
    json.update({{"use_sliding_window", true}, {"sliding_window", c.window()}, {"layer_types", layer_types_of(c)}});
  return json;
}

Layout llama_layout(std::vector<Renaming> changes) {
  changes.insert(changes.end(), {{"token_embd", {"embed_tokens"}},
                                 {"attn_norm", {"input_layernorm"}},
                                 {"attn_qkv", {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}},
                                 {"attn_q_norm", {"self_attn.q_norm"}},
                                 {"attn_k_norm", {"self_attn.k_norm"}},
                                 {"attn_output", {"self_attn.o_proj"}},
                                 {"post_attention_norm", {"post_attention_layernorm"}},
                                 {"ffn_norm", {"post_attention_layernorm"}},
                                 {"ffn_gate_up", {"mlp.gate_proj", "mlp.up_proj"}},
                                 {"ffn_down", {"mlp.down_proj"}},
                                 {"post_ffw_norm", {"post_feedforward_layernorm"}},
                                 {"output_norm", {"norm"}},
                                 {"output", {"lm_head"}}});
  return {"layers.", std::move(changes)};
}

Layout llama_layout_of(const ModelConfig& /*config*/) { return llama_layout(); }

Layout::RowOrder partial_rope_order(const ModelConfig& c) {
  if (c.rotated_channels() == c.head_size) return {};
  return within_rotated_heads(c, [pairs = c.rope_size / 2, half = c.head_size / 2](int64_t channel) {
    if (channel < pairs || channel >= half + pairs) return channel;
    return channel < 2 * pairs ? channel - pairs + half : channel - pairs;
  });
}

GgufExtras rope_transformer_gguf(const ModelConfig& c, const char* epsilon_key) {
  GgufExtras extras{{{"attention.head_count_kv", c.kv_heads},
                     {"attention.key_length", c.head_size},
                     {"attention.value_length", c.head_size},
                     {epsilon_key, c.norm_epsilon},
                     {"rope.dimension_count", c.rotated_channels()},
                     {"rope.freq_base", c.rope_base}}};
  const bool yarn = scales_by(c, RopeScaling::Kind::yarn);
  if (!c.rope_scaling || !(yarn || scales_by(c, RopeScaling::Kind::linear))) return extras;
  extras.keys.emplace_back("rope.scaling.type", std::string_view(yarn ? "yarn" : "linear"));
  extras.keys.emplace_back("rope.scaling.factor", c.rope_scaling->factor);
  if (yarn) extras.keys.emplace_back("rope.scaling.original_context_length", c.rope_scaling->original_context);
  return extras;
}

GgufExtras llama_gguf_keys(const ModelConfig& c) {
  return rope_transformer_gguf(c, "attention.layer_norm_rms_epsilon");
}

Layout unstacked_gguf_layout(const ModelConfig& /*config*/) {
  return {"blk.", {{"attn_qkv", {"attn_q", "attn_k", "attn_v"}}, {"ffn_gate_up", {"ffn_gate", "ffn_up"}}}};
}

Layout interleaved_gguf_layout(const ModelConfig& c) {
  Layout layout = unstacked_gguf_layout(c);
  layout.qkv_order =
      within_rotated_heads(c, [half = c.head_size / 2](int64_t channel) { return channel / 2 + channel % 2 * half; });
  return layout;
}

GgufArchitecture llama_gguf() {
  return {"llama", gguf_with_divisors, interleaved_gguf_layout, [](const ModelConfig& c) {
            return !c.qk_norm && (has_gguf_rope(c) || scales_by(c, RopeScaling::Kind::llama3));
          }};
}

bool has_gguf_rope(const ModelConfig& c) {
  using enum RopeScaling::Kind;
  if (!c.rope_scaling) return true;
  const RopeScaling& s = *c.rope_scaling;
  if (s.kind != yarn) return s.kind == linear || s.kind == dynamic;
  return s.factor >= 1 && s.slow_turns == 1 && s.fast_turns == 32 && s.attention_factor == s.usual_attention_factor();
}

bool heads_fill_width(const ModelConfig& c) { return c.heads * c.head_size == c.width; }

}  // namespace lmsmith
