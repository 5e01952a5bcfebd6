// FP8 with a GPU's rounding and none of its speed: products read their operands widened to bf16, which is exact.
#pragma once

#include "backends/cpu/kernels.h"
#include "ops/byproducts.h"

namespace lmsmith::cpu {

// The FP8 copies and the maximum that `also` asks for, of a matrix in bf16.
void quantise(const Tensor& in, const Byproducts& also, Context& context);

// A copy in the shared scratch, after `before`.
Tensor widened(const Tensor& fp8, Context& context, const Tensor& before = {});

inline float unit_of(const Tensor& scale) { return scale ? scale.data<Fp8Scale>()->unit : 1; }

}  // namespace lmsmith::cpu
