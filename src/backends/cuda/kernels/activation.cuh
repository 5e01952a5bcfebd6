// The activation functions, shared by their own kernels and by matrix products' epilogues. Every operation is spelt
// out, so that the compiler cannot contract them differently in the two, and recomputing gives the same bits.
#pragma once

#include "backends/cuda/kernels/device.cuh"
#include "ops/elementwise.h"

namespace lmsmith::cuda {

struct Dual {
  float value, derivative;
};

// For a gated kind, the function of the gate. The half that a caller does not use is compiled away.
template <class T, Activation kKind>
__device__ Dual evaluate(float x) {
  if constexpr (kKind == Activation::exact_gelu) {
    const float below = fmaf(erff(__fmul_rn(x, 0.7071067811865476F)), 0.5F, 0.5F);
    const float density = __fmul_rn(0.3989422804014327F, exp_for<T>(__fmul_rn(__fmul_rn(x, x), -0.5F)));
    return {__fmul_rn(x, below), fmaf(x, density, below)};
  } else if constexpr (kKind == Activation::gelu || kKind == Activation::geglu) {
    constexpr float kLinear = 0.7978845608028654F;
    constexpr float kCubic = 0.044715F * kLinear;
    const float square = __fmul_rn(x, x);
    const float t = tanh_for<T>(__fmul_rn(x, fmaf(square, kCubic, kLinear)));
    const float gate = fmaf(t, 0.5F, 0.5F);
    const float value = __fmul_rn(x, gate);
    const float inner_derivative = fmaf(square, 3 * kCubic, kLinear);
    return {value, fmaf(value, fmaf(-t, inner_derivative, inner_derivative), gate)};  // 1 - t^2 = 2 gate (1 - t)
  } else if constexpr (kKind == Activation::relu2) {
    const float positive = x < 0 ? 0 : x;  // NaN passes
    return {__fmul_rn(positive, positive), __fmul_rn(2, positive)};
  } else if constexpr (kKind == Activation::tanh) {
    const float t = tanh_for<T>(x);
    return {t, fmaf(-t, t, 1)};
  } else {
    const float sigmoid = kKind == Activation::swiglu && sizeof(T) < sizeof(float)
                              ? fmaf(tanh_for<T>(__fmul_rn(x, 0.5F)), 0.5F, 0.5F)
                              : __fdividef(1, __fadd_rn(1, exp_for<T>(-x)));
    const float sigmoid_derivative = fmaf(-sigmoid, sigmoid, sigmoid);
    if constexpr (kKind == Activation::sigmoid) return {sigmoid, sigmoid_derivative};
    return {__fmul_rn(x, sigmoid), fmaf(x, sigmoid_derivative, sigmoid)};
  }
}

template <class T, Activation kKind>
__device__ Floats activated(const Floats& x) {
  Floats y;
#pragma unroll
  for (int j = 0; j < kPack; ++j) y[j] = evaluate<T, kKind>(x[j]).value;
  return y;
}

template <class T, Activation kKind>
__device__ Floats times_derivative(Floats gradient, const Floats& x) {
#pragma unroll
  for (int j = 0; j < kPack; ++j) gradient[j] = __fmul_rn(gradient[j], evaluate<T, kKind>(x[j]).derivative);
  return gradient;
}

// A logit under a soft cap, where there is one.
template <class T>
__device__ float capped(float logit, float soft_cap) {
  return soft_cap > 0 ? soft_cap * tanh_for<T>(logit * (1 / soft_cap)) : logit;
}

__device__ inline Floats times(Floats a, const Floats& b) {
#pragma unroll
  for (int j = 0; j < kPack; ++j) a[j] = __fmul_rn(a[j], b[j]);
  return a;
}

}  // namespace lmsmith::cuda
