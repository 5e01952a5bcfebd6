#include "infer/inference.h"

#include <algorithm>

#include "core/fail.h"
#include "core/units.h"
#include "passes/fuse.h"
#include "runtime/budget.h"

namespace lmsmith {
namespace {

constexpr int64_t kLongestRead = 256;

struct InferenceProgram {
  Program program;
  Parameters parameters;
  ScoringRoutine scoring;
  DecodingRoutines decoding;
  MemoryPlan memory;
};

InferenceProgram build(const Device& device, const ModelConfig& model, const InferenceShape& shape) {
  InferenceProgram built{.program = Program{.precision = device.precision}, .parameters = parameters_of(model)};
  Program& program = built.program;
  built.parameters.allocate(program, false);
  if (shape.length > 0) {
    const BatchTensors batch = BatchTensors::allocate(program, shape.sequences, shape.length);
    built.scoring = record_scoring(program, built.parameters, model, batch, usual_head_chunk(model, device.is_gpu()));
  }
  if (shape.capacity > 0) {
    built.decoding = record_decoding(program, built.parameters, model, shape.capacity, kLongestRead);
  }
  fuse(program, device.backend->target());
  built.memory = plan_memory(program, device.backend->target());
  return built;
}

InferenceProgram fit(const Device& device, const ModelConfig& model, InferenceShape shape) {
  const Budget budget = Budget::of(*device.backend, 0);
  if (shape.length > 0 && !shape.exact) {
    shape.sequences = std::clamp<int64_t>(most_rows_a_pass(budget.gpu) / 4 / shape.length, 1, shape.sequences);
  }
  for (;; shape.sequences /= 2) {
    InferenceProgram built = build(device, model, shape);
    const int64_t needed = built.memory.device_bytes + budget.reserve;
    if (needed <= budget.device) return built;
    if (shape.exact || shape.sequences <= 1) {
      refuse("this model needs {} here, but {} has {}; use {}, a 16-bit --precision or another --device",
             format_bytes(needed), device.backend->info().name, format_bytes(budget.device),
             shape.length > 0 ? "a smaller --seq or --batch" : "a smaller --max-tokens");
    }
  }
}

}  // namespace

Inference::Inference(const Device& device, const ModelConfig& model, const WeightSource& weights,
                     const InferenceShape& shape) {
  InferenceProgram built = fit(device, model, shape);
  executable_ = std::make_unique<Executable>(*device.backend, std::move(built.program), std::move(built.memory));
  executable_->load(built.parameters, weights);
  scorer_ = std::make_unique<Scorer>(*executable_, built.scoring);
  decoder_ = std::make_unique<Decoder>(*executable_, std::move(built.decoding));
}

}  // namespace lmsmith
