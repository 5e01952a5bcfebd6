// Telling a whole checkpoint from a damaged one: manifest.json holds the format's version, and the length and checksum
// of every other file in its folder.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "platform/file.h"

namespace lmsmith {

constexpr int64_t kCheckpointVersion = 1;
constexpr const char* kManifestName = "manifest.json";

// Call it last, before renaming the folder into place.
void write_manifest(const fs::path& folder);

// What is wrong, such as "model.safetensors has 100 bytes, not 4096"; nothing if the folder is whole. A folder of a
// newer version is an InputError, since passing over it would lose its work.
std::optional<std::string> damage_in(const fs::path& folder);

// The names in the folder that its manifest does not vouch for: files that someone has added or changed.
std::vector<std::string> foreign_entries(const fs::path& folder);

struct CheckpointFolder {
  fs::path path;
  int64_t step = 0;
};

fs::path checkpoint_path(const fs::path& run, int64_t step);  // run/checkpoints/step-00000100

// Oldest first, whole or not.
std::vector<CheckpointFolder> list_checkpoints(const fs::path& run);

// Warns of each damaged one that it passes over. Nothing if the run has no checkpoint; an InputError if it has only
// damaged ones.
std::optional<CheckpointFolder> newest_whole_checkpoint(const fs::path& run);

}  // namespace lmsmith
