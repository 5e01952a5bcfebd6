// Made by fusion in FP8, where the head's two gradient products read only FP8 copies of the logits' gradient.
#pragma once

#include "ops/loss.h"
#include "ops/matmul.h"

namespace lmsmith {

// One chunk's losses, and those copies, from logits that are never stored.
struct LogitGradient {
  static constexpr const char* kName = "logit_gradient";
  Matmul product;     // with its result discarded
  CrossEntropy loss;  // of that result

  void operands(Operands& o) {
    product.operands(o);
    loss.operands(o);
  }
  double flops() const { return product.flops(); }
};

}  // namespace lmsmith
