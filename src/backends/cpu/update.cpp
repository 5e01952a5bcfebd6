// Measuring the gradient and moving the weights. All of it is bound by memory.
#include "ops/update.h"

#include <cmath>

#include "backends/cpu/kernels.h"
#include "ir/step_state.h"

namespace lmsmith::cpu {
namespace {

// The sum of term(Lanes) over a part, in runs that are short enough for fp32.
template <class Term>
HWY_INLINE float sum_over(Part part, const Term& term) {
  constexpr int64_t kRun = 4 * kKiB;
  double total = 0;
  for (int64_t first = part.begin; first < part.end; first += kRun) {
    Vec sum = splat(0);
    for_lanes(std::min(kRun, part.end - first), [&](Lanes at) LMSMITH_INLINE {
      sum += term(Lanes{first + at.first, at.count});
    });
    total += sum_of(sum);
  }
  return static_cast<float>(total);
}

template <class T>
Scratch one_sum(const T& /*op*/) {
  return {.per_part = 1};
}

void reduce(const Reduce& op, Context& context) {
  const int64_t parts = context.split(op.in.size(), [&](Part part) {
    const Array in = op.in;
    const Array factors = op.squares ? op.in : op.factors;
    *context.of_part(part.index) =
        sum_over(part, [&](Lanes at) LMSMITH_INLINE { return factors ? in[at] * factors[at] : in[at]; });
  });
  context.gather(parts, 0, op.out);
}

void clip(const Clip& op) { settle_step(*op.result.data<StepResult>(), op.max_norm, op.adapt_loss_scale); }

// Moves the weights against direction(Lanes).
template <class Direction>
void descend_along(const Descent& descent, Context& context, const Direction& direction) {
  if (descent.result.data<StepResult>()->skip != 0) return;
  context.split(descent.master.size(), [&](Part part) {
    const auto rate = static_cast<float>(descent.step.data<StepInput>()->rate * descent.rate_scale);
    const float decay = descent.weight_decay;
    const Array master = descent.master.data<float>();
    const Array working = descent.working;
    for_lanes(part.size(), [&, direction](Lanes within) LMSMITH_INLINE {
      const Lanes at{part.begin + within.first, within.count};
      const Vec weight = master[at] - rate * (direction(at) + decay * master[at]);
      master.set(at, weight);
      if (working) working.set(at, weight);
    });
  });
}

void adamw(const AdamW& op, Context& context) {
  const StepInput step = *op.descent.step.data<StepInput>();
  const float factor = op.descent.result.data<StepResult>()->grad_factor;
  const Array gradient = op.gradient;
  const Array first = op.first_moment;
  const Array second = op.second_moment;
  descend_along(op.descent, context,
                [=, beta1 = op.beta1, beta2 = op.beta2, epsilon = op.epsilon](Lanes at) LMSMITH_INLINE {
                  const Vec g = factor * gradient[at];
                  const Vec m = beta1 * first[at] + (1 - beta1) * g;
                  const Vec v = beta2 * second[at] + (1 - beta2) * g * g;
                  first.set(at, m);
                  second.set(at, v);
                  return step.first_correction * m / (epsilon + hn::Sqrt(step.second_correction * v));
                });
}

void descend(const Descend& op, Context& context) {
  descend_along(op.descent, context,
                [direction = Array(op.direction), scale = op.direction_scale](Lanes at)
                    LMSMITH_INLINE { return scale * direction[at]; });
}

void muon_momentum(const MuonMomentum& op, Context& context) {
  const StepResult& result = *op.result.data<StepResult>();
  if (result.skip != 0) {
    std::memset(op.out.data(), 0, op.out.bytes());
    return;
  }
  const float kept = op.step.data<StepInput>()->muon_momentum;
  const float fresh = (1 - kept) * result.grad_factor;
  const Array gradient = op.gradient;
  const Array momentum = op.momentum;
  const int64_t parts = context.split(op.out.size(), [&](Part part) {
    *context.of_part(part.index) = sum_over(part, [=](Lanes at) LMSMITH_INLINE {
      const Vec g = fresh * gradient[at];
      const Vec m = kept * momentum[at] + g;
      momentum.set(at, m);
      return (g + kept * m) * (g + kept * m);
    });
  });
  float square_sum = 0;
  for (int64_t part = 0; part < parts; ++part) square_sum += *context.of_part(part);
  const float scale = 1 / (std::sqrt(square_sum) + 1e-7F);
  context.split(op.out.size(), [&](Part part) {
    for_lanes(part.size(), [=, out = Array(op.out)](Lanes within) LMSMITH_INLINE {
      const Lanes at{part.begin + within.first, within.count};
      out.set(at, scale * (fresh * gradient[at] + kept * momentum[at]));
    });
  });
}

}  // namespace

void add_update_kernels(Kernels& kernels) {
  kernels.add(reduce, one_sum<Reduce>);
  kernels.add(clip);
  kernels.add(adamw);
  kernels.add(muon_momentum, one_sum<MuonMomentum>);
  kernels.add(descend);
}

}  // namespace lmsmith::cpu
