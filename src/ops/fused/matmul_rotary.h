// Made by fusion: the product that makes queries, keys and values, and the RoPE that takes its result.
#pragma once

#include "ops/attention.h"
#include "ops/matmul.h"

namespace lmsmith {

// `rotary.in` is absent, and so is `product.out` unless another op reads it, as QK-norm's backward pass does. The
// result has the bits that `rotary` alone would make of `product.out`.
struct MatmulRotary {
  static constexpr const char* kName = "matmul_rotary";
  Matmul product;
  Rotary rotary;

  void operands(Operands& o) {
    product.operands(o);
    rotary.operands(o);
  }
  double flops() const { return product.flops(); }
};

}  // namespace lmsmith
