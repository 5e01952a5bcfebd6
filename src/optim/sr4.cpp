#include "optim/sr4.h"

#include <algorithm>

#include "ops/sr4.h"

namespace lmsmith {
namespace {

constexpr int64_t kSmallestPacked = 4096;  // elements

Sr4 op_for(const Recorder& r, const Training& training, const OptimizerConfig& config, int64_t first, int64_t size) {
  return {.descent = descent_of(r, training, first, 1, size),
          .gradient = r.parameters().gradients.slice(first, size),
          .beta1 = config.beta1,
          .beta2 = config.beta2,
          .weight_decay = training.weight_decay == 0 ? 0 : config.weight_decay,
          .epsilon = static_cast<float>(config.epsilon),
          .seed = r.pass().seed};
}

// A tensor's random bits depend on its id, so each has an op of its own.
void record_packed(Recorder& r, const Parameter& p, Sr4 op, std::vector<OptimizerState>& states) {
  const auto state = [&](const char* name, int64_t rows, int64_t cols, DType dtype) {
    states.push_back({p.name + "." + name, &p, r.program().allocate(rows, cols, dtype, Purpose::optimizer)});
    return states.back().tensor;
  };
  op.first_moment = state("first_moment", 1, sr4::code_bytes(p.size()), DType::u8);
  op.second_moment = state("second_moment", 1, sr4::code_bytes(p.size()), DType::u8);
  op.scales = state("moment_scales", ceil_div(p.size(), sr4::kBlock), 2, DType::f32);
  op.tensor_id = p.id;
  if (p.ternary) op.descent.working = {};
  if (p.levels) {
    op.descent.master = {};
    op.levels = p.levels;
    op.level_size = sr4::level_size_for(p.cols);
  }
  r.emit(op);
}

}  // namespace

void record_sr4(Recorder& recorder, const Group& group, const OptimizerConfig& config,
                std::vector<OptimizerState>& states) {
  const auto is_packed = [](const Parameter* p) {
    return (p->role != Role::vector && p->size() >= kSmallestPacked) || p->levels;
  };
  for (auto member = group.members.begin(); member != group.members.end();) {
    if (is_packed(*member)) {
      const Parameter& p = **member++;
      record_packed(recorder, p, op_for(recorder, group.training, config, p.offset, p.size()), states);
      continue;
    }
    const Group wide{group.training, {member, std::find_if(member, group.members.end(), is_packed)}};
    Sr4 op = op_for(recorder, group.training, config, wide.first(), wide.size());
    op.first_moment = allocate_state(recorder, wide, "first_moment", states);
    op.second_moment = allocate_state(recorder, wide, "second_moment", states);
    recorder.emit(op);
    member += std::ssize(wide.members);
  }
}

}  // namespace lmsmith
