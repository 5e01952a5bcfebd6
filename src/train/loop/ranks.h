// What a run on several ranks adds: starting them, and having them agree on what they compute and how.
#pragma once

#include "dist/ranks.h"
#include "train/config/saved_settings.h"

namespace lmsmith {

// The number of ranks that these options and this process's launcher make.
int rank_count_of(const TrainOptions& options);

// Acts on --gpus, given now or kept by the run, as `dist::start_local_ranks` does. Under a launcher it does nothing.
std::optional<int> start_ranks(const TrainOptions& options);

// Meets the other ranks, if there are any, and runs `body`.
void run_on_ranks(const TrainOptions& options, const std::function<void(dist::Ranks&)>& body);

// A rank that would compute something else than rank 0 is an InputError that names the setting.
void compare_recipes(dist::Ranks& ranks, const Recipe& recipe, const SavedSettings& saved, int64_t steps_done);

// Ranks must take the same passes, so all use the savings that any of them needs.
StepProgram agree_on_plan(dist::Ranks& ranks, StepProgram own, const Target& target);

}  // namespace lmsmith
