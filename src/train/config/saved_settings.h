// A run's config.toml: the request with every automatic choice written out, in a form that means the same from any
// folder. A setting that is never chosen automatically needs no mention here.
#pragma once

#include "train/config/recipe.h"

namespace lmsmith {

constexpr const char* kRunConfigName = "config.toml";

class SavedSettings {
 public:
  SavedSettings() = default;
  SavedSettings(const TrainOptions& request, const Recipe& recipe);
  explicit SavedSettings(const fs::path& file);

  // So that a resumed run computes the same bits.
  void add_plan(const Device& device, const Strategy& strategy);

  const TrainOptions& flags() const { return flags_; }
  std::string text() const;

 private:
  TrainOptions flags_;
};

// False for a file that is missing, or that someone else wrote.
bool is_saved_settings(const fs::path& path);
// Whether a name or path, as it is given now, is the one that was saved.
bool same_place(const std::string& given, const TrainOptions::Text& saved);

}  // namespace lmsmith
