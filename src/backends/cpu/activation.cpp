#include "backends/cpu/activation.h"

#include "backends/cpu/functions.h"

namespace lmsmith::cpu {
namespace {

struct Dual {
  Vec value, derivative;
};

// For a gated kind, the function of the gate.
template <Activation kKind>
HWY_INLINE Dual evaluate(Vec x) {
  if constexpr (kKind == Activation::exact_gelu) {
    // The tail of the normal distribution, within 1e-7 (Abramowitz and Stegun, 26.2.17).
    const Vec density = 0.3989422804F * exp2(-0.5F * kLog2E * (x * x));
    const Vec t = 1 / (1 + 0.2316419F * hn::Abs(x));
    const Vec tail =
        density * t * (0.31938153F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + 1.330274429F * t))));
    const Vec below = hn::IfThenElse(x < splat(0), tail, 1 - tail);
    return {x * below, below + x * density};
  } else if constexpr (kKind == Activation::gelu || kKind == Activation::geglu) {
    constexpr float kLinear = 1.5957691216F;  // (1 + tanh(u)) / 2 is sigmoid(2 u)
    constexpr float kCubic = kLinear * 0.044715F;
    const Vec s = falling_sigmoid(x * (-kLog2E * kLinear + -kLog2E * kCubic * (x * x)));
    return {x * s, s + (s - s * s) * (x * (kLinear + 3 * kCubic * (x * x)))};
  } else if constexpr (kKind == Activation::relu2) {
    const Vec positive = at_least(0, x);
    return {positive * positive, positive + positive};
  } else if constexpr (kKind == Activation::swiglu) {
    const Vec s = sigmoid(x);
    return {x * s, s + x * s * (1 - s)};
  } else if constexpr (kKind == Activation::tanh) {
    const Vec t = tanh(x);
    return {t, 1 - t * t};
  } else if constexpr (kKind == Activation::sigmoid) {
    const Vec s = sigmoid(x);
    return {s, s * (1 - s)};
  } else {
    return {x, splat(1)};
  }
}

template <class Body>
HWY_INLINE void with_constant(Activation kind, const Body& body) {
  switch (kind) {
    case Activation::none: return body.template operator()<Activation::none>();
    case Activation::gelu: return body.template operator()<Activation::gelu>();
    case Activation::relu2: return body.template operator()<Activation::relu2>();
    case Activation::swiglu: return body.template operator()<Activation::swiglu>();
    case Activation::tanh: return body.template operator()<Activation::tanh>();
    case Activation::sigmoid: return body.template operator()<Activation::sigmoid>();
    case Activation::exact_gelu: return body.template operator()<Activation::exact_gelu>();
    case Activation::geglu: return body.template operator()<Activation::geglu>();
  }
}

}  // namespace

void apply_activation(Activation kind, Array in, Array out, int64_t size) {
  with_constant(kind, [&]<Activation kKind>() LMSMITH_INLINE {
    for_lanes(size, [&](Lanes at) LMSMITH_INLINE {
      const Vec value = evaluate<kKind>(in[at]).value;
      out.set(at, is_gated(kKind) ? value * (in + size)[at] : value);
    });
  });
}

void apply_slope(Activation kind, Array in, Array d_out, Array d_in, int64_t size) {
  with_constant(kind, [&]<Activation kKind>() LMSMITH_INLINE {
    for_lanes(size, [&](Lanes at) LMSMITH_INLINE {
      const Dual here = evaluate<kKind>(in[at]);
      const Vec d = d_out[at];
      d_in.set(at, is_gated(kKind) ? d * here.derivative * (in + size)[at] : d * here.derivative);
      if (is_gated(kKind)) (d_in + size).set(at, d * here.value);
    });
  });
}

}  // namespace lmsmith::cpu
