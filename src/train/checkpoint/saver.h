// Saves a run while it goes on: the weights and the optimizer's state are copied to rank 0's host, from all the ranks
// that they are sharded over, and another thread writes the copy.
#pragma once

#include <future>
#include <map>

#include "dist/ranks.h"
#include "train/checkpoint/checkpoint.h"

namespace lmsmith {

class Saver {
 public:
  // Unless it may use the `background`, and the host has the memory for a copy, it reads the device as it writes.
  Saver(TrainStep& step, dist::Ranks& ranks, bool background);

  // All ranks call it, and rank 0 runs `write`. It waits for the save before it, and for this one if that is the last.
  void save(const SaveRequest& request, const std::function<void(const ReadTensor&)>& write);
  // Throws what a save that has ended threw.
  void check();

 private:
  void gather(int32_t id, std::vector<std::byte>& copy);

  TrainStep& step_;
  dist::Ranks& ranks_;
  bool background_;
  std::map<int32_t, std::vector<std::byte>> copies_;  // by buffer
  std::future<void> writing_;                         // last, so that it is waited for before the rest goes
};

// The master weights, through `read`. A frozen parameter has none, and gets back from `start`, the source that it was
// loaded from, the bits that its working type dropped.
WeightSource weights_from(const Parameters& parameters, ReadTensor read, WeightSource start = {});

}  // namespace lmsmith
