// A run's record, a line at a time: metrics.jsonl, samples.jsonl and, if asked, TensorBoard's events.
#pragma once

#include <memory>

#include "platform/process.h"
#include "train/log/tensorboard.h"

namespace lmsmith {

constexpr const char* kMetricsName = "metrics.jsonl";
constexpr const char* kSamplesName = "samples.jsonl";

// Whether the file holds nothing but a MetricsLog's lines, of which a crash may have cut the last.
bool is_metrics_log(const fs::path& file);

class MetricsLog {
 public:
  // Keeps the lines up to step `done`, and drops those that a stopped run wrote past its checkpoint. Samples quote
  // the data, so they get no permission that `readers` lacks.
  MetricsLog(const fs::path& run, int64_t done, bool tensorboard, fs::perms readers);

  void add(const StepMetrics& metrics);
  void add_sample(int64_t step, std::string_view prompt, std::string_view text);
  // Safe on another thread. A checkpoint must never be on the disk before the lines that lead up to it.
  void sync() const { metrics_.sync(); }

 private:
  os::LogFile metrics_;
  os::LogFile samples_;
  std::unique_ptr<TensorBoardWriter> events_;
};

}  // namespace lmsmith
