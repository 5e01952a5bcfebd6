#include "ops/norm.h"

#include "ops/tape.h"

namespace lmsmith {
namespace {

Tensor norm(Recorder& r, bool centred, const Tensor& x, const Tensor& gain, const Tensor& bias, float epsilon) {
  const Tensor out = r.like(x);
  r.emit(Norm{centred, epsilon, x, gain, bias, out, r.temporary(x.rows, 2, DType::f32)});
  return out;
}

}  // namespace

Tensor layer_norm(Recorder& r, const Tensor& x, const Tensor& gain, const Tensor& bias, float epsilon) {
  return norm(r, true, x, gain, bias, epsilon);
}

Tensor rms_norm(Recorder& r, const Tensor& x, const Tensor& gain, float epsilon) {
  return norm(r, false, x, gain, {}, epsilon);
}

void Norm::backward(Tape& tape) const {
  const auto gradient_of = [&](const Tensor& vector) {
    return tape.requires_gradient(vector) ? tape.parameter_gradient(vector) : Total{};
  };
  tape.emit(NormBackward{centred, in, gain, bias, statistics, tape.gradient(out), tape.new_gradient(in),
                         gradient_of(gain), gradient_of(bias), out});
}

}  // namespace lmsmith
