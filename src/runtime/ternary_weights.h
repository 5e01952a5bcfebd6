// A ternary parameter's two forms: the latent weights that are trained and saved, and the view that is computed with.
#pragma once

#include "runtime/executable.h"

namespace lmsmith {

// Records what makes the parameter's working weights from its latent ones. Stacked matrices each have their own scale.
void record_ternary_view(Recorder& recorder, const Parameter& parameter);

// From `size()` latent weights. It also sets the working weights, and overwrites `values`.
void load_ternary(Executable& executable, const Parameters& parameters, const Parameter& parameter, float* values);

// As `latent`, with the ternary view of each ternary parameter: what an export holds.
WeightSource ternary_view_of(WeightSource latent);

}  // namespace lmsmith
