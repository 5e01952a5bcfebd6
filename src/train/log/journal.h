// A run's record, a line at a time: metrics.jsonl, samples.jsonl and, if asked, TensorBoard's events.
#pragma once

#include <memory>

#include "platform/process.h"
#include "train/log/tensorboard.h"

namespace lmsmith {

class Journal {
 public:
  // Keeps the lines up to step `done`, and drops those that a stopped run wrote past its checkpoint.
  Journal(const fs::path& run, int64_t done, bool tensorboard);

  void add(const StepMetrics& metrics);
  void add_sample(int64_t step, std::string_view text);
  // Safe on another thread. A checkpoint must never be on the disk before the lines that lead up to it.
  void sync() const { metrics_.sync(); }

 private:
  os::LogFile metrics_;
  os::LogFile samples_;
  std::unique_ptr<TensorBoardWriter> events_;
};

}  // namespace lmsmith
