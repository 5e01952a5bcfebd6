#include "formats/gguf.h"

#include <algorithm>

#include "formats/pieces.h"
#include "models/family.h"

namespace lmsmith {
namespace {

GgufKeys keys_of(const Model& model, std::string_view architecture, const GgufExtras& extras, DType dtype) {
  const ModelConfig& c = model.config;
  const std::string prefix = std::string(architecture) + ".";
  GgufKeys keys;
  keys.add_text("general.architecture", architecture);
  keys.add_count("general.file_type", dtype == DType::bf16 ? 32 : static_cast<int>(dtype == DType::f16));
  keys.add_count(prefix + "context_length", c.recurrent() ? 1 << 20 : c.context);  // llama.cpp stops there
  keys.add_count(prefix + "embedding_length", c.width);
  keys.add_count(prefix + "block_count", c.layers);
  keys.add_count(prefix + "feed_forward_length", c.hidden);
  keys.add_count(prefix + "attention.head_count", c.recurrent() ? 0 : c.heads);
  for (const auto& [key, value] : extras.keys) {
    const auto* count = std::get_if<int64_t>(&value);
    count != nullptr ? keys.add_count(prefix + key, *count) : keys.add_number(prefix + key, std::get<double>(value));
  }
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

bool gguf_expresses(const ModelConfig& config) { return architecture_of(config, &Family::gguf) != nullptr; }

void export_gguf(const Model& model, const fs::path& file, DType dtype) {
  const ModelConfig& config = model.config;
  const GgufArchitecture& architecture = *architecture_of(config, &Family::gguf);
  const Parameters parameters = parameters_of(config);

  GgufExtras extras = architecture.extras(config);
  std::vector<GgufTensor> tensors;
  for (GgufExtras::Constant& constant : extras.tensors) {
    tensors.push_back({constant.name, GgufType::f32, constant.shape});
    constant.values.resize(TensorInfo{.shape = constant.shape}.size());
  }
  for (const Parameter& parameter : parameters.list()) {
    for (const Piece& piece : pieces_of(parameter, architecture.layout)) {
      const bool mixes = parameter.role == Role::vector && parameter.rows > 1;
      tensors.push_back(
          {piece.name, type_of(parameter, dtype), mixes ? Shape{piece.rows, 1, 1, piece.cols} : piece.shape});
    }
  }

  GgufWriter writer(file, keys_of(model, architecture.name, extras, dtype), std::move(tensors));
  for (const GgufExtras::Constant& constant : extras.tensors) writer.write(constant.values);
  const auto write = [&](const Parameter&, const Piece& piece, std::span<float> values) {
    const bool rotated = piece.name.ends_with(".attn_q.weight") || piece.name.ends_with(".attn_k.weight");
    if (rotated && architecture.interleaved_rope) interleave_halves(values, piece.cols, config.head_size);
    writer.write(values);
  };
  scatter_pieces(parameters, model.weights, architecture.layout, write);
  writer.commit();
}

}  // namespace lmsmith
