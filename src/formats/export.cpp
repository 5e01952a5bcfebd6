#include "formats/export.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "core/names.h"
#include "core/text.h"
#include "formats/floats.h"
#include "formats/gguf.h"
#include "formats/hf.h"
#include "formats/llmc_model.h"
#include "formats/peft.h"
#include "formats/rwkv_file.h"
#include "hub/settings.h"
#include "io/log.h"
#include "platform/interruption.h"
#include "runtime/ternary_weights.h"

namespace lmsmith {
namespace {

Output whole_hf_output(const Destination& folder) { return hf_output(folder, "hf"); }
Output gguf_output(const Destination& file) { return {"gguf", file}; }
Output rwkv_output(const Destination& file) { return {"rwkv", file}; }

struct Format {
  std::string_view name;
  bool (*expresses)(const ModelConfig&);
  Output (*open)(const Destination&);
  void (*write)(const Model&, const fs::path&, DType);
  std::string_view holds;
  bool has_tokenizer = true;
  bool has_whole_model = true;
};

constexpr std::array kFormats{
    Format{"hf", hf_expresses, whole_hf_output, export_hf, "the architectures of Transformers"},
    Format{"gguf", gguf_expresses, gguf_output, export_gguf,
           "the architectures of llama.cpp, with the RoPE scalings and patterns of layers that it has for each"},
    Format{"llmc", llmc_expresses, llmc_output, export_llmc, "gpt2, with the usual feed-forward width and epsilon"},
    Format{"rwkv", rwkv_expresses, rwkv_output, export_rwkv, "rwkv7 and rwkvx", false},
    Format{"peft", hf_expresses, peft_output, export_peft, "adapters for the architectures of Transformers", true,
           false},
};

const Format& format_for(const ModelConfig& config, std::string_view name) {
  check_export_format(name);
  const auto* format = std::ranges::find(kFormats, name, &Format::name);
  if (format->expresses(config)) return *format;
  const std::vector<std::string> others = export_formats_of(config);
  refuse("--format {} cannot express this {} model: it holds only {}; {}", name, config.family, format->holds,
         others.empty() ? "run it with lmsmith, or train with --model llama to export"
                        : fmt::format("use --format {}", fmt::join(others, " or ")));
}

}  // namespace

std::vector<std::string> export_format_names() {
  std::vector<std::string> names;
  names.reserve(kFormats.size());
  for (const Format& format : kFormats) names.emplace_back(format.name);
  return names;
}

void check_export_format(std::string_view name) {
  if (std::ranges::count(kFormats, name, &Format::name) > 0) return;
  refuse("--format {} is not known; use one of {}", name, fmt::join(export_format_names(), ", "));
}

std::string export_format_of(const fs::path& out) {
  const std::string ending = lower_case(out.extension().string());
  if (ending == ".gguf") return "gguf";
  if (ending == ".bin") return "llmc";
  if (ending == ".pth") return "rwkv";
  refuse("--format is required where --out does not end in .gguf, .bin or .pth; use one of {}",
         fmt::join(export_format_names(), ", "));
}

ExportType parse_export_type(std::string_view name, std::string_view format) {
  constexpr std::array kNames{"fp32", "bf16", "fp16", "q8_0", "q4_0"};
  constexpr std::array<ExportType, kNames.size()> kTypes{
      {{DType::f32}, {DType::bf16}, {DType::f16}, {DType::f16, GgufType::q8_0}, {DType::f16, GgufType::q4_0}}};
  const ExportType type = kTypes.at(parse_name<size_t>(kNames, lower_case(name), "--dtype"));
  if (type.blocks && format != "gguf")
    refuse("--dtype {} is GGUF's, and --format {} does not have it; use --format gguf, or a 16-bit type", name, format);
  return type;
}

std::vector<std::string> export_formats_of(const ModelConfig& config) {
  std::vector<std::string> names;
  for (const Format& format : kFormats) {
    if (format.has_whole_model && format.expresses(config)) names.emplace_back(format.name);
  }
  return names;
}

void export_model(const Model& model, std::string_view format_name, Destination to, DType dtype,
                  std::optional<GgufType> blocks) {
  const Format& format = format_for(model.config, format_name);
  to.inputs.push_back(model.origin);
  if (model.adapter) std::ranges::copy(model.adapter->base.origins, std::back_inserter(to.inputs));
  Output output = format.open(to);

  // A model that was trained on GPT-2's shards has only ids. Offline, the user has asked for what the cache holds.
  const bool fetches = format.has_tokenizer && !hub::offline();
  Model checked{model.config, fetches ? model.tokenizer.with_files() : model.tokenizer.with_cached_files()};
  ProgressBar progress("exporting", static_cast<double>(parameters_of(model.config).count()));
  int64_t done = 0;
  const WeightSource weights = exportable(ternary_view_of(model.weights), dtype);
  std::tie(checked.origin, checked.adapter) = std::tie(model.origin, model.adapter);
  checked.weights = [&](const Parameter& parameter, float* values) {
    interruption_point();
    weights(parameter, values);
    progress.update(static_cast<double>(done += parameter.size()));
  };
  blocks ? export_gguf_as(checked, output.staged(), *blocks) : format.write(checked, output.staged(), dtype);
  output.commit();
}

}  // namespace lmsmith
