// All that comes before a run's first step: finding what the folder holds, checking that the options still mean the
// same run, and planning it. Nothing here writes.
#pragma once

#include "train/checkpoint/checkpoint.h"
#include "train/config/saved_settings.h"

namespace lmsmith {

struct Launch {
  Device device;  // no back end, when planning for another machine with no GPU here
  Recipe recipe;
  SavedSettings settings;
  Progress progress;
  fs::path checkpoint;  // to go on from; empty for a new run
  Budget budget;
  std::optional<StepProgram> program;  // absent if there is nothing left to do
};

// A change to the mathematics of the run in `given.out` is an InputError that names it. A dry run plans for rank 0 of
// any number, even if the run has finished; with --device cuda and a memory limit, it plans for another machine.
Launch prepare_launch(TrainOptions given, dist::Ranks& ranks, bool dry = false);

// What `train` prints first.
std::string describe_launch(const Launch& launch);

}  // namespace lmsmith
