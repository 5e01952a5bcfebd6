// All that comes before a run's first step: finding what the folder holds, checking that the options still mean the
// same run, and planning it. Nothing here writes.
#pragma once

#include "train/checkpoint/checkpoint.h"
#include "train/config/recipe.h"

namespace lmsmith {

struct Launch {
  Device device;  // no back end, when planning for another machine with no GPU here
  Recipe recipe;
  Progress progress;
  fs::path checkpoint;  // to go on from; empty for a new run
  Budget budget;
  std::optional<StepProgram> program;  // absent if there is nothing left to do
};

// A change to the mathematics of the run in `options.out` is an InputError that names it.
Launch prepare_launch(const TrainOptions& options, dist::Ranks& ranks);

// The same, for rank 0 of any number, and it also plans a finished run. With --device cuda and a memory limit it plans
// for another machine.
Launch prepare_dry_run(const TrainOptions& options);

// What `train` prints first.
std::string describe_launch(const Launch& launch);

}  // namespace lmsmith
