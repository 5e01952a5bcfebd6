#include "ops/matmul.h"

#include "ops/adapter.h"
#include "ops/tape.h"

namespace lmsmith {

std::array<Matmul, 2> in_two_steps(const Matmul& op) {
  Matmul large = op;
  large.thin = {};
  large.residual = op.out;
  large.residual_scale = 1;
  return {Matmul{.a = op.thin.a,
                 .b = op.thin.b,
                 .out = op.out,
                 .transpose_b = op.thin.transpose_b,
                 .residual = op.residual,
                 .scale = op.scale,
                 .residual_scale = op.residual_scale},
          large};
}

Tensor linear(Recorder& r, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const ThinProduct thin = unmerged_pairs(r, weight, x);
  const Tensor out = r.temporary(x.rows, weight.rows);
  r.emit(Matmul{.a = x, .b = weight, .out = out, .transpose_b = true, .bias = bias, .thin = thin});
  return out;
}

Matmul weight_gradient(const Tensor& d_out, const Tensor& x, const Total& d_weight) {
  return {.a = d_out,
          .b = x,
          .out = d_weight.tensor,
          .transpose_a = true,
          .residual = d_weight.accumulate ? d_weight.tensor : Tensor{}};
}

// For the products that a forward pass records: an activation times a weight, either way round.
void Matmul::backward(Tape& tape) const {
  const Tensor d_out = tape.gradient(out);
  tape.add_gradient(residual, d_out);
  const ThinProduct through_pairs = pairs_backward(tape, *this, d_out);
  if (tape.requires_gradient(bias))
    tape.emit(Derive{.in = d_out, .also = {.column_sums = tape.parameter_gradient(bias)}});
  if (tape.requires_gradient(b)) {
    const Total d_weight = tape.parameter_gradient(b);
    Matmul to_weight = transpose_b ? weight_gradient(d_out, a, d_weight) : weight_gradient(a, d_out, d_weight);
    to_weight.full_precision = full_precision;
    tape.emit(to_weight);
  }
  if (!tape.requires_gradient(a)) return;
  // Last, so that the op which takes this gradient comes next and can be fused with it.
  tape.emit(Matmul{.a = d_out,
                   .b = b,
                   .out = tape.new_gradient(a),
                   .transpose_b = !transpose_b,
                   .full_precision = full_precision,
                   .thin = through_pairs});
}

}  // namespace lmsmith
