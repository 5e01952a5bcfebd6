#include "train/config/stored_config.h"

#include "train/config/settings.h"

namespace lmsmith {
namespace {

constexpr std::string_view kFirstLine = "# The settings of an lmsmith run.";

std::string absolute(const std::string& path) {
  if (path == "-") return path;
  // Not `lexically_normal`, which would take link/.. for the folder that holds the link.
  fs::path whole;
  for (const fs::path& part : fs::absolute(path)) {
    if (part != "." && !part.empty()) whole /= part;
  }
  return whole;
}

// A model or a tokenizer may also be known by a name, which stays as it is.
void make_absolute_if_path(TrainOptions::Text& name) {
  std::error_code unreadable;
  if (name && fs::exists(*name, unreadable)) name = absolute(*name);
}

}  // namespace

TrainOptions with_absolute_paths(TrainOptions options) {
  for (std::string& path : options.data) path = absolute(path);
  for (std::string& path : options.val) path = absolute(path);
  if (options.out) options.out = absolute(*options.out);
  make_absolute_if_path(options.init);
  make_absolute_if_path(options.chat_template);
  if (options.tokenizer != "bytes" && options.tokenizer != "gpt2") make_absolute_if_path(options.tokenizer);
  return options;
}

bool same_place(const std::string& given, const TrainOptions::Text& stored) {
  std::error_code absent;
  return stored && (given == *stored || absolute(given) == *stored || fs::equivalent(given, *stored, absent));
}

std::string stored_config_text(const TrainOptions& settings) {
  TrainOptions stored = with_absolute_paths(settings);
  stored.stop_after.reset();
  stored.rendezvous.reset();
  stored.force.reset();
  return std::string(kFirstLine) + " `lmsmith train --config` reads this file.\n\n" + config_file_text(stored);
}

bool is_stored_config(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_regular_file(path, unreadable) && MappedFile(path).bytes().find(kFirstLine) != std::string_view::npos;
}

}  // namespace lmsmith
