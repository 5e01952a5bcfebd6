// A run's folder: who may write to it, what a run may replace there, and how its parts appear whole or not at all.
#pragma once

#include <functional>
#include <optional>

#include "io/output.h"
#include "platform/process.h"
#include "train/config/saved_settings.h"

namespace lmsmith {

// Whether the folder is a run's, and holds weights that a new run would overwrite.
bool holds_weights(const fs::path& run);
// The permissions that all the data's files have in common.
fs::perms readers_of(const DataOptions& data);

class RunFolder {
 public:
  // Writes nothing. It refuses a place that cannot be written to, that another process is training in, or where the
  // run would replace an input or someone else's file.
  explicit RunFolder(const TrainOptions& request);

  const fs::path& path() const { return out_.path; }

  // Creates the folder, or clears away what a killed process left and sets aside the checkpoints past `step`. Then it
  // stores the settings.
  void open(int64_t step, const std::string& config);

  // `fill` writes the files into the folder that it is given. These two are safe on another thread.
  using Fill = std::function<void(const fs::path&)>;
  void publish_best(const Fill& fill) const;
  // Then removes all but the newest `keep`, unless that is 0. One that the user has changed or added to stays.
  void publish_checkpoint(int64_t step, int64_t keep, const Fill& fill) const;

 private:
  void lock();
  void check_contents() const;
  void publish(const fs::path& folder, const Fill& fill) const;
  void finish_replacing(const fs::path& folder) const;

  Destination out_;
  std::optional<os::FolderLock> lock_;
};

}  // namespace lmsmith
