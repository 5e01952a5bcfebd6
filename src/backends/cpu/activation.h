// Activations of a run of elements, for the ops of that name and for the products that absorb them.
#pragma once

#include "backends/cpu/simd.h"
#include "ops/elementwise.h"

namespace lmsmith::cpu {

// For a gated kind, `in` and `d_in` have twice `size` elements.
void apply_activation(Activation kind, Array in, Array out, int64_t size);
void apply_slope(Activation kind, Array in, Array d_out, Array d_in, int64_t size);

}  // namespace lmsmith::cpu
