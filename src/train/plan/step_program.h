// The program of a training step: its routines, recorded, rewritten by the passes and given their memory.
#pragma once

#include <set>

#include "core/portable.h"
#include "infer/decoder.h"
#include "infer/scorer.h"
#include "optim/optimizer.h"
#include "passes/recompute.h"

namespace lmsmith {

// How ranks share a step. Each stage of ZeRO (Rajbhandari et al., 2020) has a rank keep only its share of one more
// thing: 1 of the optimizer's state and the master weights, and 2 of the gradients.
struct Sharing {
  int rank = 0;
  int ranks = 1;
  int zero = 0;  // 0 on a rank that is alone

  static Sharing of(int rank, int ranks, int64_t zero) { return {rank, ranks, ranks > 1 ? static_cast<int>(zero) : 0}; }
};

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
  Sharing sharing;
  std::vector<std::string> frozen;  // globs over the names of parameters

  int64_t batch_a_rank() const { return ceil_div(batch, sharing.ranks); }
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
  int later_pass = -1;   // only where a step has several micro-batches
  int middle_pass = -1;  // in place of that before the last micro-batch, where the last alone has collectives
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
  BatchTensors batch;
  StepRoutines routines;
  ScoringRoutine scoring;
  DecodingRoutines decoding;
  std::vector<CarriedTensor> carried;
  std::set<int32_t> shared_out;  // the buffers of master weights and carried tensors that this rank has only a part of

  int64_t passes() const { return ceil_div(config.batch_a_rank(), strategy.micro_batch); }
};

struct StepProgram {
  StepLayout layout;
  Program program;
  MemoryPlan memory;
};

// It touches no device.
StepProgram build_step_program(const StepConfig& config, const Strategy& strategy, const Target& target);

}  // namespace lmsmith
