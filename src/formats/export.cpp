#include "formats/export.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/fail.h"
#include "formats/floats.h"
#include "formats/gguf.h"
#include "formats/hf.h"
#include "formats/identify.h"
#include "formats/llmc_model.h"
#include "formats/rwkv_file.h"
#include "hub/settings.h"
#include "io/log.h"
#include "runtime/ternary_weights.h"

namespace lmsmith {
namespace {

struct Format {
  std::string_view name;
  bool (*expresses)(const ModelConfig&);
  void (*write)(const Model&, const fs::path&, DType);
  std::optional<FileKind> file;  // of the one file that it writes; none for a folder
  std::string_view holds;
  bool has_tokenizer = true;
};

constexpr std::array kFormats{
    Format{"hf", hf_expresses, export_hf, {}, "gpt2 and llama"},
    Format{"gguf", gguf_expresses, export_gguf, FileKind::gguf,
           "gpt2, rwkv7, and llama with QK-norm or rotary scaling but not both"},
    Format{"llmc", llmc_expresses, export_llmc, FileKind::llmc_model,
           "gpt2, with the usual feed-forward width and epsilon"},
    Format{"rwkv", rwkv_expresses, export_rwkv, FileKind::torch, "rwkv7 and rwkvx", false},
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

// An export may replace an earlier one, and nothing else.
void check_destination(const Model& model, const Format& format, const fs::path& out) {
  std::error_code absent;
  if (out.empty()) refuse("--out is empty; give the path to write to");
  if (fs::equivalent(model.origin, out, absent))
    refuse("--out {} is the model itself; choose another path", out.string());
  if (!format.file || !fs::exists(out, absent)) return;
  if (fs::is_directory(out)) {
    refuse("--out {} is a folder, and {} writes a file; give the file's own path", out.string(), format.name);
  }
  const Identity found = identify(out);
  if (found.kind != *format.file && found.kind != FileKind::empty) {
    refuse("--out {} is {}, not an earlier export; choose another path, or delete it", out.string(), found.description);
  }
}

// Makes a folder and its parents, and in the end removes those that it made and that are still empty.
class NewFolders {
 public:
  explicit NewFolders(const fs::path& folder) {
    for (fs::path missing = folder; !fs::exists(missing); missing = missing.parent_path()) made_.push_back(missing);
    if (!made_.empty()) make_folder(folder);
  }
  NewFolders(const NewFolders&) = delete;
  NewFolders& operator=(const NewFolders&) = delete;
  ~NewFolders() {
    std::error_code not_empty;
    for (const fs::path& folder : made_) fs::remove(folder, not_empty);
  }

 private:
  std::vector<fs::path> made_;
};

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

std::vector<std::string> export_formats_of(const ModelConfig& config) {
  std::vector<std::string> names;
  for (const Format& format : kFormats) {
    if (format.expresses(config)) names.emplace_back(format.name);
  }
  return names;
}

void export_model(const Model& model, std::string_view format_name, const fs::path& out, DType dtype) {
  const Format& format = format_for(model.config, format_name);
  check_destination(model, format, out);

  // A model that was trained on GPT-2's shards has only ids. Offline, the user has asked for what the cache holds.
  const bool fetches = format.has_tokenizer && !hub::offline();
  Model checked{model.config, fetches ? model.tokenizer.with_files() : model.tokenizer.with_cached_files()};
  ProgressBar progress("exporting", static_cast<double>(parameters_of(model.config).count()));
  int64_t done = 0;
  const WeightSource weights = only_finite(ternary_view_of(model.weights), dtype, [&](const std::string& found) {
    refuse("{}, which does not fit {}; use a wider --dtype", found, name_of(dtype));
  });
  checked.weights = [&](const Parameter& parameter, float* values) {
    weights(parameter, values);
    progress.update(static_cast<double>(done += parameter.size()));
  };
  const fs::path whole = fs::absolute(out);
  const NewFolders folders(format.file ? whole.parent_path() : whole);
  format.write(checked, out, dtype);
}

}  // namespace lmsmith
