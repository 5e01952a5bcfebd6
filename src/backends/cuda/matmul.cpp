// Chooses the kernel for a matrix product.
#include "backends/cuda/blas.h"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/hopper/short_pass/kernels.h"
#include "backends/cuda/rwkv/rwkv.h"

namespace lmsmith::cuda {
namespace {

void multiply(const Matmul& op, Context& context) {
  if constexpr (hopper::kBuilt) {
    if (small_tiles_take(context.abilities, op)) return hopper::multiply_in_small_tiles(op, context);
    if (hopper_takes(context.abilities, op)) return hopper::multiply(op, context);
  }
  if (!op.thin) return context.blas->multiply(op, context.scratch, context);
  for (const Matmul& step : in_two_steps(op)) context.blas->multiply(step, context.scratch, context);
}

}  // namespace

void add_matmul_kernels(Kernels& kernels) {
  kernels.add(multiply);
  if constexpr (hopper::kBuilt) {
    kernels.add(hopper::head_gradient);
    kernels.add(hopper::logit_gradient);
    kernels.add(hopper::multiply_and_normalise);
    kernels.add(hopper::multiply_through_norm);
    kernels.add(hopper::multiply_and_rotate);
    kernels.add(hopper::multiply_with_dots);
    kernels.add(hopper::weight_gradients);
    hopper::add_low_rank_kernels(kernels);
    hopper::add_matmul_quantise_kernels(kernels);
  }
}

}  // namespace lmsmith::cuda
