// Made by fusion: a product and the norm, forward or backward, that takes its result.
#pragma once

#include "ops/matmul.h"
#include "ops/norm.h"

namespace lmsmith {

struct MatmulNorm {
  static constexpr const char* kName = "matmul_norm";
  Matmul product;
  Norm norm;

  void operands(Operands& o) {
    product.operands(o);
    norm.operands(o);
  }
  double flops() const { return product.flops(); }
};

// Recomputes a MatmulNorm's normalised rows alone. From the statistics that it left, they have the same bits.
struct NormAgain {
  static constexpr const char* kName = "norm_again";
  Norm norm;

  void operands(Operands& o) {
    norm.also.operands(o.reads(norm.in, norm.gain, norm.bias, norm.statistics).writes(norm.out));
  }
};

// The product's result is never stored.
struct MatmulNormBackward {
  static constexpr const char* kName = "matmul_norm_backward";
  Matmul product;
  NormBackward norm;

  void operands(Operands& o) {
    product.operands(o);
    norm.operands(o);
  }
  double flops() const { return product.flops(); }
};

}  // namespace lmsmith
