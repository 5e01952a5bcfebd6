#include "train/plan/step_program.h"

#include <cstddef>

#include "ops/objective.h"
#include "optim/shares.h"
#include "passes/fp8.h"
#include "passes/fuse.h"

namespace lmsmith {
namespace {

Pass training_pass(const StepLayout& layout, bool accumulate = false) {
  return {.mode = Mode::train,
          .batch = layout.batch,
          .step = layout.input,
          .result = layout.result,
          .accumulate = accumulate,
          .dropout = layout.config.dropout,
          .seed = layout.config.seed};
}

Ops record_micro_batch(Program& program, const StepLayout& layout, bool accumulate) {
  Recorder r(program, layout.parameters, training_pass(layout, accumulate && layout.config.sharing.zero < 2));
  const Tensor loss_sum = layout.result.slice(offsetof(StepResult, loss_sum) / sizeof(float), 1);
  Objective().minimise(r, forward(r, layout.config.model), layout.strategy.head_chunk, {loss_sum, accumulate});
  return r.finish();
}

void record_training(Program& program, StepLayout& layout, const Shares& shares) {
  const Sharing& sharing = layout.config.sharing;
  StepRoutines& routines = layout.routines;
  routines.first_pass = program.add_routine(kFirstPassName, record_micro_batch(program, layout, false));
  if (layout.passes() > 1) {
    routines.later_pass = program.add_routine("later micro-batch", record_micro_batch(program, layout, true));
  }
  if (layout.passes() > 2 && sharing.ranks > 1 && sharing.zero < 2) {
    routines.middle_pass = program.add_routine("middle micro-batch", record_micro_batch(program, layout, true));
  }

  Recorder clip(program, layout.parameters, training_pass(layout));
  record_clip(clip, layout.config.optimizer);
  routines.clip = program.add_routine("clip", clip.finish());

  Pass updating = training_pass(layout);
  if (sharing.zero > 0) updating.owned = shares.own();
  Recorder update(program, layout.parameters, updating);
  for (const OptimizerState& state : record_update(update, layout.config.optimizer)) {
    layout.carried.push_back({state.name, state.tensor});
  }
  routines.update = program.add_routine("update", update.finish());
}

void add_collectives(Program& program, StepLayout& layout, const Shares& shares) {
  const auto ops = [&](int routine) -> Ops& { return program.routines[routine].ops; };
  const Parameters& parameters = layout.parameters;
  const StepRoutines& routines = layout.routines;
  const int zero = layout.config.sharing.zero;
  const bool several = routines.later_pass >= 0;
  if (zero < 2) {
    sum_gradients(ops(several ? routines.later_pass : routines.first_pass), parameters, zero == 1 ? &shares : nullptr);
  } else {
    scatter_gradients(program, ops(routines.first_pass), parameters, shares, false);
    if (several) scatter_gradients(program, ops(routines.later_pass), parameters, shares, true);
  }
  sum_norm_and_loss(ops(routines.clip), parameters, shares);
  if (routines.rescale >= 0) agree_on_scales(ops(routines.rescale));
  if (zero == 0) return;
  layout.shared_out = keep_share(program, ops(routines.update), parameters, shares.own());
  gather_weights(program, ops(routines.update), parameters, shares);
}

// A GPU's kernels reach pinned memory directly, and the update touches each of these bytes once a step.
void offload(Program& program, const Parameters& parameters, Offload level) {
  if (level == Offload::none) return;
  for (Buffer& buffer : program.buffers) {
    if (buffer.purpose == Purpose::optimizer) buffer.space = Space::host;
  }
  if (level == Offload::all && parameters.master != parameters.working) {
    program.buffers[parameters.master.buffer].space = Space::host;
  }
}

}  // namespace

StepProgram build_step_program(const StepConfig& config, const Strategy& strategy, const Target& target) {
  StepProgram step{.layout = {.config = config,
                              .strategy = strategy,
                              .parameters = Parameters(parameters_of(config.model).list(), config.frozen)},
                   .program = {.precision = config.precision}};
  StepLayout& layout = step.layout;
  Program& program = step.program;
  const bool packed = config.optimizer.kind == OptimizerKind::sr4w;
  layout.parameters.allocate(program, true, packed ? std::optional(config.seed) : std::nullopt);
  layout.input = program.allocate_struct<StepInput>();
  layout.result = program.allocate_struct(StepResult{.loss_scale = first_loss_scale(config.precision)});
  layout.batch = BatchTensors::allocate(program, strategy.micro_batch, config.seq);

  const Shares shares = share_out(layout.parameters, config.optimizer, config.sharing.rank, config.sharing.ranks);
  record_training(program, layout, shares);
  layout.scoring = record_scoring(program, layout.parameters, config.model, layout.batch, strategy.head_chunk);
  if (config.sample_capacity > 0) {
    layout.decoding = record_decoding(program, layout.parameters, config.model, config.sample_capacity, 1);
  }

  if (config.precision == Precision::fp8) {
    const Fp8Scaling scaling =
        use_fp8(program, layout.parameters, layout.passes() > 1 && strategy.recompute == Recompute::none);
    layout.routines.rescale = scaling.rescale;
    layout.carried.push_back({kFp8ScalesName, scaling.scales});
  }
  fuse(program, target);
  recompute(program, strategy.recompute);
  if (config.sharing.ranks > 1) add_collectives(program, layout, shares);
  offload(program, layout.parameters, strategy.offload);
  step.memory = plan_memory(program, target);
  return step;
}

}  // namespace lmsmith
