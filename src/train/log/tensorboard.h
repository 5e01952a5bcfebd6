// Event files for TensorBoard.
#pragma once

#include <chrono>
#include <fstream>
#include <string_view>

#include "lmsmith/train.h"
#include "platform/file.h"

namespace lmsmith {

// The events repeat metrics.jsonl, so a write that fails is a warning and never ends a run.
class TensorBoardWriter {
 public:
  // Starts a new file in `folder`. TensorBoard drops what earlier files hold from `first_step` on, as a resume must.
  TensorBoardWriter(const fs::path& folder, int64_t first_step);

  const fs::path& path() const { return path_; }

  void add(const StepMetrics& metrics);
  void add_sample(int64_t step, std::string_view text);

 private:
  void add_event(int64_t step, std::string_view fields);

  fs::path path_;
  std::ofstream file_;
  std::chrono::steady_clock::time_point flushed_;
  bool failed_ = false;
};

}  // namespace lmsmith
