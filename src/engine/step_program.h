// The program of a training step: its routines, recorded, rewritten by the passes and given their memory.
#pragma once

#include "core/portable.h"
#include "engine/decoder.h"
#include "engine/scorer.h"
#include "ops/passes/recompute.h"
#include "optim/optimizer.h"

namespace lmsmith {

// What a step computes.
struct StepConfig {
  ModelConfig model;  // completed
  OptimizerConfig optimizer;
  Precision precision = Precision::fp32;
  int64_t seq = 0;
  int64_t batch = 0;  // sequences a step
  float dropout = 0;
  uint64_t seed = 0;
  int64_t sample_capacity = 0;  // the positions of the decoder that samples from the weights; 0 for none
};

// What lives in the host's memory instead of the GPU's.
enum class Offload : uint8_t {
  none,
  optimizer,  // its state
  all,        // and the master weights
};

constexpr float first_loss_scale(Precision precision) { return precision == Precision::fp16 ? 65536 : 1; }

// How it is computed. Only the first two change any bit of the result.
struct Strategy {
  int64_t micro_batch = 1;
  int64_t head_chunk = 1;  // in rows
  Recompute recompute = Recompute::none;
  Offload offload = Offload::none;
};

struct StepRoutines {
  int first_pass = -1;
  int later_pass = -1;  // only where a step has several micro-batches
  int clip = -1;
  int update = -1;
  int rescale = -1;  // only in FP8
};

// A tensor, other than a weight, that one step hands to the next and that a checkpoint therefore holds.
struct CarriedTensor {
  std::string name;
  Tensor tensor;
};

constexpr const char* kFirstPassName = "first micro-batch";
constexpr const char* kFp8ScalesName = "fp8.scales";

// Where things are in a step's program.
struct StepLayout {
  StepConfig config;
  Strategy strategy;
  Parameters parameters;
  Tensor input, result;  // a StepInput and a StepResult
  TokenBatch batch;
  StepRoutines routines;
  ScoringRoutine scoring;
  DecodingRoutines decoding;
  std::vector<CarriedTensor> carried;

  int64_t passes() const { return ceil_div(config.batch, strategy.micro_batch); }
};

struct StepProgram {
  StepLayout layout;
  Program program;
  MemoryPlan memory;
};

// It touches no device.
StepProgram build_step_program(const StepConfig& config, const Strategy& strategy, const Target& target);

}  // namespace lmsmith
