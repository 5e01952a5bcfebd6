// How a program computes. Master weights, gradients of parameters and optimizer state are fp32 in all of them.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/dtype.h"

namespace lmsmith {

enum class Precision : uint8_t { fp32, tf32, bf16, fp16, fp8 };

// The type of activations and working weights. FP8 is bf16 around its matrix products.
constexpr DType storage_type(Precision precision) {
  if (precision == Precision::fp32 || precision == Precision::tf32) return DType::f32;
  return precision == Precision::fp16 ? DType::f16 : DType::bf16;
}

const char* name_of(Precision precision);
Precision parse_precision(std::string_view name);

}  // namespace lmsmith
