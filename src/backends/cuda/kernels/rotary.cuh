// The arithmetic of RoPE and QK-norm, on eight pairs of a head's channels a lane. Every kernel gets the same bits from
// it, so one can recompute what another made.
#pragma once

#include "backends/cuda/kernels/device.cuh"

namespace lmsmith::cuda {

// Channels j and j + size / 2, for eight j.
template <class T>
struct Halves {
  Pack<T> low, high;

  __device__ Halves afresh() const { return {cuda::afresh(low), cuda::afresh(high)}; }
};

// The cosine and the sine of each pair.
using Angles = Pack<float, 2 * kPack>;

// Makes angles from a Rotary's `waves`. Beside a GEMM that is quicker than loading them, and finer than bf16.
class Waves {
 public:
  __device__ Waves(const float* waves, int size, int channel) : scales_(read_pack(waves + size + channel)) {
    const Floats low = read_pack(waves + channel);
    const Floats high = read_pack(waves + size / 2 + channel);
#pragma unroll
    for (int j = 0; j < kPack; ++j) turns_[j] = __float2uint_rn(high[j]) << 16 | __float2uint_rn(low[j]);
  }

  // Whole turns overflow, and the rest becomes the fraction of a float from 1 to 2.
  __device__ Angles at(uint32_t position) const {
    constexpr float kTurn = 6.28318530718F;
    Angles angles;
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const float angle = kTurn * __uint_as_float(__funnelshift_r(position * turns_[j], 0x7f, 9));
      angles[2 * j] = scales_[j] * __cosf(angle);
      angles[2 * j + 1] = scales_[j] * __sinf(angle);
    }
    return angles;
  }

 private:
  Floats scales_;
  uint32_t turns_[kPack];
};

struct Pairs : Halves<float> {
  Pairs() = default;
  template <class T>
  __device__ explicit Pairs(const Halves<T>& from) : Halves<float>{widen(from.low), widen(from.high)} {}

  template <class T>
  __device__ Halves<T> as() const {
    return {cast<T>(low), cast<T>(high)};
  }

  template <class Body>
  __device__ Pairs with(const Pairs& other, Body body) const {
    Pairs result;
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      result.low[j] = body(low[j], other.low[j]);
      result.high[j] = body(high[j], other.high[j]);
    }
    return result;
  }

  // `direction` is 1 to rotate and -1 to rotate back.
  __device__ Pairs rotated(const Angles& angles, float direction) const {
    Pairs y;
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const float sine = direction * angles[2 * j + 1];
      y.low[j] = fmaf(low[j], angles[2 * j], -high[j] * sine);
      y.high[j] = fmaf(high[j], angles[2 * j], low[j] * sine);
    }
    return y;
  }
};

// The norm of a head that `group` neighbouring lanes hold.
struct LaneNorm {
  int group, size;
  float epsilon;

  __device__ float mean(const Pairs& a, const Pairs& b) const {
    float2 sum{};
#pragma unroll
    for (int j = 0; j < kPack; ++j) sum = {fmaf(a.low[j], b.low[j], sum.x), fmaf(a.high[j], b.high[j], sum.y)};
    return __fdividef(warp_reduce(sum.x + sum.y, group), static_cast<float>(size));
  }
  __device__ float inverse_rms(const Pairs& x) const { return rsqrtf(mean(x, x) + epsilon); }

  __device__ static Pairs scaled(const Pairs& x, float inverse_rms, const Pairs& gains) {
    return x.with(gains, [=](float value, float gain) { return value * inverse_rms * gain; });
  }

  // With n the normalised input, d the gradient rotated back and u = d * gain: dx = (u - n mean(u n)) / rms.
  __device__ Pairs backward(const Pairs& x, const Pairs& d, const Pairs& gains, Pairs& d_gains) const {
    const auto times = [](float a, float b) { return a * b; };
    const float scale = inverse_rms(x);
    const Pairs product = d.with(x, times);
    d_gains = d_gains.with(product, [=](float sum, float term) { return fmaf(term, scale, sum); });
    const float along = mean(product, gains) * scale * scale;
    return d.with(gains, times).with(x, [=](float u, float value) { return fmaf(-along, value, u) * scale; });
  }
};

}  // namespace lmsmith::cuda
