#include "ops/attention.h"

#include <cmath>
#include <numbers>

#include "core/hash.h"
#include "core/portable.h"
#include "ops/decoding.h"
#include "ops/tape.h"

namespace lmsmith {

Tensor attention(Recorder& r, const Tensor& qkv, const Heads& heads) {
  if (r.decoding()) return paged_attention(r, qkv, heads);
  const BatchTensors& batch = r.batch();
  Attention op{heads, batch.length, qkv, r.temporary(qkv.rows, heads.key_column())};
  op.bounds = batch.bounds;
  // The fastest kernels take no window, and one that holds the whole sequence changes nothing.
  if (heads.window >= batch.length) op.heads.window = 0;
  op.log_sum = r.temporary(ceil_div(qkv.rows, batch.length) * heads.queries, batch.length, DType::f32);
  r.emit(op);
  return op.out;
}

void Attention::backward(Tape& tape) const {
  tape.emit(
      AttentionBackward{heads, length, qkv, out, log_sum, tape.gradient(out), tape.new_gradient(qkv), {}, bounds});
}

Tensor rotary(Recorder& r, const Tensor& qkv, const Heads& heads, const std::vector<double>& frequencies,
              const HeadNorm& norm, const std::vector<double>& scales) {
  const int64_t positions = r.decoding() ? r.pass().capacity : r.batch().length;
  uint64_t hash = 0;  // layers may differ in their tables
  for (const std::vector<double>* list : {&frequencies, &scales})
    hash = hash_bytes({reinterpret_cast<const char*>(list->data()), list->size() * sizeof(double)}, hash);
  const auto scale = [&](int64_t pair) { return scales.empty() ? 1 : scales[pair]; };
  const Tensor cos_sin =
      r.constant("cos_sin." + std::to_string(hash), positions, heads.size, [&](int64_t position, int64_t col) {
        const double angle = static_cast<double>(position) * frequencies[col / 2];
        return scale(col / 2) * (col % 2 == 0 ? std::cos(angle) : std::sin(angle));
      });
  const Tensor waves = r.constant("waves." + std::to_string(hash), 3, heads.size / 2, [&](int64_t row, int64_t pair) {
    const int64_t turns = std::llround(std::ldexp(frequencies[pair] / (2 * std::numbers::pi), 32));
    return row == 2 ? scale(pair) : static_cast<uint16_t>(turns >> 16 * row);
  });
  const Tensor out = r.like(qkv);
  r.emit(Rotary{heads, qkv, cos_sin, r.batch().positions, out, norm, waves});
  return out;
}

void Rotary::backward(Tape& tape) const {
  tape.emit(RotaryBackward{heads, norm.enabled ? in : Tensor{}, cos_sin, positions, tape.gradient(out),
                           tape.new_gradient(in), norm, tape.parameter_gradient(norm.query_gain),
                           tape.parameter_gradient(norm.key_gain)});
}

}  // namespace lmsmith
