#include "formats/rwkv_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "core/fail.h"
#include "formats/floats.h"
#include "formats/native.h"
#include "formats/pieces.h"
#include "formats/torch_file.h"
#include "io/log.h"
#include "models/family.h"

namespace lmsmith {
namespace {

constexpr int64_t kAssumedContext = 1024;
constexpr int64_t kByteIds = 256;

std::string their_name(const ModelConfig& c, std::string_view name) { return family_named(c.family).pth_name(c, name); }

// Their low-rank matrices and mixing vectors are bare parameters, with no ".weight".
std::vector<Piece> their_pieces(const ModelConfig& config, const Parameter& p) {
  const std::string name = their_name(config, p.name);
  const std::string bare = name.substr(0, name.rfind('.'));
  const std::string layer = bare.substr(0, bare.rfind('.') + 1);
  std::vector<Piece> pieces;
  const auto add = [&](std::string as, int64_t rows, Shape shape) {
    pieces.push_back(
        {std::move(as), std::ssize(pieces) * rows * p.cols, rows, p.cols, std::move(shape), p.role == Role::low_rank});
  };
  if (bare.ends_with("lerp_fused")) {
    for (const char mix : std::string_view("rwkvag")) add(fmt::format("{}x_{}", layer, mix), 1, {1, 1, p.cols});
  } else if (bare.ends_with("qkv")) {
    for (const char* part : {"receptance", "key", "value"}) add(layer + part + ".weight", p.cols, {p.cols, p.cols});
  } else if (p.role == Role::low_rank) {
    add(bare, p.rows, {p.cols, p.rows});
  } else if (p.role == Role::vector && !bare.substr(layer.size()).starts_with("ln")) {
    add(bare, 1, bare.ends_with("r_k") ? Shape{config.heads, config.head_size} : Shape{1, 1, p.cols});
  } else {
    add(name, p.rows, p.shape());
  }
  return pieces;
}

// The first layer has no use for these, and some files hold them.
std::array<TensorInfo, 3> first_layer_extras(const ModelConfig& c) {
  const std::string start = their_name(c, "blk.0.time_mix_v");
  return {{{start + "0", DType::f32, {1, 1, c.width}},
           {start + "1", DType::f32, {c.width, c.value_rank}},
           {start + "2", DType::f32, {c.value_rank, c.width}}}};
}

[[noreturn]] void refuse_tensor(const fs::path& file, std::string_view fault) {
  refuse("{} {}; use the weights of an RWKV-7 model, or of an RWKV-X model with a sparse block after every third layer",
         file.string(), fault);
}

ModelConfig config_in(const TorchReader& reader, const fs::path& file) {
  const auto& entries = reader.entries();
  const auto family = std::ranges::find_if(families(), [&](const Family& f) {
    return f.pth_name != nullptr && entries.contains(f.pth_name({}, "token_embd.weight"));
  });
  if (family == families().end()) refuse_tensor(file, "has no matrix emb.weight");
  ModelConfig c{.family = std::string(family->name), .context = kAssumedContext};
  const auto extent = [&](std::string_view ours, std::string_view ending, size_t axis) {
    const std::string name = their_name(c, ours).append(ending);
    const size_t sides = entries.contains(name) ? entries.at(name).shape.size() : 0;
    if (sides != 1 && sides != 2) refuse_tensor(file, fmt::format("has no matrix {}", name));
    return sides == 1 ? 1 : entries.at(name).shape[axis];  // the reader drops a side of 1, which the width never is
  };
  c.vocab = extent("token_embd", ".weight", 0);
  c.width = entries.at(their_name(c, "token_embd") + ".weight").shape.back();
  c.hidden = extent("blk.0.channel_mix_key", ".weight", 0);
  c.decay_rank = extent("blk.0.time_mix_w1", "", 1);
  c.rate_rank = extent("blk.0.time_mix_a1", "", 1);
  c.gate_rank = extent("blk.0.time_mix_g1", "", 1);
  while (entries.contains(their_name(c, fmt::format("blk.{}.attn_norm.weight", c.layers)))) ++c.layers;
  if (c.layers > 1) c.value_rank = extent("blk.1.time_mix_v1", "", 1);
  return completed_from(c, file.string());
}

void check_tensors(const TorchReader& reader, const ModelConfig& config, const fs::path& file) {
  std::set<std::string> known;
  for (const TensorInfo& unused : first_layer_extras(config)) known.insert(unused.name);
  const Parameters parameters = parameters_of(config);
  for (const Parameter& parameter : parameters.list()) {
    for (Piece& piece : their_pieces(config, parameter)) {
      std::erase(piece.shape, 1);
      const auto found = reader.entries().find(piece.name);
      if (found == reader.entries().end() || found->second.shape != piece.shape) {
        refuse_tensor(file, fmt::format("has no tensor {} of shape [{}]", piece.name, fmt::join(piece.shape, ", ")));
      }
      known.insert(piece.name);
    }
  }
  for (const auto& [name, entry] : reader.entries()) {
    if (!known.contains(name))
      refuse_tensor(file, fmt::format("has a tensor {}, which {} has no place for", name, config.family));
  }
}

// Our exports fill the unused bias with zeros, where RWKV-LM leaves it at its first value or out of the file.
bool is_our_export(const TorchReader& reader, const ModelConfig& config) {
  const TensorInfo unused = first_layer_extras(config)[0];
  const auto found = reader.entries().find(unused.name);
  if (found == reader.entries().end() || found->second.shape != Shape{config.width}) return false;
  std::vector<float> values(config.width);
  reader.read_floats(unused.name, values.data());
  return std::ranges::count(values, 0.0F) == config.width;
}

}  // namespace

Model load_rwkv(const fs::path& file) {
  const auto reader = std::make_shared<const TorchReader>(file);
  const ModelConfig config = config_in(*reader, file);
  check_tensors(*reader, config, file);
  if (const std::string& remark = family_named(config.family).pth_remark; !remark.empty()) {
    if (config.vocab != kByteIds && !is_our_export(*reader, config))
      refuse("{} {}, but published models use others; give a byte-level model, one that lmsmith exported, or an RWKV-7",
             file.string(), remark);
    notice("{} {}", file.string(), remark);
  }
  const auto weights = [reader, config](const Parameter& parameter, float* values) {
    gather_pieces(
        their_pieces(config, parameter),
        [&](const Piece& piece, float* stored) { reader->read_floats(piece.name, stored); }, values);
  };
  return {config, assumed_tokenizer(config.vocab), weights, file};
}

bool rwkv_expresses(const ModelConfig& c) {
  return family_named(c.family).pth_name != nullptr && c.norm_epsilon == 1e-5;
}

void export_rwkv(const Model& model, const fs::path& file, DType dtype) {
  TorchWriter writer(file, dtype);
  scatter_pieces(
      parameters_of(model.config), model.weights, [&](const Parameter& p) { return their_pieces(model.config, p); },
      [&](const Parameter&, const Piece& piece, std::span<float> values) {
        writer.add(piece.name, piece.shape, values);
      });
  for (const TensorInfo& unused : first_layer_extras(model.config))
    writer.add(unused.name, unused.shape, std::vector<float>(unused.size()));
  writer.commit();
}

}  // namespace lmsmith
