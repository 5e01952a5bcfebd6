#include "train/plan/step_program.h"

#include <cmath>
#include <cstddef>

#include "core/fail.h"
#include "ops/adapter.h"
#include "ops/objective.h"
#include "optim/shares.h"
#include "passes/adapters.h"
#include "passes/fold_mixes.h"
#include "passes/fp8.h"
#include "passes/fuse.h"
#include "passes/weight_gradients.h"
#include "passes/weight_shards.h"
#include "train/plan/micro_batches.h"
#include "train/plan/offload.h"

namespace lmsmith {
namespace {

Pass training_pass(const StepLayout& layout, const BatchTensors& batch = {}, bool accumulate = false) {
  return {.mode = Mode::train,
          .batch = batch,
          .step = layout.input,
          .result = layout.result,
          .accumulate = accumulate,
          .dropout = layout.config.dropout,
          .seed = layout.config.seed};
}

// Whether the target has a kernel for a square layer of that many rows, with its thin product.
bool folds_thin_products(const StepConfig& config, int64_t rows, const Target& target) {
  const auto matrix = [&](int64_t height, int64_t cols) {
    return Tensor{.buffer = 0, .dtype = storage_type(config.precision), .rows = height, .cols = cols};
  };
  const int64_t width = config.model.width;
  const Tensor x = matrix(rows, width);
  return target.offers(Matmul{.a = x,
                              .b = matrix(width, width),
                              .out = x,
                              .transpose_b = true,
                              .residual = x,
                              .thin = {matrix(rows, config.lora.rank), matrix(width, config.lora.rank), true}});
}

// See ops/adapter.h. Weights in NF4 or FP8 are copied anyway, and dropout has to come between a pair and its input.
bool merging_pays(const StepConfig& config, const Strategy& strategy, const Target& target) {
  if (!config.lora || config.lora.dropout > 0) return false;
  if (config.precision == Precision::fp8) return true;
  if (!target.offers(MergeWeight{})) return false;
  const int64_t rows = config.packs() ? std::min<int64_t>(strategy.micro_tokens,
                                                          std::llround(config.tokens_a_step()) / config.sharing.ranks)
                                      : strategy.micro_batch * config.seq;
  return config.lora.nf4 || rows >= config.model.width * (folds_thin_products(config, rows, target) ? 16 : 1);
}

Ops record_micro_batch(Program& program, const StepLayout& layout, const Target& target, const BatchTensors& batch,
                       bool accumulate) {
  Recorder r(program, layout.parameters, training_pass(layout, batch, accumulate && layout.config.sharing.zero < 2));
  const Tensor loss_sum = layout.result.slice(offsetof(StepResult, loss_sum) / sizeof(float), 1);
  const Objective next_token;
  const Dpo dpo(layout.config.dpo_beta, layout.rewards);
  const Head head = forward(r, layout.config.model);
  fold_mixes(r, target);
  (layout.rewards ? dpo : next_token).minimise(r, head, layout.strategy.head_chunk, {loss_sum, accumulate});
  return r.finish();
}

void record_training(Program& program, StepLayout& layout, const Target& target, const Shares& shares) {
  const Sharing& sharing = layout.config.sharing;
  StepRoutines& routines = layout.routines;
  // The largest first, so that the others share its tables.
  for (auto pass = routines.passes.rbegin(); pass != routines.passes.rend(); ++pass) {
    const bool later = pass->role.accumulates;
    pass->routine = program.add_routine(later ? "later micro-batch" : kFirstPassName,
                                        record_micro_batch(program, layout, target, pass->batch, later));
    program.routines.back().accumulates = later;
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

// A pass of a validation is as large as one of training.
void record_validation(Program& program, StepLayout& layout, bool sketch) {
  const StepConfig& config = layout.config;
  const Strategy& strategy = layout.strategy;
  const std::vector<Extent>& examples = config.workload.held_out;
  ScoringShape shape{strategy.micro_batch, config.seq};
  if (!examples.empty()) {
    const int64_t rows = config.packs() ? strategy.micro_tokens : strategy.micro_batch * config.seq;
    shape = {2 * ceil_div(rows * std::ssize(examples), total_of(examples).rows), config.seq, examples, rows};
  } else if (config.packs()) {
    return;
  }
  layout.scoring = record_scoring(program, layout.parameters, config.model, shape, strategy.head_chunk, sketch);
}

// A few long examples must not decide how all the others are computed.
void recompute_passes(Program& program, const StepLayout& layout) {
  for (const PassRoutine& pass : layout.routines.passes) {
    const bool oversize = layout.config.packs() && pass.batch.rows() > layout.strategy.micro_tokens;
    recompute(program, program.routines[pass.routine].ops, oversize ? Recompute::full : layout.strategy.recompute,
              oversize ? 0 : layout.strategy.kept_bytes);
  }
}

void group_passes(Program& program, const StepLayout& layout, const Target& target) {
  std::vector<int> passes;
  for (const PassRoutine& pass : layout.routines.passes) {
    group_weight_gradients(program.routines[pass.routine].ops, target);
    passes.push_back(pass.routine);
  }
  // Several ranks take the norm of their gradients' sum.
  if (layout.config.sharing.ranks == 1) measure_in_groups(program, layout.parameters, passes, layout.routines.clip);
}

void add_collectives(Program& program, StepLayout& layout, const Shares& shares) {
  const auto ops = [&](int routine) -> Ops& { return program.routines[routine].ops; };
  const Parameters& parameters = layout.parameters;
  const StepRoutines& routines = layout.routines;
  const int zero = layout.config.sharing.zero;
  for (const PassRoutine& pass : routines.passes) {
    if (zero >= 2) {
      scatter_gradients(program, ops(pass.routine), parameters, shares, pass.role.accumulates);
    } else if (pass.role.sums) {
      sum_gradients(ops(pass.routine), parameters, zero == 1 ? &shares : nullptr,
                    layout.strategy.offload >= Offload::gradients);
    }
  }
  sum_norm_and_loss(ops(routines.clip), parameters, shares);
  if (routines.rescale >= 0) agree_on_scales(ops(routines.rescale));
  if (zero == 0) return;
  layout.shared_out = keep_share(program, ops(routines.update), parameters, shares.own());
  if (zero == 3) {
    WeightShards shards = shard_weights(program, parameters, shares, routines.update);
    layout.shared_out.merge(shards.buffers);
    layout.stand_ins = std::move(shards.stand_ins);
  } else if (layout.streams_weights()) {
    std::ranges::move(gather_weights_by_bucket(parameters, shares), std::back_inserter(ops(routines.update)));
  } else {
    gather_weights(program, ops(routines.update), parameters, shares);
  }
}

}  // namespace

Parameters StepConfig::parameters() const {
  return lora ? with_adapters(model, lora) : Parameters(parameters_of(model).list(), frozen);
}

double StepConfig::mean_length() const {
  if (!packs()) return static_cast<double>(seq);
  return static_cast<double>(total_of(workload.sample).rows) / static_cast<double>(workload.sample.size());
}

int64_t StepLayout::passes() const {
  double count = 0;
  for (const PassRoutine& pass : routines.passes) count += pass.per_step;
  return std::llround(count);
}

const PassRoutine& StepLayout::pass_for(const PassRole& role, const Extent& extent) const {
  for (const PassRoutine& pass : routines.passes) {
    if (pass.role == role && extent_of(pass.batch).holds(extent)) return pass;
  }
  fail("the step has no routine for a micro-batch of {} tokens", extent.rows);
}

StepProgram build_step_program(const StepConfig& config, const Strategy& strategy, const Target& target, bool sketch) {
  StepProgram step{.layout = {.config = config, .strategy = strategy, .parameters = config.parameters()},
                   .program = {.precision = config.precision}};
  StepLayout& layout = step.layout;
  Program& program = step.program;
  const bool packed = config.optimizer.kind == OptimizerKind::sr4w;
  layout.parameters.allocate(program, true, packed ? std::optional(config.seed) : std::nullopt);
  layout.input = program.allocate_struct<StepInput>();
  layout.result = program.allocate_struct(StepResult{.loss_scale = first_loss_scale(config.precision)});
  if (config.dpo_beta > 0) layout.rewards = program.allocate(2, 1, DType::f32, Purpose::state);
  choose_passes(program, layout, target, sketch);
  layout.parameters.merges_adapters = merging_pays(config, strategy, target);

  const Shares shares = share_out(layout.parameters, config.optimizer, config.sharing.rank, config.sharing.ranks);
  record_training(program, layout, target, shares);
  record_validation(program, layout, sketch);
  if (config.sample_capacity > 0) {
    layout.decoding = record_decoding(program, layout.parameters, config.model, {.capacity = config.sample_capacity});
  }

  if (config.precision == Precision::fp8) {
    const Fp8Scaling scaling =
        use_fp8(program, layout.parameters,
                layout.passes() > 1 && strategy.recompute == Recompute::none && !layout.streams_weights());
    layout.routines.rescale = scaling.rescale;
    layout.carried.push_back({kFp8ScalesName, scaling.scales});
  }
  for (const Op& op : program.routines[layout.routines.passes.back().routine].ops)
    step.slow_paths.insert(target.why_slow(op, config.precision));
  step.slow_paths.erase("");
  fuse(program, target);
  recompute_passes(program, layout);
  group_passes(program, layout, target);
  merge_weights(program, layout.parameters, config.sharing.zero == 3);
  if (config.sharing.ranks > 1) add_collectives(program, layout, shares);
  if (config.sharing.zero < 3) copy_trained_rows(program.routines[layout.routines.update].ops, layout.parameters);
  offload(program, layout);
  step.memory = plan_memory(program, target);
  step.graph_bytes = target.graph_bytes(program);
  return step;
}

}  // namespace lmsmith
