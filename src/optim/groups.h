// Which parameters are trained how, and the runs of memory that one update op can take.
#pragma once

#include "ops/update.h"
#include "optim/optimizer.h"

namespace lmsmith {

// Muon takes the blocks' matrices; AdamW takes everything else. Vectors and low-rank pairs do not decay.
struct Training {
  bool muon = false;
  float rate_scale = 1;
  float weight_decay = 0;

  bool operator==(const Training&) const = default;
};

Training training_of(const Parameter& parameter, const OptimizerConfig& config);

// Parameters that are neighbours in the flat buffers and are trained alike.
struct Group {
  Training training;
  std::vector<const Parameter*> members;

  int64_t first() const { return members.front()->offset; }
  int64_t size() const { return members.back()->offset + members.back()->padded_size() - first(); }
};

std::vector<Group> groups_of(const Parameters& parameters, const OptimizerConfig& config);

// The weights at elements [first, first + rows * cols) of the flat buffers.
Descent descent_of(const Recorder& recorder, const Training& training, int64_t first, int64_t rows, int64_t cols);

// An f32 for each of the group's elements, listed in `states` parameter by parameter.
Tensor allocate_state(Recorder& recorder, const Group& group, const char* name, std::vector<OptimizerState>& states);

}  // namespace lmsmith
