// A run's folder: who may write to it, and how its parts appear whole or not at all.
#pragma once

#include <functional>
#include <optional>

#include "platform/file.h"
#include "platform/process.h"
#include "train/config/stored_config.h"

namespace lmsmith {

// Whether the folder holds weights that a new run would overwrite.
bool holds_weights(const fs::path& run);

class RunFolder {
 public:
  // Writes nothing. A place that cannot be written to, or that another process is training in, is an InputError.
  explicit RunFolder(fs::path path);

  const fs::path& path() const { return path_; }

  // Creates the folder, or clears away what a killed process left and sets aside the checkpoints past `step`.
  void open(int64_t step);

  // `fill` writes the files into the folder that it is given. These two are safe on another thread.
  using Fill = std::function<void(const fs::path&)>;
  void publish_best(const Fill& fill) const;
  // Then removes all but the newest `keep`, unless that is 0.
  void publish_checkpoint(int64_t step, int64_t keep, const Fill& fill) const;

 private:
  void lock();

  fs::path path_;
  std::optional<os::FolderLock> lock_;
};

}  // namespace lmsmith
