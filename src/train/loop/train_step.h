// A model and its optimizer on a device, moved one step at a time.
#pragma once

#include <array>
#include <functional>

#include "train/plan/step_program.h"

namespace lmsmith {

struct StepOutcome {
  float loss = 0;       // mean nats per counted token or preference pair, before the update
  float grad_norm = 0;  // before clipping
  bool finite = true;   // if not, the weights were left alone
  bool updated = true;
  std::array<float, 2> rewards{};  // under DPO, the sums of the margins and of the wins of this rank's pairs
};

struct StepRequest {
  int64_t step = 0;  // from 0
  double rate = 0;
  int64_t counted_tokens = 0;    // of the whole step: the targets that are not kNoTarget
  std::vector<Extent> examples;  // all of the step's; it may be empty unless the config packs
  // Adds `count` of the step's examples to the batch, from number `first` of the step on. Unless they are packed, it
  // is called in order.
  std::function<void(int64_t first, int64_t count, Batch& batch)> fill;
  // Optional. It is called once all the micro-batches are under way, when the host would otherwise only wait.
  std::function<void()> meanwhile;
  // Optional. It sees a finite step's loss and norm, and returns true to leave the weights alone.
  std::function<bool(const StepOutcome&)> veto;

  // Without padding.
  int64_t tokens(const StepConfig& config) const {
    return examples.empty() ? config.batch * config.seq : total_of(examples).rows;
  }
};

// For that step of a run. The loader must outlive it.
StepRequest request_from(const TrainLoader& loader, int64_t step, int64_t batch);

// The scalars that one step hands to the next.
struct StepCounters {
  int64_t updates = 0;  // applied so far
  float loss_scale = 1;
  int32_t steps_at_scale = 0;
  bool fp8_calibrated = false;
};

class TrainStep {
 public:
  // The back end must outlive it. The weights are zeros until they are loaded.
  TrainStep(Backend& backend, StepProgram program, const RunOptions& options = {});
  TrainStep(const TrainStep&) = delete;
  TrainStep& operator=(const TrainStep&) = delete;
  ~TrainStep() = default;

  const StepLayout& layout() const { return layout_; }
  const Parameters& parameters() const { return layout_.parameters; }
  // For reading and writing `layout().carried`, which is the optimizer's state.
  Executable& executable() { return executable_; }

  void load(const WeightSource& weights);
  // What was loaded, if some parameter is frozen: only that source has all of its bits.
  const WeightSource& frozen_source() const { return frozen_source_; }
  const StepCounters& counters() const { return counters_; }
  void set_counters(const StepCounters& counters);

  // It waits once, for the gradient's norm. The update may still be running when it returns, which gives the host the
  // time to prepare the next step.
  StepOutcome run(const StepRequest& request);
  // The same, op by op; `on_routine` gets the seconds of each op of each routine that ran.
  using OnRoutine = std::function<void(const Routine&, const std::vector<double>& seconds)>;
  StepOutcome run_timed(const StepRequest& request, const OnRoutine& on_routine);

  // Both use the weights where they lie. The scorer takes a micro-batch; the decoder needs a `sample_capacity`.
  Scorer& scorer() { return scorer_; }
  Decoder& decoder() { return decoder_; }

 private:
  StepOutcome run_with(const StepRequest& request, const std::function<void(int routine)>& launch);
  void calibrate_fp8(int first_pass);

  StepLayout layout_;
  Executable executable_;
  Scorer scorer_;
  Decoder decoder_;
  StepCounters counters_;
  std::vector<Batch> batches_;  // one for each routine of a pass
  WeightSource frozen_source_;
};

// Without graphs, where ranks may run different routines together: see train/loop/lockstep.h.
RunOptions run_options_for(const StepLayout& layout, RunOptions wanted);

}  // namespace lmsmith
