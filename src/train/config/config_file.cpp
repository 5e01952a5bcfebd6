// Settings as TOML.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "core/portable.h"
#include "io/log.h"
#include "train/config/settings.h"
#include "train/config/toml.h"

namespace lmsmith {
namespace {

using O = TrainOptions;

// toml++ recurses over the parts of a dotted key, and sets no limit on them.
constexpr size_t kMostDots = 256;
constexpr size_t kLargestFile = 16 * kMiB;

// Each returns what it wanted, or null if the node will do.
const char* take(const toml::node& node, O::Text& value) {
  if (node.is_integer()) value = std::to_string(node.as_integer()->get());
  if (node.is_string()) value = node.as_string()->get();
  return value ? nullptr : "text in quotes";
}
const char* take(const toml::node& node, O::Number& value) {
  if (node.is_number()) value = node.value<double>();
  return value && std::isfinite(*value) ? nullptr : "a number";
}
const char* take(const toml::node& node, O::Count& value) {
  const double number = node.is_floating_point() ? node.as_floating_point()->get() : 0.5;
  if (std::abs(number) < 0x1p62 && number == std::floor(number)) value = static_cast<int64_t>(number);
  if (node.is_integer()) value = node.as_integer()->get();
  return value ? nullptr : "a whole number";
}
const char* take(const toml::node& node, O::Switch& value) {
  value = node.value_exact<bool>();
  return value ? nullptr : "true or false";
}
const char* take(const toml::node& node, O::Paths& paths) {
  if (node.is_string()) paths = {node.as_string()->get()};
  if (const toml::array* list = node.as_array(); list != nullptr && list->is_homogeneous<std::string>()) {
    for (const toml::node& item : *list) paths.push_back(item.as_string()->get());
  }
  return paths.empty() ? "a path in quotes, or a list of them" : nullptr;
}

std::string spelled(const std::string& text) {
  std::string out = "\"";
  for (const char c : text) {
    const bool plain = static_cast<unsigned char>(c) >= 0x20 && c != 0x7F && c != '"' && c != '\\';
    out += plain ? std::string(1, c) : fmt::format("\\u{:04X}", static_cast<int>(c));
  }
  return out + "\"";
}
std::string spelled(const O::Text& text) { return spelled(text.value_or("")); }
std::string spelled(const O::Paths& paths) {
  std::string out;
  for (const std::string& path : paths) out += (out.empty() ? "" : ", ") + spelled(path);
  return "[" + out + "]";
}
template <class T>
std::string spelled(const std::optional<T>& value) {
  return fmt::format("{}", value.value_or(T{}));
}

void check_text(std::string_view text, const fs::path& path) {
  if (text.size() > kLargestFile) refuse("{} is far too large for a configuration file; check the path", path.string());
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    refuse("{} is in UTF-16, and TOML must be UTF-8; save it again as UTF-8", path.string());
  }
  size_t line = 1;
  size_t dots = 0;
  for (const char c : text) {
    line += c == '\n' ? 1 : 0;
    dots = c == '\n' || c == ',' ? 0 : dots + (c == '.' ? 1 : 0);
    if (dots > kMostDots) refuse("{} line {} is nested too deeply; write one flag a line", path.string(), line);
  }
}

toml::table parse(const fs::path& path) {
  const MappedFile file(path);
  check_text(file.bytes(), path);
  try {
    return toml::parse(file.bytes());
  } catch (const toml::parse_error& error) {
    refuse("{} line {} is not TOML ({}); write one flag a line, as in steps = 100 or model = \"gpt2\"", path.string(),
           error.source().begin.line, error.description());
  }
}

}  // namespace

TrainOptions read_config_file(const fs::path& path) {
  const toml::table table = parse(path);
  if (table.empty()) warn("{} sets nothing", path.string());
  TrainOptions options;
  for (const auto& entry : table) {
    const toml::node& node = entry.second;
    const std::string_view key = entry.first.str();
    const std::string place = fmt::format("{} line {}", path.string(), node.source().begin.line);
    std::string flag = fmt::format("--{}", key);
    std::ranges::replace(flag, '_', '-');
    const auto setting = std::ranges::find(train_settings(), flag, &Setting::flag);
    if (setting == train_settings().end()) {
      refuse("{}: {} is not a setting; the keys are the flags of `lmsmith train --help`, in no section", place, key);
    }
    TrainOptions one;
    const char* wanted = std::visit([&](auto member) { return take(node, one.*member); }, setting->field);
    if (wanted != nullptr) refuse("{}: {} takes {}", place, key, wanted);
    if (setting->is_set(options)) refuse("{}: {} is set twice; keep one", place, key);
    std::visit([&](auto member) { options.*member = one.*member; }, setting->field);
    try {
      check_settings(options);
    } catch (const InputError& error) {
      refuse("{}: {}", place, error.what());
    }
  }
  return options;
}

std::string config_file_text(const TrainOptions& options) {
  std::string text;
  std::optional<Section> section;
  for (const Setting& setting : train_settings()) {
    if (!setting.is_set(options)) continue;
    if (section != setting.section) text += fmt::format("{}# {}\n", section ? "\n" : "", heading_of(setting.section));
    section = setting.section;
    text += fmt::format("{} = {}\n", setting.flag().substr(2),
                        std::visit([&](auto member) { return spelled(options.*member); }, setting.field));
  }
  try {
    std::ignore = toml::parse(text);
  } catch (const toml::parse_error&) {
    refuse("a path is not valid UTF-8, so config.toml cannot hold it; rename the file or its folder");
  }
  return text;
}

}  // namespace lmsmith
