// Rotary positions, with the optional norm of each query and key head.
#include <cmath>

#include "backends/cpu/kernels.h"
#include "ops/attention.h"

namespace lmsmith::cpu {
namespace {

// One position's angles, with the cosines apart from the sines.
class Rotation {
 public:
  Rotation(float* scratch, Array interleaved, int64_t size)
      : half_(size / 2), cosines_(scratch), sines_(scratch + half_) {
    for (int64_t j = 0; j < half_; ++j) {
      scratch[j] = interleaved.at(2 * j);
      scratch[half_ + j] = interleaved.at(2 * j + 1);
    }
  }

  // out = the rotation of scale * gain * in; `direction` is -1 to rotate back.
  HWY_INLINE void apply(Array in, float scale, Array gain, float direction, Array out) const {
    for_lanes(half_, [&](Lanes at) LMSMITH_INLINE {
      Vec x = scale * in[at];
      Vec y = scale * (in + half_)[at];
      if (gain) {
        x *= gain[at];
        y *= (gain + half_)[at];
      }
      const Vec cosine = cosines_[at];
      const Vec sine = direction * sines_[at];
      out.set(at, x * cosine - y * sine);
      (out + half_).set(at, y * cosine + x * sine);
    });
  }

 private:
  int64_t half_;
  Array cosines_, sines_;
};

float inverse_rms(Array head, int64_t size, float epsilon) {
  return 1 / std::sqrt(dot(head, head, size) / static_cast<float>(size) + epsilon);
}

void pass_values(const Heads& heads, Matrix from, Matrix to, int64_t row) {
  copy_rows(from.from(row, heads.value_column()), to.from(row, heads.value_column()), 1, heads.keys * heads.size);
}

void rotary(const Rotary& op, Context& context) {
  const int64_t size = op.heads.size;
  context.split(op.in.rows, op.in.cols, [&](Part part) {
    for (int64_t row = part.begin; row < part.end; ++row) {
      const Rotation rotation(context.of_thread(part.thread), Matrix(op.cos_sin)[op.positions.data<int32_t>()[row]],
                              size);
      for (int64_t h = 0; h < op.heads.queries + op.heads.keys; ++h) {
        const Array head = Matrix(op.in)[row] + h * size;
        const float scale = op.norm.enabled ? inverse_rms(head, size, op.norm.epsilon) : 1;
        rotation.apply(head, scale, h < op.heads.queries ? op.norm.query_gain : op.norm.key_gain, 1,
                       Matrix(op.out)[row] + h * size);
      }
      pass_values(op.heads, op.in, op.out, row);
    }
  });
}

// `d` is the gradient of the normalised head, and is overwritten.
HWY_INLINE void head_norm_backward(Array head, Array gain, float epsilon, Array d, Array d_gain, Array d_head,
                                   int64_t size) {
  const float scale = inverse_rms(head, size, epsilon);
  if (gain) {
    for_lanes(size, [&](Lanes at) LMSMITH_INLINE {
      d_gain.add(at, scale * d[at] * head[at]);
      d.set(at, d[at] * gain[at]);
    });
  }
  const float along = dot(d, head, size) * scale * scale / static_cast<float>(size);
  for_lanes(size, [&](Lanes at) LMSMITH_INLINE { d_head.set(at, scale * (d[at] - along * head[at])); });
}

void rotary_backward(const RotaryBackward& op, Context& context) {
  const int64_t size = op.heads.size;
  const int64_t parts = context.split(op.d_out.rows, op.d_out.cols, [&](Part part) {
    float* d_gains = context.of_part(part.index);
    std::fill_n(d_gains, 2 * size, 0.0F);
    float* rotated = context.of_thread(part.thread) + size;
    for (int64_t row = part.begin; row < part.end; ++row) {
      const Rotation rotation(context.of_thread(part.thread), Matrix(op.cos_sin)[op.positions.data<int32_t>()[row]],
                              size);
      for (int64_t h = 0; h < op.heads.queries + op.heads.keys; ++h) {
        const Array d_head = Matrix(op.d_in)[row] + h * size;
        rotation.apply(Matrix(op.d_out)[row] + h * size, 1, {}, -1, op.norm.enabled ? rotated : d_head);
        if (!op.norm.enabled) continue;
        const bool query = h < op.heads.queries;
        head_norm_backward(Matrix(op.in)[row] + h * size, query ? op.norm.query_gain : op.norm.key_gain,
                           op.norm.epsilon, rotated, query ? d_gains : d_gains + size, d_head, size);
      }
      pass_values(op.heads, op.d_out, op.d_in, row);
    }
  });
  context.gather(parts, 0, op.d_query_gain);
  context.gather(parts, size, op.d_key_gain);
}

Scratch rotary_scratch(const Rotary& op) { return {op.heads.size}; }
Scratch rotary_backward_scratch(const RotaryBackward& op) { return {2 * op.heads.size, 2 * op.heads.size}; }

}  // namespace

void add_rotary_kernels(Kernels& kernels) {
  kernels.add(rotary, rotary_scratch);
  kernels.add(rotary_backward, rotary_backward_scratch);
}

}  // namespace lmsmith::cpu
