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

// Four values, saturated, with the first in the lowest byte.
template <DType kType>
__device__ uint32_t fp8_word([[maybe_unused]] float a, [[maybe_unused]] float b, [[maybe_unused]] float c,
                             [[maybe_unused]] float d) {
  uint32_t word = 0;
#if __CUDA_ARCH__ >= 890
#define LMSMITH_FP8_WORD(type)                                                                     \
  asm("{ .reg .b16 low, high; cvt.rn.satfinite." type "x2.f32 low, %2, %1; cvt.rn.satfinite." type \
      "x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"                                            \
      : "=r"(word)                                                                                 \
      : "f"(a), "f"(b), "f"(c), "f"(d))
  if constexpr (kType == DType::e5m2) LMSMITH_FP8_WORD("e5m2");
  if constexpr (kType == DType::e4m3) LMSMITH_FP8_WORD("e4m3");
#else
  __trap();  // the back end offers FP8 only where its code was built for it
#endif
  return word;
}

// Called by whole warps. A maximum is the same in any order.
__device__ inline void report_maximum(Fp8Scale* scale, float own) {
  const float maximum = warp_reduce<Max>(own);
  if (lane() == 0 && maximum > __ldcg(&scale->maximum))
    atomicMax(reinterpret_cast<int*>(&scale->maximum), __float_as_int(maximum));
}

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
    Floats x = widen(values);
#pragma unroll
    for (float& value : x.at) value *= inverse_unit_;
    return {fp8_word<kType>(x[0], x[1], x[2], x[3]), fp8_word<kType>(x[4], x[5], x[6], x[7])};
  }

  __device__ uint2 operator()(const Pack<Bf16>& values) {
    return e5m2_ ? as<DType::e5m2>(values) : as<DType::e4m3>(values);
  }

  __device__ void report_maximum() const {
    if (scale_ == nullptr) return;
    cuda::report_maximum(scale_, fmaxf(__uint_as_float(maxima_ << 16), __uint_as_float(maxima_ & 0xffff0000U)));
  }

 private:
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
