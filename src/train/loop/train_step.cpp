#include "train/loop/train_step.h"

#include <algorithm>

#include "passes/fp8.h"
#include "train/plan/micro_batches.h"

namespace lmsmith {

StepRequest request_from(const TrainLoader& loader, int64_t step, int64_t batch) {
  const int64_t first = step * batch;
  StepRequest request{
      .step = step,
      .examples = loader.extents(first, batch),
      .fill = [&loader, first](int64_t at, int64_t count, Batch& pass) { loader.fill(first + at, count, pass); },
      .meanwhile = [&loader, first, batch] { loader.prefetch(first + batch, batch); }};
  request.counted_tokens = total_of(request.examples).counted;
  return request;
}

// NCCL wants all ranks of a collective to launch graphs that were captured together, or else none.
RunOptions run_options_for(const StepLayout& layout, RunOptions wanted) {
  wanted.graph = wanted.graph && layout.stand_ins.empty();
  return wanted;
}

TrainStep::TrainStep(Backend& backend, StepProgram program, const RunOptions& options)
    : layout_(std::move(program.layout)),
      executable_(backend, std::move(program.program), std::move(program.memory), run_options_for(layout_, options)),
      scorer_(executable_, layout_.scoring),
      decoder_(executable_, layout_.decoding),
      counters_{.loss_scale = first_loss_scale(layout_.config.precision)} {
  for (const PassRoutine& pass : layout_.routines.passes) batches_.emplace_back(pass.batch);
}

void TrainStep::load(const WeightSource& weights) {
  executable_.load(layout_.parameters, weights);
  if (!layout_.config.frozen.empty()) frozen_source_ = weights;
}

void TrainStep::set_counters(const StepCounters& counters) {
  counters_ = counters;
  const StepResult result{.loss_scale = counters.loss_scale, .steps_at_scale = counters.steps_at_scale};
  executable_.upload(layout_.result, &result);
}

StepOutcome TrainStep::run(const StepRequest& request) {
  return run_with(request, [&](int routine) { executable_.run(routine); });
}

StepOutcome TrainStep::run_timed(const StepRequest& request, const OnRoutine& on_routine) {
  return run_with(request, [&](int routine) {
    on_routine(executable_.program().routines[routine], executable_.run_timed(routine));
  });
}

StepOutcome TrainStep::run_with(const StepRequest& request, const std::function<void(int routine)>& launch) {
  const StepConfig& config = layout_.config;
  const auto counted =
      static_cast<double>(layout_.rewards ? config.batch : std::max<int64_t>(request.counted_tokens, 1));
  StepInput input = optimizer_input(config.optimizer, request.rate, counters_.updates);
  input.inverse_tokens = static_cast<float>(1 / counted);
  input.step = static_cast<uint32_t>(request.step);
  executable_.upload(layout_.input, &input);

  const StepRoutines& routines = layout_.routines;
  for (const MicroBatch& micro_batch : divide_step(config, layout_.strategy, request.examples)) {
    const PassRoutine& pass = layout_.pass_for(micro_batch.role, micro_batch.extent);
    Batch& batch = batches_[&pass - routines.passes.data()];
    batch.clear();
    for (const Range& examples : micro_batch.examples) {
      batch.number_from(examples.first * std::max<int64_t>(config.workload.largest.sequences, 1));
      request.fill(examples.first, examples.size(), batch);
    }
    executable_.upload(pass.batch.buffer, batch.finish());
    if (routines.rescale >= 0 && !counters_.fp8_calibrated) calibrate_fp8(pass.routine);
    launch(pass.routine);
  }
  launch(routines.clip);
  if (request.meanwhile) request.meanwhile();

  StepResult result;
  executable_.download(layout_.result, &result);
  StepOutcome outcome{
      .loss = static_cast<float>(result.loss_sum / counted), .grad_norm = result.grad_norm, .finite = result.skip == 0};
  if (layout_.rewards) executable_.download(layout_.rewards, outcome.rewards.data());
  outcome.updated = outcome.finite && !(request.veto && request.veto(outcome));
  if (outcome.updated) launch(routines.update);
  if (routines.rescale >= 0) launch(routines.rescale);
  counters_.updates += outcome.updated ? 1 : 0;
  counters_.loss_scale = result.loss_scale;
  counters_.steps_at_scale = result.steps_at_scale;
  return outcome;
}

// On the micro-batch that has just been uploaded.
void TrainStep::calibrate_fp8(int first_pass) {
  for (int round = 0; round < kFp8CalibrationRounds; ++round) {
    executable_.run(first_pass);
    executable_.run(layout_.routines.rescale);
  }
  counters_.fp8_calibrated = true;
}

}  // namespace lmsmith
