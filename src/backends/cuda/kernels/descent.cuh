// Moving weights, for every optimizer's kernel.
#pragma once

#include "backends/cuda/kernels/device.cuh"
#include "ir/step_state.h"
#include "ops/update.h"

namespace lmsmith::cuda {

constexpr int kQuad = 4;
using Quad = Pack<float, kQuad>;

// A Descent, for working weights of type T.
template <class T>
struct Weights {
  float* master;
  T* working;
  const StepInput* step;
  const StepResult* result;
  float rate_scale, weight_decay;
  int64_t size;

  explicit Weights(const Descent& d)
      : master(d.master.data<float>()),
        working(d.working.data<T>()),
        step(d.step.data<StepInput>()),
        result(d.result.data<StepResult>()),
        rate_scale(d.rate_scale),
        weight_decay(d.weight_decay),
        size(d.master.size()) {}

  __device__ float rate() const { return static_cast<float>(step->rate) * rate_scale; }

  // `w` is what the master holds at `first`.
  __device__ void move(int64_t first, int count, Quad w, const Quad& direction, float rate) const {
#pragma unroll
    for (int j = 0; j < kQuad; ++j) w[j] -= rate * (direction[j] + weight_decay * w[j]);
    store(master + first, w, count);
    if (working != nullptr) store(working + first, cast<T>(w), count);
  }
};

}  // namespace lmsmith::cuda
