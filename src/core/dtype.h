// Element types, and conversion between them and fp32 on the host.
#pragma once

#include <cstdint>
#include <cstring>

namespace lmsmith {

enum class DType : uint8_t { f32, bf16, f16, e4m3, e5m2, i32, u8 };

constexpr int64_t size_of(DType type) {
  switch (type) {
    case DType::f32:
    case DType::i32: return 4;
    case DType::bf16:
    case DType::f16: return 2;
    default: return 1;
  }
}

constexpr bool is_fp8(DType type) { return type == DType::e4m3 || type == DType::e5m2; }

const char* name_of(DType type);

inline float from_bf16(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  float value = 0;
  std::memcpy(&value, &wide, sizeof value);
  return value;
}

// Rounds to nearest even; NaN stays NaN.
inline uint16_t to_bf16(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return static_cast<uint16_t>((bits >> 16) | 0x40U);
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

// Element `index` of an array of `type`, which need not be aligned. Stores round to nearest even; fp8 saturates.
float load_element(const void* array, DType type, int64_t index);
void store_element(void* array, DType type, int64_t index, float value);

// Copies `count` elements, converting as `store_element` does. Equal types are copied bit for bit.
void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count);

}  // namespace lmsmith
