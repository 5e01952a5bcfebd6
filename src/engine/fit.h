// Choosing the fastest way to compute a step that fits the memory there is.
#pragma once

#include <optional>

#include "engine/step_program.h"

namespace lmsmith {

// What the user has fixed; the rest is chosen.
struct FitRequest {
  int64_t micro_batch = 0;
  int64_t head_chunk = 0;
  std::optional<Recompute> recompute;
  std::optional<Offload> offload;
  int64_t memory_limit = 0;
};

// The memory of a machine, this one or another.
struct Budget {
  bool gpu = false;
  int64_t device = 0;   // all that the process may take there
  int64_t reserve = 0;  // of that, what the driver, the libraries and the program itself take
  int64_t host = 0;     // for a GPU's offloading
  bool from_limit = false;

  static Budget of(const Backend& backend, int64_t memory_limit);
  static Budget of_assumed_gpu(int64_t memory_limit);
};

// What cannot fit is an InputError with the bytes needed, the bytes there are and the flags that would help.
StepProgram fit_step(const StepConfig& config, const FitRequest& request, const Budget& budget, const Target& target);

inline StepProgram fit_step(const StepConfig& config, const FitRequest& request, const Backend& backend) {
  return fit_step(config, request, Budget::of(backend, request.memory_limit), backend.target());
}

// The savings in use, such as "full recomputation".
std::vector<std::string> strategy_names(const StepLayout& layout);
// A few lines for the user.
std::string describe_plan(const StepProgram& step, const Budget& budget);

}  // namespace lmsmith
