// Gives every buffer its place, so that a program's memory is known before any is taken.
#pragma once

#include <array>

#include "ir/program.h"
#include "passes/target.h"

namespace lmsmith {

constexpr int64_t kBufferAlignment = 256;

struct MemoryPlan {
  std::vector<int64_t> offsets;  // of each buffer, in the arena of its space; -1 for a temporary that no op uses
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  std::array<int64_t, 5> device_bytes_for{};  // by Purpose; scratch counts as activations

  int64_t bytes_for(Purpose purpose) const { return device_bytes_for.at(static_cast<size_t>(purpose)); }
};

// Gives each op the scratch that the target wants for it. Temporaries share memory where their lives do not meet;
// one lives from the first op that names it to the last.
MemoryPlan plan_memory(Program& program, const Target& target);

}  // namespace lmsmith
