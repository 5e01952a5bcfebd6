// One table of `train`'s settings, which the flags, the configuration files and the checks on resuming all read.
#pragma once

#include <span>
#include <string_view>
#include <variant>

#include "lmsmith/options.h"
#include "platform/file.h"

namespace lmsmith {

constexpr double kMostSteps = 2e9;

// The settings of `model` and `training` decide the mathematics; `data` does so through the tokens that it yields.
enum class Section : uint8_t { data, model, training, length, run, device, ranks };

const char* heading_of(Section section);

struct Setting {
  using O = TrainOptions;

  Section section;
  std::string_view usage;  // "--steps N"
  std::variant<O::Paths O::*, O::Text O::*, O::Count O::*, O::Number O::*, O::Switch O::*, O::Numbers O::*> field;
  std::string_view help;  // empty if it is hidden
  double least = 0;
  double most = 0x1p62;

  std::string_view flag() const { return usage.substr(0, usage.find(' ')); }
  bool is_set(const TrainOptions& options) const;
  std::string shown(const TrainOptions& options) const;  // as on a command line: "--steps 100"
};

std::span<const Setting> train_settings();

// A value out of range, or two that exclude each other, is an InputError.
void check_settings(const TrainOptions& options);

// `base`, with every setting that `top` has in place of its own.
TrainOptions overlaid(TrainOptions base, const TrainOptions& top);

// The settings of that section that differ, each as "--lr 0.1, not --lr 0.2".
std::vector<std::string> differences(const TrainOptions& before, const TrainOptions& now, Section section);

// TOML, with the flags' names as keys. A fault is an InputError that names the line.
TrainOptions read_config_file(const fs::path& path);
std::string config_file_text(const TrainOptions& options);

}  // namespace lmsmith
