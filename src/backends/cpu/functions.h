// Transcendental functions of vectors. All of them pass NaN on.
#pragma once

#include <numbers>

#include "backends/cpu/simd.h"

namespace lmsmith::cpu {

// Whether Min and Max keep a NaN differs between processors.
HWY_INLINE Vec at_least(float low, Vec x) {
  return HWY_ARCH_X86 && kLanes > 1 ? hn::Max(splat(low), x) : hn::IfThenElse(x < splat(low), splat(low), x);
}
HWY_INLINE Vec at_most(float high, Vec x) {
  return HWY_ARCH_X86 && kLanes > 1 ? hn::Min(splat(high), x) : hn::IfThenElse(x > splat(high), splat(high), x);
}

constexpr float kLog2E = std::numbers::log2e_v<float>;

// For x up to 127, within 3e-7 relative; exactly 0 from -127 down. Loops of it are bound by the longest chain of
// operations, so the minimax polynomial is summed in pairs.
HWY_INLINE Vec exp2(Vec x) {
  constexpr float kShifter = 0x1.8p23F + 127;  // leaves round(x) in the low bits, as a biased exponent
  x = at_least(-127, x);
  const Vec shifted = kShifter + x;
  const Vec r = x - (shifted - kShifter);
  const Vec square = r * r;
  const Vec high = (0.240222421F + 0.0555073374F * r) + square * (0.00967151281F + 0.00132647272F * r);
  const Vec power = hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted)));
  return hn::MulAdd(square, high, 1 + 0.693146978F * r) * power;
}

HWY_INLINE Vec exp(Vec x) { return exp2(kLog2E * x); }

// 1 / (1 + 2^x), for callers that can fold -log2(e) into a constant of their own.
HWY_INLINE Vec falling_sigmoid(Vec x) { return 1 / (1 + exp2(at_most(127, x))); }
HWY_INLINE Vec sigmoid(Vec x) { return falling_sigmoid(-kLog2E * x); }

HWY_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  const Vec near_zero = x + x * square * (-1.0F / 3 + square * (2.0F / 15 - 17.0F / 315 * square));
  return hn::IfThenElse(square < splat(0.04F), near_zero, 2 * sigmoid(2 * x) - 1);
}

}  // namespace lmsmith::cpu
