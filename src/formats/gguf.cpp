#include "formats/gguf.h"

#include "formats/pieces.h"
#include "io/log.h"
#include "models/family.h"

namespace lmsmith {
namespace {

// llama.cpp takes no longer text, or warns of one.
int64_t context_of(const ModelConfig& c, const GgufArchitecture& architecture) {
  if (c.recurrent()) return 1 << 20;
  if (architecture.has_windows || c.window() == 0 || c.window() >= c.context) return c.context;
  notice("llama.cpp has no sliding window for {}, so the file's context is the window: {} tokens", architecture.name,
         c.window());
  return c.window();
}

GgufKeys keys_of(const Model& model, const GgufArchitecture& architecture, const GgufExtras& extras, DType dtype) {
  const ModelConfig& c = model.config;
  const std::string prefix = std::string(architecture.name) + ".";
  GgufKeys keys;
  keys.add_text("general.architecture", architecture.name);
  keys.add_count("general.file_type", dtype == DType::bf16 ? 32 : static_cast<int>(dtype == DType::f16));
  keys.add_count(prefix + "context_length", context_of(c, architecture));
  keys.add_count(prefix + "embedding_length", c.width);
  keys.add_count(prefix + "block_count", c.layers);
  keys.add_count(prefix + "feed_forward_length", c.hidden);
  keys.add_count(prefix + "attention.head_count", c.recurrent() ? 0 : c.heads);
  for (const auto& [key, value] : extras.keys) {
    if (const auto* count = std::get_if<int64_t>(&value)) keys.add_count(prefix + key, *count);
    if (const auto* number = std::get_if<double>(&value)) keys.add_number(prefix + key, *number);
    if (const auto* flag = std::get_if<bool>(&value)) keys.add_flag(prefix + key, *flag);
    if (const auto* text = std::get_if<std::string_view>(&value)) keys.add_text(prefix + key, *text);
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

}  // namespace

bool gguf_expresses(const ModelConfig& config) { return architecture_of(config, &Family::gguf) != nullptr; }

void export_gguf(const Model& model, const fs::path& file, DType dtype) {
  const ModelConfig& config = model.config;
  const GgufArchitecture& architecture = *architecture_of(config, &Family::gguf);
  const Parameters parameters = parameters_of(config);
  const Layout layout = architecture.layout(config);

  GgufExtras extras = architecture.extras(config);
  std::vector<GgufTensor> tensors;
  for (GgufExtras::Constant& constant : extras.tensors) {
    tensors.push_back({constant.name, GgufType::f32, constant.shape});
    constant.values.resize(TensorInfo{.shape = constant.shape}.size());
  }
  for (const Parameter& parameter : parameters.list()) {
    for (const Piece& piece : pieces_of(parameter, layout)) {
      const bool mixes = parameter.role == Role::vector && parameter.rows > 1;
      tensors.push_back(
          {piece.name, type_of(parameter, dtype), mixes ? Shape{piece.rows, 1, 1, piece.cols} : piece.shape});
    }
  }

  GgufWriter writer(file, keys_of(model, architecture, extras, dtype), std::move(tensors));
  for (const GgufExtras::Constant& constant : extras.tensors) writer.write(constant.values);
  scatter_pieces(parameters, model.weights, layout,
                 [&](const Parameter&, const Piece&, std::span<float> values) { writer.write(values); });
  writer.commit();
}

}  // namespace lmsmith
