// Saves a run while it goes on: the state is copied off the device, and another thread writes the copy.
#pragma once

#include <future>

#include "train/checkpoint/run_folder.h"
#include "train/checkpoint/snapshot.h"
#include "train/config/recipe.h"
#include "train/log/journal.h"

namespace lmsmith {

struct SaveRequest {
  Progress progress;
  bool best = false;
  bool checkpoint = false;
  bool last = false;  // no training follows, so nothing is gained by a copy
};

// Rank 0's. For each save, the other ranks take their own Snapshot.
class Saver {
 public:
  Saver(const RunFolder& folder, const Journal& journal, const Recipe& recipe, TrainStep& step, Snapshot& snapshot);

  // Waits for the save before it. Where the host has no room for a copy, it also waits for this one.
  void save(const SaveRequest& request);
  // Throws what a save that has ended threw.
  void check();

 private:
  void wait();
  void write(const SaveRequest& request, const ReadTensor& read) const;

  const RunFolder& folder_;
  const Journal& journal_;
  const Recipe& recipe_;
  TrainStep& step_;
  Snapshot& snapshot_;
  bool has_room_ = false;      // for the snapshot
  std::future<void> writing_;  // last, so that it is waited for before the rest goes
};

}  // namespace lmsmith
