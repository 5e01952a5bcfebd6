// What training minimises, as a function of each token's loss: the negative log-probability of its target.
#pragma once

#include "ir/recorder.h"
#include "ops/loss.h"
#include "ops/update.h"

namespace lmsmith {

// The chunked head needs only each token's weight in the gradient, so it serves every objective. This one is next-token
// prediction; another overrides both functions.
class Objective {
 public:
  virtual ~Objective() = default;

  // Records a micro-batch's backward pass, and its share of the objective in `sum`.
  void minimise(Recorder& r, const Head& head, int64_t chunk, const Total& sum) const {
    const Tensor weights = token_weights(r, [&] { return head_loss(r, head, chunk); });
    record_sum(r, head_loss(r, head, chunk, weights), sum);
  }

 protected:
  // The objective's derivative by each token's loss. Where that depends on the losses, as DPO's does, `losses` records
  // one more pass of the head to get them.
  virtual Tensor token_weights(Recorder& r, const std::function<Tensor()>& /*losses*/) const {
    return r.batch().weights;
  }
  virtual void record_sum(Recorder& r, const Tensor& losses, const Total& sum) const {
    r.emit(Reduce{.in = losses, .out = sum, .factors = r.batch().weights});
  }
};

}  // namespace lmsmith
