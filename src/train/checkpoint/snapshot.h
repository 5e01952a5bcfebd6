// A copy of a step's weights and carried tensors in the host's memory, which ranks that share them out put together.
#pragma once

#include <map>

#include "dist/ranks.h"
#include "train/checkpoint/checkpoint.h"

namespace lmsmith {

class Snapshot {
 public:
  Snapshot(TrainStep& step, dist::Ranks& ranks);

  int64_t bytes() const;  // that a copy takes, where nothing is shared out
  // Takes the memory ahead of the first copy. Safe on another thread.
  void reserve();

  // All ranks call it, and rank 0 gets the copy.
  void take(bool with_carried);
  // From the copy, until the next is taken.
  ReadTensor reader() const;

 private:
  void gather(int32_t id, std::vector<std::byte>& copy);

  TrainStep& step_;
  dist::Ranks& ranks_;
  std::map<int32_t, std::vector<std::byte>> copies_;  // by buffer
};

// The master weights, through `read`. A frozen parameter has none, and gets back from `start`, the source that it was
// loaded from, the bits that its working type dropped.
WeightSource weights_from(const Parameters& parameters, ReadTensor read, WeightSource start = {});

}  // namespace lmsmith
