// The kernels that need Hopper's own instructions. Other GPUs do the same work unfused, or through the libraries.
#pragma once

#include "backends/cuda/context.h"
#include "ops/fused/logit_gradient.h"
#include "ops/fused/matmul_dots.h"
#include "ops/fused/matmul_norm.h"
#include "ops/fused/matmul_rotary.h"
#include "ops/sparse_attention.h"

namespace lmsmith::cuda::hopper {

#ifdef LMSMITH_HOPPER
constexpr bool kBuilt = true;
#else
constexpr bool kBuilt = false;
#endif

void multiply(const Matmul& op, Context& context);
void multiply_activating(const Matmul& op, Context& context);  // `multiply`, on either side of an activation
void multiply_and_normalise(const MatmulNorm& op, Context& context);
void multiply_through_norm(const MatmulNormBackward& op, Context& context);
void multiply_and_rotate(const MatmulRotary& op, Context& context);
void multiply_with_dots(const MatmulDots& op, Context& context);
// With `choices`, each query attends only to the chunks that it has chosen.
void attend(const Attention& op, Context& context, const sparse::Choice* choices = nullptr);
void attend_backward(const AttentionBackward& op, Context& context, const sparse::Choice* choices = nullptr);
void head_gradient(const HeadGradient& op, Context& context);
void logit_gradient(const LogitGradient& op, Context& context);

}  // namespace lmsmith::cuda::hopper
