// The program of a training step: its routines, recorded, rewritten by the passes and given their memory.
#pragma once

#include <set>

#include "core/portable.h"
#include "infer/decoder.h"
#include "infer/scorer.h"
#include "models/lora.h"
#include "optim/optimizer.h"
#include "passes/recompute.h"

namespace lmsmith {

// How ranks share a step. Each stage of ZeRO (Rajbhandari et al., 2020) has a rank keep only its share of one more
// thing: 1 of the optimizer's state and the master weights, 2 of the gradients, and 3 of the working weights.
struct Sharing {
  int rank = 0;
  int ranks = 1;
  int zero = 0;  // 0 on a rank that is alone

  static Sharing of(int rank, int ranks, int64_t zero) { return {rank, ranks, ranks > 1 ? static_cast<int>(zero) : 0}; }
};

// What is known beforehand of data whose examples differ in length. The sizes of pass are fitted to it.
struct Workload {
  std::vector<Extent> sample;    // the examples of the run's first steps, in order; empty for text
  Extent largest;                // no example exceeds it
  std::vector<Extent> held_out;  // all that a validation scores, if that is packed
};

// What a step computes.
struct StepConfig {
  ModelConfig model;  // completed
  OptimizerConfig optimizer;
  Precision precision = Precision::fp32;
  int64_t seq = 0;
  int64_t batch = 0;  // examples a step
  float dropout = 0;
  uint64_t seed = 0;
  int64_t sample_capacity = 0;  // the positions of the decoder that samples from the weights; 0 for none
  Sharing sharing;
  std::vector<std::string> frozen;  // globs over the names of parameters
  LoraConfig lora;                  // if there is one, all else is frozen
  Workload workload;
  float dpo_beta = 0;  // 0 unless the examples are preference pairs

  Parameters parameters() const;
  int64_t batch_a_rank() const { return ceil_div(batch, sharing.ranks); }
  bool packs() const { return !workload.sample.empty(); }
  // Of an example, on average.
  double mean_length() const;
  double tokens_a_step() const { return static_cast<double>(batch) * mean_length(); }
};

// What lives in the host's memory instead of the GPU's. Each level includes those before it.
enum class Offload : uint8_t {
  none,
  optimizer,  // its state
  master,     // the master weights
  gradients,  // streamed by layer in every micro-batch
  weights,    // the working weights, streamed too
};

constexpr float first_loss_scale(Precision precision) { return precision == Precision::fp16 ? 65536 : 1; }

// How it is computed. Recomputation and offloading change no bit of the result.
struct Strategy {
  int64_t micro_batch = 1;  // the most examples of a pass
  int64_t head_chunk = 1;   // in rows
  Recompute recompute = Recompute::none;
  Offload offload = Offload::none;
  // Where examples are packed, the most rows of a pass. A longer example has one to itself, with full recomputation.
  int64_t micro_tokens = 0;
  int64_t resident_bytes = 0;  // of frozen weights that stay on the device although weights are streamed
  int64_t kept_bytes = 0;      // of the results of products that selective recomputation keeps after all
};

// What a micro-batch does about the gradients of the others.
struct PassRole {
  bool accumulates = false;  // it is not the step's first
  bool sums = true;          // over the ranks, if there are several: the last does, or under ZeRO 2 each

  bool operator==(const PassRole&) const = default;
};

// The forward and backward pass of a micro-batch of one size.
struct PassRoutine {
  PassRole role;
  BatchTensors batch;
  int routine = -1;
  double per_step = 0;  // how often it runs, on average
  double fill = 1;      // the share of its rows that are then taken
};

struct StepRoutines {
  std::vector<PassRoutine> passes;  // those of a role are in order, from the smallest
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
  Tensor rewards;        // under DPO: see `Dpo`
  StepRoutines routines;
  ScoringRoutines scoring;
  DecodingRoutines decoding;
  std::vector<CarriedTensor> carried;
  std::set<int32_t> shared_out;  // the buffers of weights and carried tensors that this rank has only a part of
  std::map<int, int> stand_ins;  // under ZeRO 3: see passes/weight_shards.h

  bool streams_weights() const { return config.sharing.zero == 3 || strategy.offload == Offload::weights; }
  int64_t passes() const;  // of a usual step, on each rank
  // The smallest that holds that much.
  const PassRoutine& pass_for(const PassRole& role, const Extent& extent = {}) const;
};

struct StepProgram {
  StepLayout layout;
  Program program;
  MemoryPlan memory;
  int64_t graph_bytes = 0;
  std::set<std::string> slow_paths;  // why any of a micro-batch's ops get a kernel far from the best
};

// It touches no device. A `sketch` has only the largest sizes of pass, which decide the memory, and is quicker to make.
StepProgram build_step_program(const StepConfig& config, const Strategy& strategy, const Target& target,
                               bool sketch = false);

}  // namespace lmsmith
