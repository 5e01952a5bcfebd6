// The gradient of JoinShifted's input, for each kernel that comes by the gradient of its results.
#pragma once

#include "backends/cuda/kernels/device.cuh"
#include "ops/rwkv.h"

namespace lmsmith::cuda {

template <class T>
class JoinGradient {
 public:
  explicit JoinGradient(const JoinShiftedBackward& op)
      : d_in_(op.d_in.data<T>()), rows_(op.d_in.rows), ranks_(op.d_in.cols / 2) {}

  // From a pack of a result and of its gradient. The first row clears the right half of the last, which no row follows.
  __device__ void write(int64_t row, int rank, bool starts, Activation activation, const Pack<T>& out,
                        const Pack<T>& d_out) const {
    const Floats y = widen(out);
    Floats d = widen(d_out);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      if (activation != Activation::none) d[j] *= (activation == Activation::tanh ? 1 : y[j]) - y[j] * y[j];
    }
    write_pack(d_in_ + 2 * row * ranks_ + rank, cast<T>(d));
    write_pack(d_in_ + (2 * (row == 0 ? rows_ : row) - 1) * ranks_ + rank, cast<T>(starts ? Floats{} : d));
  }

 private:
  T* d_in_;
  int64_t rows_, ranks_;
};

}  // namespace lmsmith::cuda
