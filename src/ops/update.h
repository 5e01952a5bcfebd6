// The ops that follow the backward pass: measuring the gradient, and moving the weights.
#pragma once

#include "ir/op.h"

namespace lmsmith {

// Sums the elements of an f32 tensor, or their squares or multiples, into one float.
struct Reduce {
  static constexpr const char* kName = "reduce";
  Tensor in;
  Total out;
  bool squares = false;
  Tensor factors;  // optional, and not with `squares`: one for each element

  void operands(Operands& o) { o.reads(in, factors).writes(out); }
};

// `settle_step` on a StepResult whose two sums are complete.
struct Clip {
  static constexpr const char* kName = "clip";
  Tensor result;
  float max_norm;  // 0 for no clipping
  bool adapt_loss_scale;

  void operands(Operands& o) { o.updates(result); }
};

// The weights that an update op moves: master <- master - rate * (direction + weight_decay * master), with
// rate = step.rate * rate_scale. Update ops leave everything as it is when result.skip is set.
struct Descent {
  Tensor master;
  Tensor working;  // gets the new master, rounded to nearest; absent where the master is the working copy
  Tensor step, result;
  float rate_scale = 1;
  float weight_decay = 0;

  void operands(Operands& o) { o.reads(step, result).updates(master).writes(working); }
};

struct AdamW {
  static constexpr const char* kName = "adamw";
  Descent descent;
  Tensor gradient, first_moment, second_moment;
  float beta1, beta2, epsilon;

  void operands(Operands& o) { descent.operands(o.reads(gradient).updates(first_moment, second_moment)); }
};

// With g = grad_factor * gradient and u = step.muon_momentum: momentum <- u momentum + (1 - u) g, then
// x = (1 - u) g + u momentum and out = x / (|x| + 1e-7). On a skipped step `out` is 0.
struct MuonMomentum {
  static constexpr const char* kName = "muon_momentum";
  Tensor gradient, momentum, out;
  Tensor step, result;

  void operands(Operands& o) { o.reads(gradient, step, result).updates(momentum).writes(out); }
};

// Descends along direction_scale * direction.
struct Descend {
  static constexpr const char* kName = "descend";
  Descent descent;
  Tensor direction;
  float direction_scale = 1;

  void operands(Operands& o) { descent.operands(o.reads(direction)); }
};

}  // namespace lmsmith
