// Ternary layers and SR4. What must give the same bytes everywhere runs the ops' own functions, on all threads.
#include <atomic>

#include "backends/cpu/kernels.h"
#include "ops/ternary.h"

namespace lmsmith::cpu {
namespace {

void quantise_rows(const QuantiseRows& op, Context& context) {
  context.split(op.in.rows, op.in.cols, [&](Part part) {
    for (int64_t row = part.begin; row < part.end; ++row) {
      const Array x = Matrix(op.in)[row];
      const Array out = Matrix(op.out)[row];
      Vec top = splat(0);
      for_lanes(op.in.cols, [&](Lanes at) LMSMITH_INLINE { top = hn::Max(top, hn::Abs(x[at])); });
      const ternary::RowGrid grid(max_of(top));
      for_lanes(op.in.cols, [&](Lanes at) LMSMITH_INLINE { out.set(at, grid.unit * hn::Round(grid.scale * x[at])); });
    }
  });
}

void ternarise(const Ternarise& op, Context& context) {
  std::atomic<int64_t> sum = 0;
  context.split(op.out.size(), [&](Part part) { sum += ternary::sum_magnitudes(op, part.begin, part.end); });
  context.split(op.out.size(), [&](Part part) { ternary::write_view(op, sum, part.begin, part.end); });
}

void sr4_update(const Sr4& op, Context& context) {
  context.split(ceil_div(op.gradient.size(), sr4::kBlock), int64_t{8} * sr4::kBlock,
                [&](Part part) { sr4::update_blocks(op, part.begin, part.end); });
}

}  // namespace

void add_low_bit_kernels(Kernels& kernels) {
  kernels.add(quantise_rows);
  kernels.add(ternarise);
  kernels.add(sr4_update);
}

}  // namespace lmsmith::cpu
