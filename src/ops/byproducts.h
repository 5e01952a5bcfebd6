// What else may be wanted of a matrix, and is cheapest to make while the kernel that computes it still holds it.
#pragma once

#include "ir/op.h"

namespace lmsmith {

// One tensor's FP8 scaling, in device memory: a stored value times `unit` is the real one.
struct Fp8Scale {
  float unit;
  float maximum;  // of the magnitudes seen since `unit` was chosen
};

struct Byproducts {
  Total column_sums;  // [1, cols]: a bias gradient
  Tensor fp8;         // the matrix over its scale's unit, saturated
  Tensor fp8_transposed;
  Tensor fp8_scale;  // an Fp8Scale, as two floats

  bool any() const { return column_sums || fp8_scale; }
  void operands(Operands& o) { o.writes(column_sums, fp8, fp8_transposed).updates(fp8_scale); }
};

// Makes byproducts in a pass of its own. Fusion moves them into the `also` of the op that writes `in`, where it can.
struct Derive {
  static constexpr const char* kName = "derive";
  Tensor in;
  Byproducts also;

  void operands(Operands& o) { also.operands(o.reads(in)); }
};

}  // namespace lmsmith
