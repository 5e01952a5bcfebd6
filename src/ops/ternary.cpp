#include "ops/ternary.h"

#include <algorithm>
#include <array>

#include "ops/tape.h"

namespace lmsmith {

Tensor quantise_rows(Recorder& r, const Tensor& x) {
  const Tensor out = r.like(x);
  r.emit(QuantiseRows{x, out});
  return out;
}

void QuantiseRows::backward(Tape& tape) const { tape.add_gradient(in, tape.gradient(out)); }

int64_t ternary::sum_magnitudes(const Ternarise& op, int64_t begin, int64_t end) {
  const Latent latent(op);
  int64_t sum = 0;
  for (int64_t i = begin; i < end; ++i) sum += latent.magnitude(i);
  return sum;
}

void ternary::write_view(const Ternarise& op, int64_t magnitudes, int64_t begin, int64_t end) {
  const Latent latent(op);
  const Latent::Rule rule = latent.rule(magnitudes);
  std::array<float, 256> values{};
  for (int64_t first = begin; first < end; first += std::ssize(values)) {
    const int64_t count = std::min(std::ssize(values), end - first);
    for (int64_t i = 0; i < count; ++i) values[i] = latent.ternary(first + i, rule);
    convert(values.data(), DType::f32, op.out.address + first * size_of(op.out.dtype), op.out.dtype, count);
  }
}

}  // namespace lmsmith
