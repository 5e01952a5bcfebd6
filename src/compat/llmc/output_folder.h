// llm.c's output folder: its checkpoints, and main.log.
#pragma once

#include <optional>

#include "compat/llmc/options.h"
#include "compat/llmc/outliers.h"
#include "formats/llmc_state.h"
#include "platform/process.h"
#include "train/loop/train_step.h"

namespace lmsmith::llmc {

// What an exact resume needs and llm.c's files have no place for. A checkpoint of llm.c's own has none.
struct Extra {
  int64_t data_tokens = 0;
  int64_t head_chunk = 0;
  StepCounters counters;
  OutlierWindow losses, norms;
};

struct Checkpoint {
  Model model;
  DType dtype = DType::f32;  // of the model's file
  LlmcState state;
  std::optional<Extra> extra;
};

// It warns of each damaged one that it passes over. If there are only damaged ones, that is an InputError.
std::optional<Checkpoint> newest_checkpoint(const fs::path& folder);

// Refuses a folder where the run would replace its -e file, or someone else's.
void check_output_folder(const Options& options);

class OutputFolder {
 public:
  // Keeps the log's lines from before `first_step`. Without -y, an earlier run's files move into a folder of their own.
  OutputFolder(const Options& options, int64_t first_step);

  void log(int64_t step, std::string_view line);
  // The checkpoint is whole or absent after any crash. Then it deletes those of its own that -nk and -nm no longer
  // keep.
  void save(const Checkpoint& checkpoint);

 private:
  int64_t take_over(int64_t first_step);  // returns the bytes of the log to keep
  fs::path set_aside(const std::vector<fs::path>& files) const;
  void prune(int64_t newest);

  const Options& options_;
  fs::path folder_;
  os::FolderLock lock_;
  os::LogFile log_;
};

}  // namespace lmsmith::llmc
