#include "optim/optimizer.h"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "core/names.h"
#include "optim/muon.h"
#include "optim/sr4.h"
#include "runtime/ternary_weights.h"

namespace lmsmith {
namespace {

constexpr std::array kOptimizerNames{"adamw", "muon", "sr4", "sr4w"};

// By a running product, since the last bit of `pow` differs between machines.
float bias_correction(double beta, int64_t updates) {
  double power = 1;
  for (int64_t i = 0; i < updates && power > 0x1p-26; ++i) power *= beta;  // from there on, the result rounds to 1
  return static_cast<float>(1 / (1 - power));
}

}  // namespace

const char* name_of(OptimizerKind kind) { return kOptimizerNames.at(static_cast<size_t>(kind)); }
OptimizerKind parse_optimizer(std::string_view name) {
  return parse_name<OptimizerKind>(kOptimizerNames, name, "--opt");
}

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
    if (config.kind == OptimizerKind::sr4 || config.kind == OptimizerKind::sr4w) {
      record_sr4(recorder, group, config, states);
      continue;
    }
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
  for (const Parameter& parameter : recorder.parameters().list()) {
    if (parameter.ternary && !parameter.frozen) record_ternary_view(recorder, parameter);
  }
  return states;
}

}  // namespace lmsmith
