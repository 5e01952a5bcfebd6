// Adapters. The merge's rounding is part of its meaning, so most of these run in fp32, from the ops' own functions.
#include "ops/adapter.h"

#include "backends/reference/kernels.h"

namespace lmsmith::reference {
namespace {

template <class T, Tensor T::*kMatrix>
void on_every_row(const T& op) {
  run_rows(op, {0, (op.*kMatrix).rows});
}

void pair_products(const PairProducts& op) {
  const Matrix wide(op.wide), factor(op.factor), other(op.other);
  const double scale = op.diagonal.scale * (op.wide_scale ? op.wide_scale.data<Fp8Scale>()->unit : 1);
  Matrix narrow = Matrix::zeros_like(op.narrow), d_factor = Matrix::zeros_like(op.factor);
  std::vector<int64_t> places(other.cols());
  for (int64_t col = 0; col < wide.cols(); ++col) {
    for (int64_t k = 0; k < other.cols(); ++k)
      places[k] = op.of_input ? k * wide.cols() + col : op.diagonal.place_of(col, k);
    for (int64_t row = 0; row < wide.rows(); ++row) {
      const double value = scale * wide(row, col);
      for (int64_t k = 0; k < other.cols(); ++k) {
        if (places[k] < 0) continue;
        narrow(row, k) += value * factor[places[k]];
        d_factor[places[k]] += value * other(row, k);
      }
    }
  }
  narrow.store(op.narrow);
  d_factor.store(op.d_factor);
}

}  // namespace

void add_adapter_kernels(Kernels& kernels) {
  kernels.add(on_every_row<MergeWeight, &MergeWeight::out>);
  kernels.add(on_every_row<BlockDiagonal, &BlockDiagonal::dense>);
  kernels.add(on_every_row<BlockDiagonalBackward, &BlockDiagonalBackward::d_dense>);
  kernels.add(pair_products);
  kernels.add(on_every_row<OneHot, &OneHot::out>);
  kernels.add(on_every_row<SomeLogitGradients, &SomeLogitGradients::d_logits>);
}

}  // namespace lmsmith::reference
