// From the facts about a machine to what is wrong with it, and the remedies. Nothing here looks at the real machine.
#pragma once

#include "backends/machine.h"

namespace lmsmith {

struct Problem {
  enum class Effect : uint8_t {
    slower,  // or a feature is missing
    no_cpu,
    no_gpu,
  };

  Effect effect;
  std::string cause;
  std::string fix;
};

// A sound machine has none, with or without a GPU.
std::vector<Problem> diagnose(const Machine& machine);

// Whether a GPU is meant for this process, usable or not: it is not hidden, and its driver is installed.
bool expects_gpu(const Machine& machine);

// The problems that keep this build from using GPU number `index`, as one sentence each; empty if there are none.
std::string why_gpu_is_unusable(Machine machine, int index);

}  // namespace lmsmith
