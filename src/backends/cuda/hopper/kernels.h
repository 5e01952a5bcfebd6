// The kernels that need Hopper's own instructions. Other cards do the same work unfused, or through the libraries.
#pragma once

#include "backends/cuda/context.h"
#include "ops/loss.h"

namespace lmsmith::cuda::hopper {

#ifdef LMSMITH_HOPPER
constexpr bool kBuilt = true;
#else
constexpr bool kBuilt = false;
#endif

void multiply(const Matmul& op, Context& context);
void multiply_gated(const Matmul& op, Context& context);  // `multiply`, for SwiGLU
void attend(const Attention& op, Context& context);
void attend_backward(const AttentionBackward& op, Context& context);
void head_gradient(const HeadGradient& op, Context& context);

}  // namespace lmsmith::cuda::hopper
