// The backward pass: each op's rule, from the last op to the first that depends on a parameter that trains.
#pragma once

#include <map>
#include <set>

#include "ir/recorder.h"

namespace lmsmith {

// Knows the gradient of every tensor so far. Activations' gradients are never changed once written: a second
// contribution records an Add, which fusion usually removes.
class Tape {
 public:
  // Covers what the recorder holds now; the new ops go to the same recorder.
  explicit Tape(Recorder& recorder);

  Recorder& recorder() { return recorder_; }
  void emit(Op op) { recorder_.emit(std::move(op)); }

  // Whether `x` is a parameter that trains, or depends on one. A rule should leave out the ops for other gradients.
  bool requires_gradient(const Tensor& x) const { return required_.contains(x.buffer); }

  // In the shape of `x`, which is a whole temporary or a reshaping of one. Absent if nothing depends on it.
  Tensor gradient(const Tensor& x) const;
  // `x` is such an activation, or a parameter.
  void add_gradient(const Tensor& x, const Tensor& gradient);
  // A new tensor for the op that is about to be emitted to write; it counts as a gradient of `x` once the rule returns.
  Tensor new_gradient(const Tensor& x);

  // Where a parameter's gradient goes; the first use in a step's first micro-batch overwrites. Absent for an absent
  // one, and a temporary that nothing reads for a frozen one.
  Total parameter_gradient(const Tensor& weight);
  // The same for an op that can only add: it is zeroed first where it has to be.
  Tensor zeroed_parameter_gradient(const Tensor& weight);

  // Runs the rules, once the gradient of the last result has been added.
  void run();

 private:
  Recorder& recorder_;
  Ops forward_;
  std::set<int32_t> required_;           // buffers
  std::map<int32_t, Tensor> gradients_;  // by buffer
  std::vector<std::pair<Tensor, Tensor>> pending_;
  std::vector<Tensor> written_;  // parameters' gradients
};

}  // namespace lmsmith
