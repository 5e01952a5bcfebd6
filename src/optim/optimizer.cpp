#include "optim/optimizer.h"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "core/names.h"
#include "optim/muon.h"

namespace lmsmith {
namespace {

constexpr std::array kNames{"adamw", "muon"};

float bias_correction(double beta, int64_t updates) {
  return static_cast<float>(1 / (1 - std::pow(beta, static_cast<double>(updates))));
}

Tensor allocate_state(Recorder& recorder, const Group& group, const char* name, std::vector<OptimizerState>& states) {
  const Tensor state = recorder.program().allocate(1, group.size(), DType::f32, Purpose::optimizer);
  for (const Parameter* p : group.members) {
    states.push_back({p->name + "." + name, p, state.view(p->offset - group.first(), p->rows, p->cols)});
  }
  return state;
}

}  // namespace

const char* name_of(OptimizerKind kind) { return kNames.at(static_cast<size_t>(kind)); }
OptimizerKind parse_optimizer(std::string_view name) { return parse_name<OptimizerKind>(kNames, name, "--opt"); }

StepInput optimizer_input(const OptimizerConfig& config, double rate, int64_t applied) {
  const double warmth = static_cast<double>(applied + 1) / static_cast<double>(config.momentum_warmup + 1);
  return {.rate = rate,
          .first_correction = bias_correction(config.beta1, applied + 1),
          .second_correction = bias_correction(config.beta2, applied + 1),
          .muon_momentum = static_cast<float>(std::lerp(0.85, 0.95, std::min(warmth, 1.0))),
          .updates = static_cast<uint32_t>(applied + 1)};
}

void record_clip(Recorder& recorder, const OptimizerConfig& config) {
  const Tensor result = recorder.pass().result;
  const Tensor square_sum = result.slice(offsetof(StepResult, square_sum) / sizeof(float), 1);
  recorder.emit(Reduce{.in = recorder.parameters().gradients, .out = {square_sum}, .squares = true});
  recorder.emit(Clip{result, static_cast<float>(config.clip), recorder.program().precision == Precision::fp16});
}

std::vector<OptimizerState> record_update(Recorder& recorder, const OptimizerConfig& config) {
  std::vector<OptimizerState> states;
  for (const Group& group : groups_of(recorder.parameters(), config)) {
    if (group.training.muon) {
      record_muon(recorder, group, allocate_state(recorder, group, "momentum", states));
      continue;
    }
    recorder.emit(AdamW{descent_of(recorder, group.training, group.first(), 1, group.size()),
                        recorder.parameters().gradients.slice(group.first(), group.size()),
                        allocate_state(recorder, group, "first_moment", states),
                        allocate_state(recorder, group, "second_moment", states), static_cast<float>(config.beta1),
                        static_cast<float>(config.beta2), static_cast<float>(config.epsilon)});
  }
  return states;
}

}  // namespace lmsmith
