#include "formats/gguf.h"

#include <algorithm>

#include "formats/layout.h"

namespace lmsmith {
namespace {

// Our parameters have GGUF's names, so a layout lists only those that GGUF keeps in several tensors.
struct Architecture {
  std::string name;
  bool (*expresses)(const ModelConfig&);
  void (*add_keys)(GgufKeys&, const std::string& prefix, const ModelConfig&);
  Layout layout;
  bool turns_neighbours = false;  // its rotation pairs channels (2j, 2j + 1), where ours pairs (j, j + size / 2)
};

void add_gpt2_keys(GgufKeys& keys, const std::string& prefix, const ModelConfig& c) {
  keys.add_number(prefix + "attention.layer_norm_epsilon", c.norm_epsilon);
}

void add_llama_keys(GgufKeys& keys, const std::string& prefix, const ModelConfig& c) {
  keys.add_count(prefix + "attention.head_count_kv", c.kv_heads);
  keys.add_count(prefix + "attention.key_length", c.head_size);
  keys.add_count(prefix + "attention.value_length", c.head_size);
  keys.add_number(prefix + "attention.layer_norm_rms_epsilon", c.norm_epsilon);
  keys.add_count(prefix + "rope.dimension_count", c.head_size);
  keys.add_number(prefix + "rope.freq_base", c.rope_base);
}

void add_rwkv7_keys(GgufKeys& keys, const std::string& prefix, const ModelConfig& c) {
  add_gpt2_keys(keys, prefix, c);
  keys.add_count(prefix + "wkv.head_size", c.head_size);
  keys.add_count(prefix + "attention.decay_lora_rank", c.decay_rank);
  keys.add_count(prefix + "attention.iclr_lora_rank", c.rate_rank);
  keys.add_count(prefix + "attention.value_residual_mix_lora_rank", c.value_rank);
  keys.add_count(prefix + "attention.gate_lora_rank", c.gate_rank);
}

// llama.cpp never uses these, but wants them, and shaped like the rate's.
std::vector<GgufTensor> unused_tensors(const ModelConfig& c) {
  if (c.family != "rwkv7") return {};
  return {{"blk.0.time_mix_v0.weight", GgufType::f32, {c.width}},
          {"blk.0.time_mix_v1.weight", GgufType::f32, {c.rate_rank, c.width}},
          {"blk.0.time_mix_v2.weight", GgufType::f32, {c.width, c.rate_rank}}};
}

const Architecture* architecture_of(const ModelConfig& config) {
  static const Layout kUnstacked{
      "blk.", {{"attn_qkv", {"attn_q", "attn_k", "attn_v"}}, {"ffn_gate_up", {"ffn_gate", "ffn_up"}}}};
  static const std::vector<Architecture> kArchitectures{
      {"gpt2", [](const ModelConfig& c) { return c.family == "gpt2"; }, add_gpt2_keys, {"blk."}},
      {"llama", [](const ModelConfig& c) { return c.family == "llama" && !c.qk_norm; }, add_llama_keys, kUnstacked,
       true},
      {"qwen3", [](const ModelConfig& c) { return c.family == "llama" && c.qk_norm && !c.rope_scaling; },
       add_llama_keys, kUnstacked},
      {"rwkv7", [](const ModelConfig& c) { return c.family == "rwkv7"; }, add_rwkv7_keys, {"blk."}},
  };
  const auto found = std::ranges::find_if(kArchitectures, [&](const Architecture& a) { return a.expresses(config); });
  return found == kArchitectures.end() ? nullptr : &*found;
}

GgufKeys keys_of(const Model& model, const Architecture& architecture, DType dtype) {
  const ModelConfig& c = model.config;
  const std::string prefix = architecture.name + ".";
  GgufKeys keys;
  keys.add_text("general.architecture", architecture.name);
  keys.add_count("general.file_type", dtype == DType::bf16 ? 32 : static_cast<int>(dtype == DType::f16));
  keys.add_count(prefix + "context_length", c.recurrent() ? 1 << 20 : c.context);  // llama.cpp stops there
  keys.add_count(prefix + "embedding_length", c.width);
  keys.add_count(prefix + "block_count", c.layers);
  keys.add_count(prefix + "feed_forward_length", c.hidden);
  keys.add_count(prefix + "attention.head_count", c.recurrent() ? 0 : c.heads);
  architecture.add_keys(keys, prefix, c);
  add_tokenizer_keys(keys, model.tokenizer, c.vocab);
  return keys;
}

// llama.cpp adds and scales in fp32 only; it takes a narrower type for what it multiplies by.
GgufType type_of(const Parameter& parameter, DType dtype) {
  if (parameter.ternary && parameter.cols % kTernaryBlock == 0) return GgufType::tq2_0;
  const bool wide =
      parameter.role == Role::vector || parameter.role == Role::low_rank || parameter.name == "position_embd.weight";
  return wide ? GgufType::f32 : gguf_type_of(dtype);
}

// What llama.cpp divides each rotary frequency by.
std::vector<float> rotary_divisors(const ModelConfig& config) {
  ModelConfig unscaled = config;
  unscaled.rope_scaling.reset();
  std::vector<float> divisors;
  std::ranges::transform(rotary_frequencies(unscaled), rotary_frequencies(config), std::back_inserter(divisors),
                         [](double plain, double scaled) { return static_cast<float>(plain / scaled); });
  return divisors;
}

// Within each head, row 2j + p becomes what was row j + p * head_size / 2.
void interleave_halves(std::span<float> matrix, int64_t cols, int64_t head_size) {
  std::vector<float> head(head_size * cols);
  for (auto first = matrix.begin(); first != matrix.end(); first += std::ssize(head)) {
    std::copy_n(first, head.size(), head.begin());
    for (int64_t row = 0; row < head_size; ++row) {
      std::copy_n(head.begin() + (row / 2 + row % 2 * head_size / 2) * cols, cols, first + row * cols);
    }
  }
}

}  // namespace

bool gguf_expresses(const ModelConfig& config) { return architecture_of(config) != nullptr; }

void export_gguf(const Model& model, const fs::path& file, DType dtype) {
  const ModelConfig& config = model.config;
  const Architecture& architecture = *architecture_of(config);
  const Parameters parameters = parameters_of(config);

  const std::vector<GgufTensor> unused = unused_tensors(config);
  std::vector<GgufTensor> tensors = unused;
  if (config.rope_scaling) tensors.push_back({"rope_freqs.weight", GgufType::f32, {config.head_size / 2}});
  for (const Parameter& parameter : parameters.list()) {
    for (const Piece& piece : pieces_of(parameter, architecture.layout)) {
      const bool mixes = parameter.role == Role::vector && parameter.rows > 1;
      tensors.push_back(
          {piece.name, type_of(parameter, dtype), mixes ? Shape{piece.rows, 1, 1, piece.cols} : piece.shape});
    }
  }

  GgufWriter writer(file, keys_of(model, architecture, dtype), std::move(tensors));
  for (const GgufTensor& tensor : unused) writer.write(std::vector<float>(TensorInfo{.shape = tensor.shape}.size()));
  if (config.rope_scaling) writer.write(rotary_divisors(config));
  const auto write = [&](const Parameter&, const Piece& piece, std::span<float> values) {
    const bool turned = piece.name.ends_with(".attn_q.weight") || piece.name.ends_with(".attn_k.weight");
    if (turned && architecture.turns_neighbours) interleave_halves(values, piece.cols, config.head_size);
    writer.write(values);
  };
  scatter_pieces(parameters, model.weights, architecture.layout, write);
  writer.commit();
}

}  // namespace lmsmith
