// FP8 for all three products of every linear layer, the head included.
#pragma once

#include <cmath>

#include "core/portable.h"
#include "ir/parameters.h"
#include "ops/byproducts.h"

namespace lmsmith {

// A layer's three operands, each with a scale of its own. Gradients need range, and are e5m2; the others are e4m3.
enum class Fp8Operand : uint8_t { input, weight, gradient };
constexpr int64_t kFp8Operands = 3;

// Chooses the unit from the last step's maximum, with room for it to grow, and starts the next measurement.
LMSMITH_HOST_DEVICE inline void rescale(Fp8Scale& scale, Fp8Operand operand) {
  float top = 448.0F / 4;
  if (operand == Fp8Operand::weight) top = 448;  // measured after the update, so it cannot grow
  if (operand == Fp8Operand::gradient) top = 57344.0F / 32;
  if (scale.maximum > 0 && scale.maximum < INFINITY) scale.unit = fmaxf(scale.maximum / top, 0x1p-60F);
  scale.maximum = 0;
}

// cuBLASLt takes a scale only at a multiple of 16 bytes.
struct alignas(16) Fp8Slot {
  Fp8Scale scale;
};

// `rescale` on each row of a table of Fp8Slot, whose rows cycle through the operands.
struct Rescale {
  static constexpr const char* kName = "rescale";
  Tensor scales;

  void operands(Operands& o) { o.updates(scales); }
};

// That op, on the host.
inline void rescale_all(const Rescale& op) {
  for (int64_t i = 0; i < op.scales.rows; ++i)
    rescale(op.scales.data<Fp8Slot>()[i].scale, static_cast<Fp8Operand>(i % kFp8Operands));
}

// Before the first step, run a micro-batch and then `rescale` this many times. A gradient is measured only as well as
// those above it were scaled, so once is not enough.
constexpr int kFp8CalibrationRounds = 3;

struct Fp8Scaling {
  Tensor scales;     // part of a checkpoint; its layout depends on the model alone
  int rescale = -1;  // the routine to run after each update
};

// Rewrites the routines that compute gradients; evaluation stays in bf16. It comes before
// fusion, which moves each quantisation into the kernel that produces the tensor. Products whose sides are not
// multiples of 16 are left alone. With `keep_weights`, the routine that starts a step quantises the weights for all of
// them, which takes two bytes a weight for the whole step.
Fp8Scaling use_fp8(Program& program, const Parameters& parameters, bool keep_weights = true);

}  // namespace lmsmith
