// The x86 instructions that multiply bf16. A 32-bit lane holds a pair: two neighbours along the inner dimension.
// They are written as assembly so that the compiler need not be told that the processor has them, and cannot then use
// their relatives elsewhere.
#pragma once

#include "backends/cpu/simd.h"

#ifdef __AVX512F__
#define LMSMITH_BF16_INSTRUCTIONS

namespace lmsmith::cpu {

HWY_INLINE Vec add_pair_products(Vec a, Vec b, Vec sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}

// While it lives, the thread has eight AMX tiles of 16 x 16 lanes.
struct Amx {
  Amx() {
    struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } const shapes;
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  Amx(const Amx&) = delete;
  Amx& operator=(const Amx&) = delete;
  ~Amx() { asm volatile("tilerelease"); }

  template <int kTile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  static void load(const float* from, int64_t stride) {
    asm volatile("tileloadd (%1,%2,4), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
  }
  template <int kTile>
  static void store(float* to, int64_t stride) {  // NOLINT(readability-non-const-parameter)
    asm volatile("tilestored %%tmm%c0, (%1,%2,4)" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
  }
  // sum[16, 16] += a[16, 16 pairs] b[16 pairs, 16]
  template <int kSum, int kA, int kB>
  static void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kA), "i"(kB));
  }
};

}  // namespace lmsmith::cpu

#endif
