#include "train/plan/footprint.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/units.h"

namespace lmsmith {
namespace {

// Loading and saving hold one parameter at a time on the host, in fp32.
int64_t staging_bytes(const StepProgram& step) {
  int64_t largest = 0;
  for (const Parameter& parameter : step.layout.parameters.list()) largest = std::max(largest, parameter.size());
  return largest * size_of(DType::f32);
}

}  // namespace

int64_t peak_bytes(const StepProgram& step, const Budget& budget) {
  if (budget.gpu) return budget.reserve + step.graph_bytes + step.memory.device_bytes;
  return budget.reserve + step.memory.device_bytes + step.memory.host_bytes + staging_bytes(step);
}

int64_t host_bytes_to_offload(const StepProgram& step) {
  return step.memory.host_bytes == 0 ? 0 : step.memory.host_bytes + staging_bytes(step);
}

bool fits(const StepProgram& step, const Budget& budget) {
  return peak_bytes(step, budget) <= budget.device && (!budget.gpu || host_bytes_to_offload(step) <= budget.host);
}

std::vector<std::string> strategy_names(const StepLayout& layout) {
  const Strategy& strategy = layout.strategy;
  std::vector<std::string> names;
  if (layout.passes() > 1) names.emplace_back("gradient accumulation");
  const auto chunked = [&](const PassRoutine& pass) {
    return pass.per_step > 0 && strategy.head_chunk < pass.batch.head_rows();
  };
  if (std::ranges::any_of(layout.routines.passes, chunked)) names.emplace_back("chunked head");
  if (strategy.recompute == Recompute::selective) names.emplace_back("selective recomputation");
  if (strategy.recompute == Recompute::full) names.emplace_back("full recomputation");
  if (strategy.offload != Offload::none) names.emplace_back("optimizer state offloaded to the host");
  if (strategy.offload >= Offload::master && layout.parameters.master != layout.parameters.working) {
    names.emplace_back("master weights offloaded to the host");
  }
  if (strategy.offload >= Offload::gradients) names.emplace_back("gradients streamed from the host");
  if (strategy.offload >= Offload::weights) names.emplace_back("weights streamed from the host");
  if (layout.config.sharing.zero >= 1) names.emplace_back("optimizer state sharded");
  if (layout.config.sharing.zero >= 2) names.emplace_back("gradients sharded");
  if (layout.config.sharing.zero >= 3) names.emplace_back("weights sharded");
  return names;
}

int64_t optimizer_bytes(const StepProgram& step) {
  int64_t bytes = 0;
  for (const Buffer& buffer : step.program.buffers) bytes += buffer.purpose == Purpose::optimizer ? buffer.bytes : 0;
  return bytes;
}

std::string describe_plan(const StepProgram& step, const Budget& budget) {
  const MemoryPlan& memory = step.memory;
  const StepLayout& layout = step.layout;
  const auto bytes = [&](Purpose purpose) { return format_bytes(memory.bytes_for(purpose)); };
  const int64_t peak = peak_bytes(step, budget);
  const int64_t rest = peak - memory.device_bytes - (budget.gpu ? 0 : memory.host_bytes);

  std::vector<std::string> plan = strategy_names(layout);
  const std::string passes = counted(layout.passes(), "micro-batch", "es");
  plan.insert(plan.begin(), layout.config.packs() ? fmt::format("examples packed into {} of up to {} tokens", passes,
                                                                layout.strategy.micro_tokens)
                                                  : fmt::format("{} of {}", passes, layout.strategy.micro_batch));
  if (layout.config.sharing.ranks > 1) plan.front() += fmt::format(" on each of {} ranks", layout.config.sharing.ranks);
  std::string slow;
  for (const std::string& why : step.slow_paths) slow += "slow       " + why + "\n";
  return fmt::format(
      "plan       {}\n{}"
      "memory     {} of {}{}\n"
      "           weights {}, gradients {}, optimizer {}, activations {}, {} reserve {}",
      fmt::join(plan, ", "), slow, format_bytes(peak), format_bytes(budget.device),
      memory.host_bytes > 0 ? fmt::format(", and {} on the host", format_bytes(memory.host_bytes)) : "",
      bytes(Purpose::weights), bytes(Purpose::gradients), bytes(Purpose::optimizer),
      format_bytes(memory.bytes_for(Purpose::activations) + memory.bytes_for(Purpose::state)),
      budget.assumed ? "assumed" : "measured", format_bytes(rest));
}

}  // namespace lmsmith
