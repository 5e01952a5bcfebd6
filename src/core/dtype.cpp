#include "core/dtype.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace lmsmith {
namespace {

// A binary float narrower than bf16, described by its field widths.
struct MiniFloat {
  int exponent_bits;
  int mantissa_bits;
  uint32_t largest;  // code of the largest finite value
  uint32_t nan;
  bool has_infinity;
  bool saturates;

  uint32_t sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
  int min_exponent() const { return 2 - (1 << (exponent_bits - 1)); }

  float decode(uint32_t code) const {
    const uint32_t magnitude = code & (sign_bit() - 1);
    const int exponent = static_cast<int>(magnitude >> mantissa_bits);
    const uint32_t mantissa = (magnitude & ((1U << mantissa_bits) - 1)) | (exponent > 0 ? 1U << mantissa_bits : 0);
    float value = std::ldexp(static_cast<float>(mantissa), std::max(exponent - 1, 0) + min_exponent() - mantissa_bits);
    if (magnitude > largest) {
      value = has_infinity && magnitude == largest + 1 ? std::numeric_limits<float>::infinity()
                                                       : std::numeric_limits<float>::quiet_NaN();
    }
    return (code & sign_bit()) != 0 ? -value : value;
  }

  uint32_t encode(float value) const {
    if (std::isnan(value)) return nan;
    const float magnitude = std::min(std::fabs(value), 1e30F);
    const int exponent = std::max(std::ilogb(magnitude), min_exponent());
    // A mantissa that rounds up carries into the exponent by itself.
    const auto mantissa = static_cast<uint32_t>(std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent)));
    const uint32_t code = (static_cast<uint32_t>(exponent - min_exponent()) << mantissa_bits) + mantissa;
    return (std::signbit(value) ? sign_bit() : 0) | std::min(code, saturates ? largest : largest + 1);
  }
};

constexpr MiniFloat kF16{5, 10, 0x7bff, 0x7e00, true, false};
constexpr MiniFloat kE4M3{4, 3, 0x7e, 0x7f, false, true};
constexpr MiniFloat kE5M2{5, 2, 0x7b, 0x7f, true, true};

template <class T>
T read(const void* array, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write(void* array, int64_t index, T value) {
  std::memcpy(static_cast<char*>(array) + index * sizeof(T), &value, sizeof(T));
}

}  // namespace

const char* name_of(DType type) {
  constexpr const char* kNames[] = {"fp32", "bf16", "fp16", "e4m3", "e5m2", "i32", "u8"};
  return kNames[static_cast<int>(type)];
}

float load_element(const void* array, DType type, int64_t index) {
  switch (type) {
    case DType::f32: return read<float>(array, index);
    case DType::bf16: return from_bf16(read<uint16_t>(array, index));
    case DType::f16: return kF16.decode(read<uint16_t>(array, index));
    case DType::e4m3: return kE4M3.decode(read<uint8_t>(array, index));
    case DType::e5m2: return kE5M2.decode(read<uint8_t>(array, index));
    case DType::i32: return static_cast<float>(read<int32_t>(array, index));
    case DType::u8: break;
  }
  return read<uint8_t>(array, index);
}

void store_element(void* array, DType type, int64_t index, float value) {
  switch (type) {
    case DType::f32: write(array, index, value); break;
    case DType::bf16: write(array, index, to_bf16(value)); break;
    case DType::f16: write(array, index, static_cast<uint16_t>(kF16.encode(value))); break;
    case DType::e4m3: write(array, index, static_cast<uint8_t>(kE4M3.encode(value))); break;
    case DType::e5m2: write(array, index, static_cast<uint8_t>(kE5M2.encode(value))); break;
    case DType::i32: write(array, index, static_cast<int32_t>(value)); break;
    case DType::u8: write(array, index, static_cast<uint8_t>(value)); break;
  }
}

void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  if (from_type == to_type) {
    std::copy_n(static_cast<const char*>(from), count * size_of(to_type), static_cast<char*>(to));
  } else if (from_type == DType::f32 && to_type == DType::bf16) {
    for (int64_t i = 0; i < count; ++i) write(to, i, to_bf16(read<float>(from, i)));
  } else if (from_type == DType::bf16 && to_type == DType::f32) {
    for (int64_t i = 0; i < count; ++i) write(to, i, from_bf16(read<uint16_t>(from, i)));
  } else {
    for (int64_t i = 0; i < count; ++i) store_element(to, to_type, i, load_element(from, from_type, i));
  }
}

}  // namespace lmsmith
