// The matrix product, for kernels that are made of several.
#pragma once

#include "backends/cpu/kernels.h"
#include "ops/matmul.h"

namespace lmsmith::cpu {

// In f32 or bf16, and without a thin product. Only column sums need scratch.
void multiply_blocks(const Matmul& op, Context& context);

}  // namespace lmsmith::cpu
