// Made by a pass: several layers' weight gradients in one launch. See passes/weight_gradients.h.
#pragma once

#include "core/portable.h"
#include "ops/matmul.h"

namespace lmsmith {

struct WeightGradients {
  static constexpr const char* kName = "weight_gradients";
  static constexpr int kTile = 128;

  struct Member {
    Matmul product;  // from `weight_gradient`
    Tensor squares;  // optional: gets the sum of the squares of each tile of the product's `out`
  };
  std::vector<Member> members;  // none reads or writes another's result

  static int64_t tiles_of(const Tensor& out) { return ceil_div(out.rows, kTile) * ceil_div(out.cols, kTile); }

  void operands(Operands& o) {
    for (Member& member : members) member.product.operands(o.writes(member.squares));
  }
  double flops() const {
    double sum = 0;
    for (const Member& member : members) sum += member.product.flops();
    return sum;
  }
};

}  // namespace lmsmith
