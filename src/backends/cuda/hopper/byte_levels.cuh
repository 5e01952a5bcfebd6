// Between floats and bytes without the conversion instructions, which run at a fraction of the others' rate.
#pragma once

#include <cstdint>

namespace lmsmith::cuda::hopper {

// Adding this to a small number rounds it, and leaves it in the sum's lowest byte.
constexpr float kToLowestByte = 0x1.8p23F;

__device__ inline uint32_t lowest_bytes(float a, float b, float c, float d) {
  return __byte_perm(__byte_perm(__float_as_uint(a), __float_as_uint(b), 0x40),
                     __byte_perm(__float_as_uint(c), __float_as_uint(d), 0x40), 0x5410);
}

// 256 + byte / 128, in one instruction.
__device__ inline float biased_byte(uint32_t word, int index) {
  return __uint_as_float(__byte_perm(word, 0x43800000, 0x7604 + index * 16));
}

}  // namespace lmsmith::cuda::hopper
