// Transcendental functions of vectors. All of them pass NaN on.
#pragma once

#include "backends/cpu/simd.h"

namespace lmsmith::cpu {

// Whether Min and Max keep a NaN differs between processors.
HWY_INLINE Vec at_least(float low, Vec x) {
  return HWY_ARCH_X86 && kLanes > 1 ? hn::Max(splat(low), x) : hn::IfThenElse(x < splat(low), splat(low), x);
}
HWY_INLINE Vec at_most(float high, Vec x) {
  return HWY_ARCH_X86 && kLanes > 1 ? hn::Min(splat(high), x) : hn::IfThenElse(x > splat(high), splat(high), x);
}

// For x up to 88, within 3e-7 relative; exactly 0 from -88 down.
HWY_INLINE Vec exp(Vec x) {
  constexpr float kShifter = 0x1.8p23F + 127;  // leaves round(x / ln 2) in the low bits, as a biased exponent
  x = at_least(-88, x);
  const Vec shifted = kShifter + 1.44269504F * x;
  const Vec n = shifted - kShifter;
  const Vec r = x - 0.693359375F * n + 2.12194440e-4F * n;
  const Vec series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + 1.0F / 720 * r)))));
  return series * hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted)));
}

HWY_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(at_most(88, hn::Neg(x)))); }

HWY_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  const Vec near_zero = x + x * square * (-1.0F / 3 + square * (2.0F / 15 - 17.0F / 315 * square));
  return hn::IfThenElse(square < splat(0.04F), near_zero, 2 * sigmoid(2 * x) - 1);
}

}  // namespace lmsmith::cpu
