#include "optim/groups.h"

namespace lmsmith {

Training training_of(const Parameter& parameter, const OptimizerConfig& config) {
  const bool decays = parameter.role != Role::vector && parameter.role != Role::low_rank;
  Training training{.rate_scale = parameter.rate_scale,
                    .weight_decay = decays ? static_cast<float>(config.weight_decay) : 0};
  if (config.kind != OptimizerKind::muon) return training;

  double rate = config.vector_rate;
  if (parameter.role == Role::matrix) rate = 1;
  if (parameter.role == Role::head) rate = config.head_rate;
  if (parameter.role == Role::embedding)
    rate = std::max(config.embedding_rate * parameter.init.scale, config.head_rate);
  training.muon = parameter.role == Role::matrix;
  training.rate_scale *= static_cast<float>(rate);
  // A step shrinks every decaying weight by the same factor, whatever its rate.
  training.weight_decay /= static_cast<float>(rate);
  return training;
}

std::vector<Group> groups_of(const Parameters& parameters, const OptimizerConfig& config) {
  std::vector<Group> groups;
  for (const Parameter* parameter : parameters.trainable()) {
    const Training training = training_of(*parameter, config);
    if (groups.empty() || groups.back().training != training) groups.push_back({training, {}});
    groups.back().members.push_back(parameter);
  }
  return groups;
}

Descent descent_of(const Recorder& recorder, const Training& training, int64_t first, int64_t rows, int64_t cols) {
  const Parameters& parameters = recorder.parameters();
  return {.master = parameters.master.view(first, rows, cols),
          .working = parameters.working == parameters.master ? Tensor{} : parameters.working.view(first, rows, cols),
          .step = recorder.pass().step,
          .result = recorder.pass().result,
          .rate_scale = training.rate_scale,
          .weight_decay = training.weight_decay};
}

Tensor allocate_state(Recorder& recorder, const Group& group, const char* name, std::vector<OptimizerState>& states) {
  const Tensor state = recorder.program().allocate(1, group.size(), DType::f32, Purpose::optimizer);
  for (const Parameter* p : group.members) {
    states.push_back({p->name + "." + name, p, state.view(p->offset - group.first(), p->rows, p->cols)});
  }
  return state;
}

}  // namespace lmsmith
