// How long a step should take, from its ops alone. No clock is read, so a choice that rests on it never varies.
#pragma once

#include "train/plan/step_program.h"

namespace lmsmith {

struct Rates {
  double flops = 0;       // a second
  double bytes = 0;       // to and from the device's memory
  double host_bytes = 0;  // between a GPU and the host
  double op_seconds = 0;  // to start one op

  // Of a typical device of its kind: good for comparing one plan with another.
  static Rates typical(bool gpu, Precision precision);
  // Scaled to this device's nominal speed: good to a factor of about two.
  static Rates of(const Backend& backend, Precision precision);
};

double expected_seconds(const StepProgram& step, const Rates& rates);

// The model's own products at the device's nominal rate. Over a step's real time, this is its MFU.
double ideal_seconds(const StepConfig& config, const Backend& backend);
// What MFU counts: forward and backward, with attention as causal and nothing recomputed.
double training_flops_per_token(const StepConfig& config);

}  // namespace lmsmith
