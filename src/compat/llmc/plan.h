// All that a run reads and decides before it takes the device's memory or writes a file.
#pragma once

#include <optional>

#include "compat/llmc/loader.h"
#include "compat/llmc/output_folder.h"
#include "data/multiple_choice.h"
#include "optim/schedule.h"

namespace lmsmith::llmc {

// Bad settings and bad files are InputErrors from the constructor.
struct Plan {
  Plan(const Options& options, dist::Ranks& processes);

  Checkpoint start;  // a new run's has step 0 and no state
  // Whose data the processes read. A checkpoint of several ranks keeps their number, and with it their order of data.
  int64_t ranks;
  int64_t step_tokens;
  Blocks train, validation;
  int64_t validation_batches;
  Schedule schedule;
  std::vector<ChoiceItem> hellaswag;  // empty without -h
  Tokenizer tokenizer;                // for samples
  Device device;
};

}  // namespace lmsmith::llmc
