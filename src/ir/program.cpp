#include "ir/program.h"

namespace lmsmith {

Tensor Program::allocate(int64_t rows, int64_t cols, DType dtype, Purpose purpose, Space space) {
  const Tensor tensor{.buffer = static_cast<int32_t>(buffers.size()), .dtype = dtype, .rows = rows, .cols = cols};
  buffers.push_back({.bytes = tensor.bytes(), .purpose = purpose, .space = space});
  return tensor;
}

int Program::add_routine(std::string name, Ops ops) {
  routines.push_back({std::move(name), std::move(ops)});
  return static_cast<int>(routines.size()) - 1;
}

}  // namespace lmsmith
