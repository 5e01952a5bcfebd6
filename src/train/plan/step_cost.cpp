#include "train/plan/step_cost.h"

#include <algorithm>
#include <cmath>

namespace lmsmith {
namespace {

double seconds_of(const Program& program, int routine, const Rates& rates) {
  if (routine < 0) return 0;
  double seconds = 0;
  for (const Op& op : program.routines[routine].ops) {
    double moving = 0;
    for (const auto& tensors : {op.inputs(), op.outputs()}) {
      for (const Tensor& tensor : tensors) {
        const bool far = program.buffers[tensor.buffer].space == Space::host;
        moving += static_cast<double>(tensor.bytes()) / (far ? rates.host_bytes : rates.bytes);
      }
    }
    seconds += rates.op_seconds + std::hypot(op.flops() / rates.flops, moving);  // the two overlap, but not wholly
  }
  return seconds;
}

}  // namespace

Rates Rates::typical(bool gpu, Precision precision) {
  if (!gpu) return {.flops = 2e11, .bytes = 2e10, .host_bytes = 2e10, .op_seconds = 5e-6};
  const double flops = precision == Precision::fp32 ? 5e13 : (precision == Precision::tf32 ? 3e14 : 6e14);
  return {.flops = flops, .bytes = 2.5e12, .host_bytes = 4e10, .op_seconds = 5e-6};
}

Rates Rates::of(const Backend& backend, Precision precision) {
  const DeviceInfo& info = backend.info();
  const bool gpu = info.kind == DeviceKind::cuda;
  Rates rates = typical(gpu, precision);
  rates.flops = 0.6 * backend.peak_flops(precision);
  // A GPU's memory is roughly as fast as its matrix units can use at 400 operations a byte.
  rates.bytes = gpu ? std::max(backend.peak_flops(info.fastest) / 400, 2e11) : 1e10 * std::sqrt(info.threads);
  rates.host_bytes = gpu ? 1e10 : rates.bytes;
  return rates;
}

double expected_seconds(const StepProgram& step, const Rates& rates) {
  const StepRoutines& routines = step.layout.routines;
  const auto once = [&](int routine) { return seconds_of(step.program, routine, rates); };
  return once(routines.first_pass) + static_cast<double>(step.layout.passes() - 1) * once(routines.later_pass) +
         once(routines.clip) + once(routines.update) + once(routines.rescale);
}

double training_flops_per_token(const StepConfig& config) {
  const Strategy plain{.head_chunk = config.seq};
  const StepProgram step = build_step_program(
      {.model = config.model, .seq = config.seq, .batch = 1, .frozen = config.frozen}, plain, Target());
  double flops = 0;
  for (const Op& op : step.program.routines[step.layout.routines.first_pass].ops) flops += op.flops();
  return flops / static_cast<double>(config.seq);
}

double ideal_seconds(const StepConfig& config, const Backend& backend) {
  return training_flops_per_token(config) * static_cast<double>(config.batch * config.seq) /
         (config.sharing.ranks * backend.peak_flops(config.precision));
}

}  // namespace lmsmith
