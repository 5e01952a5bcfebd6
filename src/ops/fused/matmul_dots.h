// Made by fusion: the product that makes attention's `d_out`, and the dot products with `out` that its backward pass
// starts from.
#pragma once

#include "ops/matmul.h"

namespace lmsmith {

struct MatmulDots {
  static constexpr const char* kName = "matmul_dots";
  static constexpr int64_t kRun = 64;  // columns
  Matmul product;
  Tensor other;  // of the result's shape
  Tensor dots;   // f32, by run and row: the stored result times `other`, summed along that run

  void operands(Operands& o) {
    product.operands(o);
    o.reads(other).writes(dots);
  }
  double flops() const { return product.flops(); }
};

}  // namespace lmsmith
