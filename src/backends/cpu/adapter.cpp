// Adapters: mostly the ops' own functions, on all threads.
#include "ops/adapter.h"

#include "backends/cpu/fp8.h"
#include "backends/cpu/matmul.h"

namespace lmsmith::cpu {
namespace {

template <class T, Tensor T::*kMatrix>
void split_by_rows(const T& op, Context& context) {
  context.split((op.*kMatrix).rows, (op.*kMatrix).cols, [&](Part part) { run_rows(op, {part.begin, part.end}); });
}

// As two products, with the block-diagonal matrix written out.
void pair_products(const PairProducts& op, Context& context) {
  const Tensor d_dense = context.shared(DType::f32, op.wide.cols, op.other.cols);
  const Tensor dense = context.shared(DType::bf16, op.wide.cols, op.other.cols, d_dense);
  const Tensor wide = op.wide_scale ? widened(op.wide, context, dense) : op.wide;
  const auto multiply_scaled = [&](Matmul product) {
    product.scale = op.diagonal.scale * unit_of(op.wide_scale);
    multiply_blocks(product, context);
  };
  if (op.of_input) {
    multiply_scaled({.a = wide, .b = op.factor, .out = op.narrow, .transpose_b = true});
    return multiply_scaled(weight_gradient(op.other, wide, op.d_factor));
  }
  const Diagonal blocks{op.diagonal.parts, op.diagonal.rank};
  split_by_rows<BlockDiagonal, &BlockDiagonal::dense>({blocks, op.factor, dense}, context);
  multiply_scaled({.a = wide, .b = dense, .out = op.narrow});
  multiply_scaled(weight_gradient(wide, op.other, {d_dense}));
  split_by_rows<BlockDiagonalBackward, &BlockDiagonalBackward::d_dense>({blocks, d_dense, op.d_factor}, context);
}

Scratch pair_scratch(const PairProducts& op) {
  return {.shared = (3 * op.wide.cols * op.other.cols + (op.wide_scale ? op.wide.size() : 0)) / 2};
}

}  // namespace

void add_adapter_kernels(Kernels& kernels) {
  kernels.add(split_by_rows<MergeWeight, &MergeWeight::out>);
  kernels.add(split_by_rows<BlockDiagonal, &BlockDiagonal::dense>);
  kernels.add(split_by_rows<BlockDiagonalBackward, &BlockDiagonalBackward::d_dense>);
  kernels.add(pair_products, pair_scratch);
  kernels.add(split_by_rows<OneHot, &OneHot::out>);
  kernels.add(split_by_rows<SomeLogitGradients, &SomeLogitGradients::d_logits>);
}

}  // namespace lmsmith::cpu
