// LayerNorm and RMSNorm. A row stays in the L1 cache between its passes.
#include "ops/norm.h"

#include <cmath>

#include "backends/cpu/kernels.h"

namespace lmsmith::cpu {
namespace {

void norm(const Norm& op, Context& context) {
  context.split(op.in.rows, op.in.cols, [&](Part part) {
    const int64_t size = op.in.cols;
    const float share = 1 / static_cast<float>(size);
    const Array gain = op.gain;
    const Array bias = op.bias;
    for (int64_t row = part.begin; row < part.end; ++row) {
      const Array x = Matrix(op.in)[row];
      const Array out = Matrix(op.out)[row];
      float mean = 0;
      if (op.centred) {
        Vec sum = splat(0);
        for_lanes(size, [&](Lanes at) LMSMITH_INLINE { sum += x[at]; });
        mean = share * sum_of(sum);
      }
      Vec squares = splat(0);
      for_lanes(size, [&](Lanes at) LMSMITH_INLINE {
        const Vec centred = at.only(x[at] - mean);
        squares += centred * centred;
      });
      const float scale = 1 / std::sqrt(share * sum_of(squares) + op.epsilon);
      for_lanes(size, [&](Lanes at) LMSMITH_INLINE {
        Vec y = scale * (x[at] - mean);
        if (gain) y *= gain[at];
        out.set(at, bias ? y + bias[at] : y);
      });
      if (!op.statistics) continue;
      op.statistics.data<float>()[2 * row] = mean;
      op.statistics.data<float>()[2 * row + 1] = scale;
    }
  });
}

void norm_backward(const NormBackward& op, Context& context) {
  const int64_t parts = context.split(op.in.rows, op.in.cols, [&](Part part) {
    const int64_t size = op.in.cols;
    const float share = 1 / static_cast<float>(size);
    float* sums = context.of_part(part.index);
    std::fill_n(sums, 3 * size, 0.0F);
    const Array gain = op.gain;
    const Array d_gain = op.d_gain ? sums : nullptr;
    const Array d_bias = op.d_bias ? sums + size : nullptr;
    const Array column_sums = op.also.column_sums ? sums + 2 * size : nullptr;
    for (int64_t row = part.begin; row < part.end; ++row) {
      const Array x = Matrix(op.in)[row];
      const Array d_out = Matrix(op.d_out)[row];
      const float mean = op.statistics.data<float>()[2 * row];
      const float scale = op.statistics.data<float>()[2 * row + 1];
      Vec d_sum = splat(0);
      Vec d_along = splat(0);
      for_lanes(size, [&](Lanes at) LMSMITH_INLINE {
        const Vec normal = scale * (x[at] - mean);
        Vec d = d_out[at];
        if (d_gain) d_gain.add(at, d * normal);
        if (d_bias) d_bias.add(at, d);
        if (gain) d *= gain[at];
        d_sum += d;
        d_along += d * normal;
      });
      const float d_mean = op.centred ? share * sum_of(d_sum) : 0;
      const float along = share * sum_of(d_along) * scale;
      const Array residual = Matrix(op.residual)[row];
      const Array d_in = Matrix(op.d_in)[row];
      for_lanes(size, [&](Lanes at) LMSMITH_INLINE {
        const Vec d = gain ? d_out[at] * gain[at] : d_out[at];
        const Vec d_x = scale * (d - d_mean - along * (x[at] - mean));
        d_in.set(at, residual ? d_x + residual[at] : d_x);
        if (column_sums) column_sums.add(at, d_in[at]);
      });
    }
  });
  context.gather(parts, 0, op.d_gain);
  context.gather(parts, op.in.cols, op.d_bias);
  context.gather(parts, 2 * op.in.cols, op.also.column_sums);
}

Scratch norm_backward_scratch(const NormBackward& op) { return {.per_part = 3 * op.in.cols}; }

}  // namespace

void add_norm_kernels(Kernels& kernels) {
  kernels.add(norm);
  kernels.add(norm_backward, norm_backward_scratch);
}

}  // namespace lmsmith::cpu
