#include "ops/attention.h"

#include <cmath>

#include "ops/tape.h"

namespace lmsmith {

Tensor attention(Recorder& r, const Tensor& qkv, const Heads& heads) {
  const Pass& pass = r.pass();
  Attention op{.heads = heads, .length = pass.length, .qkv = qkv, .out = r.temporary(qkv.rows, heads.key_column())};
  if (r.decoding()) {
    op.cache = r.state(pass.capacity, 2 * heads.keys * heads.size, qkv.dtype);
    op.start = pass.start;
  } else {
    op.log_sum = r.temporary(op.sequences() * heads.queries, pass.length, DType::f32);
  }
  r.emit(op);
  return op.out;
}

void Attention::backward(Tape& tape) const {
  tape.emit(AttentionBackward{heads, length, qkv, out, log_sum, tape.gradient(out), tape.new_gradient(qkv)});
}

Tensor rotary(Recorder& r, const Tensor& qkv, const Heads& heads, const std::vector<double>& frequencies,
              const HeadNorm& norm) {
  const Pass& pass = r.pass();
  const Tensor cos_sin =
      r.constant("cos_sin", r.decoding() ? pass.capacity : pass.length, heads.size, [&](int64_t position, int64_t col) {
        const double angle = static_cast<double>(position) * frequencies[col / 2];
        return col % 2 == 0 ? std::cos(angle) : std::sin(angle);
      });
  const Tensor out = r.like(qkv);
  r.emit(Rotary{heads, pass.length, qkv, cos_sin, pass.start, out, norm});
  return out;
}

void Rotary::backward(Tape& tape) const {
  tape.emit(RotaryBackward{heads, length, norm.enabled ? in : Tensor{}, cos_sin, tape.gradient(out),
                           tape.new_gradient(in), norm, tape.parameter_gradient(norm.query_gain),
                           tape.parameter_gradient(norm.key_gain)});
}

}  // namespace lmsmith
