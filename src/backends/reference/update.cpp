#include "ops/update.h"

#include <cmath>

#include "backends/reference/kernels.h"
#include "ir/step_state.h"
#include "passes/fp8.h"

namespace lmsmith::reference {
namespace {

void reduce(const Reduce& op) {
  const Matrix in(op.in);
  const Matrix factors(op.squares ? op.in : op.factors, in.rows(), in.cols(), 1);
  Matrix sum(1, 1);
  for (int64_t i = 0; i < in.size(); ++i) sum[0] += in[i] * factors[i];
  sum.store(op.out);
}

void clip(const Clip& op) { settle_step(*op.result.data<StepResult>(), op.max_norm, op.adapt_loss_scale); }

void move_weights(const Descent& descent, const Matrix& direction, double scale) {
  const double rate = descent.step.data<StepInput>()->rate * descent.rate_scale;
  Matrix w(descent.master);
  for (int64_t i = 0; i < w.size(); ++i) w[i] -= rate * (scale * direction[i] + descent.weight_decay * w[i]);
  w.store(descent.master);
  w.store(descent.working);
}

void adamw(const AdamW& op) {
  const StepInput& step = *op.descent.step.data<StepInput>();
  const StepResult& result = *op.descent.result.data<StepResult>();
  if (result.skip != 0) return;
  Matrix direction(op.gradient);
  Matrix m(op.first_moment);
  Matrix v(op.second_moment);
  for (int64_t i = 0; i < m.size(); ++i) {
    const double g = result.grad_factor * direction[i];
    m[i] = op.beta1 * m[i] + (1.0 - op.beta1) * g;
    v[i] = op.beta2 * v[i] + (1.0 - op.beta2) * g * g;
    direction[i] = m[i] * step.first_correction / (std::sqrt(v[i] * step.second_correction) + op.epsilon);
  }
  m.store(op.first_moment);
  v.store(op.second_moment);
  move_weights(op.descent, direction, 1);
}

void muon_momentum(const MuonMomentum& op) {
  const StepResult& result = *op.result.data<StepResult>();
  if (result.skip != 0) return Matrix::zeros_like(op.out).store(op.out);
  const double kept = op.step.data<StepInput>()->muon_momentum;
  Matrix x(op.gradient);
  Matrix momentum(op.momentum);
  double square_sum = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    const double fresh = (1 - kept) * result.grad_factor * x[i];
    momentum[i] = kept * momentum[i] + fresh;
    x[i] = fresh + kept * momentum[i];
    square_sum += x[i] * x[i];
  }
  for (int64_t i = 0; i < x.size(); ++i) x[i] /= std::sqrt(square_sum) + 1e-7;
  momentum.store(op.momentum);
  x.store(op.out);
}

void descend(const Descend& op) {
  if (op.descent.result.data<StepResult>()->skip == 0)
    move_weights(op.descent, Matrix(op.direction), op.direction_scale);
}

}  // namespace

void add_update_kernels(Kernels& kernels) {
  kernels.add(reduce);
  kernels.add(clip);
  kernels.add(adamw);
  kernels.add(muon_momentum);
  kernels.add(descend);
  kernels.add(rescale_all);
}

}  // namespace lmsmith::reference
