// Ternary layers and SR4. Their rounding is part of their meaning, so they run in fp32, from the ops' own functions.
#include "backends/reference/kernels.h"
#include "ops/ternary.h"

namespace lmsmith::reference {
namespace {

void quantise(const QuantiseRows& op) {
  Matrix x(op.in);
  for (int64_t i = 0; i < x.rows(); ++i) {
    double top = 0;
    for (int64_t j = 0; j < x.cols(); ++j) top = std::fmax(top, std::abs(x(i, j)));
    const ternary::RowGrid rounded(static_cast<float>(top));
    for (int64_t j = 0; j < x.cols(); ++j) x(i, j) = rounded(static_cast<float>(x(i, j)));
  }
  x.store(op.out);
}

void ternarise(const Ternarise& op) {
  ternary::write_view(op, ternary::sum_magnitudes(op, 0, op.out.size()), 0, op.out.size());
}

void update(const Sr4& op) { sr4::update_blocks(op, 0, ceil_div(op.gradient.size(), sr4::kBlock)); }

}  // namespace

void add_low_bit_kernels(Kernels& kernels) {
  kernels.add(quantise);
  kernels.add(ternarise);
  kernels.add(update);
}

}  // namespace lmsmith::reference
