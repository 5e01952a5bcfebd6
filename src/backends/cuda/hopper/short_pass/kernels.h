// Products of a few hundred rows, which take so few microseconds that starting and ending them is most of the cost.
#pragma once

#include "backends/cuda/context.h"
#include "backends/cuda_target/short_pass.h"

namespace lmsmith::cuda::hopper {

void multiply_in_small_tiles(const Matmul& op, Context& context);
void weight_gradients(const WeightGradients& op, Context& context);

}  // namespace lmsmith::cuda::hopper
