#include "ir/op.h"

#include <algorithm>

namespace lmsmith {
namespace {

std::vector<Tensor> select(const Operands& operands, bool Operand::*access) {
  std::vector<Tensor> tensors;
  for (const Operand& operand : operands) {
    if (operand.*access) tensors.push_back(*operand.tensor);
  }
  return tensors;
}

bool touches(const std::vector<Tensor>& tensors, const Tensor& tensor) {
  return std::ranges::any_of(tensors, [&](const Tensor& other) { return other.overlaps(tensor); });
}

}  // namespace

void Operands::add(Tensor& tensor, bool read, bool written) {
  if (tensor) push_back({&tensor, read, written});
}

std::vector<Tensor> Op::inputs() const { return select(box_->operands(), &Operand::read); }
std::vector<Tensor> Op::outputs() const { return select(box_->operands(), &Operand::written); }
bool Op::reads(const Tensor& tensor) const { return touches(inputs(), tensor); }
bool Op::writes(const Tensor& tensor) const { return touches(outputs(), tensor); }

int64_t Op::bytes_moved() const {
  int64_t bytes = 0;
  for (const Tensor& tensor : inputs()) bytes += tensor.bytes();
  for (const Tensor& tensor : outputs()) bytes += tensor.bytes();
  return bytes;
}

}  // namespace lmsmith
