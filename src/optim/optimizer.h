// Optimizers: the state that each keeps, and the ops that apply it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/recorder.h"
#include "ir/step_state.h"

namespace lmsmith {

enum class OptimizerKind : uint8_t { adamw, muon, sr4, sr4w };

const char* name_of(OptimizerKind kind);
OptimizerKind parse_optimizer(std::string_view name);

struct OptimizerConfig {
  OptimizerKind kind = OptimizerKind::adamw;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double epsilon = 1e-8;
  double weight_decay = 0;
  double clip = 1;  // 0 for none

  // Muon moves the blocks' matrices at the schedule's rate, and AdamW the rest at these multiples of it. An embedding's
  // is also multiplied by the spread of its initial values.
  double embedding_rate = 10;
  double head_rate = 0.2;
  double vector_rate = 0.2;
  int64_t momentum_warmup = 100;  // updates, over which Muon's momentum rises from 0.85 to 0.95
};

// The optimizer's share of a StepInput, for the update that follows `applied` earlier ones.
StepInput optimizer_input(const OptimizerConfig& config, double rate, int64_t applied);

// One piece of state, as a checkpoint holds it.
struct OptimizerState {
  std::string name;  // such as "blk.0.ffn_up.weight.first_moment"
  const Parameter* parameter;
  Tensor tensor;  // without padding
};

// Records the gradient's norm and the clipping, which leave the recorder's StepResult ready to read.
void record_clip(Recorder& recorder, const OptimizerConfig& config);

// Allocates the optimizer's state, which starts as zeros, and records the update.
std::vector<OptimizerState> record_update(Recorder& recorder, const OptimizerConfig& config);

}  // namespace lmsmith
