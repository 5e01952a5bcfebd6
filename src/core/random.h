// Counter-based random numbers: a value depends on its seed and coordinates alone, never on the order of drawing, the
// thread or the device. The generator is Philox4x32-10 (Salmon et al., 2011).
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace lmsmith {

struct RandomBits {
  uint32_t word[4];
};

LMSMITH_HOST_DEVICE inline RandomBits philox(uint64_t seed, uint32_t c0, uint32_t c1, uint32_t c2, uint32_t c3) {
  auto k0 = static_cast<uint32_t>(seed);
  auto k1 = static_cast<uint32_t>(seed >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t p = uint64_t{0xD2511F53} * c0;
    const uint64_t q = uint64_t{0xCD9E8D57} * c2;
    c0 = static_cast<uint32_t>(q >> 32) ^ c1 ^ k0;
    c1 = static_cast<uint32_t>(q);
    c2 = static_cast<uint32_t>(p >> 32) ^ c3 ^ k1;
    c3 = static_cast<uint32_t>(p);
    k0 += 0x9E3779B9;
    k1 += 0xBB67AE85;
  }
  return {{c0, c1, c2, c3}};
}

// Strictly between 0 and 1.
LMSMITH_HOST_DEVICE inline float uniform(uint32_t bits) { return (static_cast<float>(bits >> 9) + 0.5F) * 0x1p-23F; }

}  // namespace lmsmith
