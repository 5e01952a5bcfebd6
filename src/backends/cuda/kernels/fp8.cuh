// Making FP8 copies of values that a thread holds.
#pragma once

#include "backends/cuda/kernels/device.cuh"

namespace lmsmith::cuda {

// The FP8 part of an op's Byproducts.
struct Fp8Output {
  uint8_t* plain = nullptr;
  uint8_t* transposed = nullptr;
  Fp8Scale* scale = nullptr;
  bool e5m2 = false;

  static Fp8Output of(const Byproducts& also) {
    return {also.fp8.data<uint8_t>(), also.fp8_transposed.data<uint8_t>(), also.fp8_scale.data<Fp8Scale>(),
            (also.fp8 ? also.fp8 : also.fp8_transposed).dtype == DType::e5m2};
  }
};

class Quantiser {
 public:
  __device__ explicit Quantiser(const Fp8Output& output)
      : scale_(output.scale), inverse_unit_(scale_ == nullptr ? 1 : 1 / scale_->unit), e5m2_(output.e5m2) {}

  template <DType kType>
  __device__ uint2 as(const Pack<Bf16>& values) {
    // Magnitudes order as their bits do, two to an instruction.
    const auto& words = reinterpret_cast<const uint4&>(values);
    constexpr uint32_t kMagnitudes = 0x7fff7fff;
    const uint32_t largest = __vmaxu2(__vmaxu2(words.x & kMagnitudes, words.y & kMagnitudes),
                                      __vmaxu2(words.z & kMagnitudes, words.w & kMagnitudes));
    maxima_ = __vmaxu2(maxima_, largest);
    return convert<kType == DType::e5m2>(widen(values));
  }

  __device__ uint2 operator()(const Pack<Bf16>& values) {
    return e5m2_ ? as<DType::e5m2>(values) : as<DType::e4m3>(values);
  }

  // Called by whole warps. A maximum is the same in any order.
  __device__ void report_maximum() const {
    if (scale_ == nullptr) return;
    const float maximum =
        warp_reduce<Max>(fmaxf(__uint_as_float(maxima_ << 16), __uint_as_float(maxima_ & 0xffff0000U)));
    if (lane() == 0 && maximum > __ldcg(&scale_->maximum))
      atomicMax(reinterpret_cast<int*>(&scale_->maximum), __float_as_int(maximum));
  }

 private:
  template <bool kE5m2>
  __device__ uint2 convert([[maybe_unused]] const Floats& values) const {
    uint16_t pairs[4] = {};
#if __CUDA_ARCH__ >= 890
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float low = values[2 * i] * inverse_unit_;
      const float high = values[2 * i + 1] * inverse_unit_;
      if constexpr (kE5m2) {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(high), "f"(low));
      } else {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(high), "f"(low));
      }
    }
#else
    __trap();  // the back end offers FP8 only where its code was built for it
#endif
    return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410)};
  }

  Fp8Scale* scale_;
  float inverse_unit_;
  bool e5m2_;
  uint32_t maxima_ = 0;
};

// Four rows of four bytes become four columns.
__device__ inline uint4 transpose_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140);
  const uint32_t ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140);
  const uint32_t cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

}  // namespace lmsmith::cuda
