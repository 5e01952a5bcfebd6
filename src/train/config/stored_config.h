// A run's config.toml: its settings in a form that means the same from any folder.
#pragma once

#include "lmsmith/options.h"
#include "platform/file.h"

namespace lmsmith {

constexpr const char* kRunConfigName = "config.toml";

TrainOptions with_absolute_paths(TrainOptions options);
// Whether a name or path, as it is given now, is the one that was stored.
bool same_place(const std::string& given, const TrainOptions::Text& stored);

std::string stored_config_text(const TrainOptions& settings);
// False for a file that is missing, or that someone else wrote.
bool is_stored_config(const fs::path& path);

}  // namespace lmsmith
