#include "ops/loss.h"

#include <algorithm>

#include "ops/matmul.h"
#include "ops/tape.h"

namespace lmsmith {

Tensor logits(Recorder& r, const Head& head) { return linear(r, head.hidden, head.weight); }

Tensor head_loss(Recorder& r, const Head& head, int64_t chunk, const Tensor& weights) {
  const Tensor losses = r.temporary(head.hidden.rows, 1, DType::f32);
  Tape tape(r);
  const Tensor d_hidden = r.like(head.hidden);
  for (int64_t first = 0; first < head.hidden.rows; first += chunk) {
    const int64_t rows = std::min(chunk, head.hidden.rows - first);
    const Tensor hidden = head.hidden.slice_rows(first, rows);
    const Tensor scores = linear(r, hidden, head.weight);
    CrossEntropy loss{head.loss, scores, r.batch().targets.slice_rows(first, rows), losses.slice_rows(first, rows)};
    if (!weights) {
      r.emit(loss);
      continue;
    }
    loss.d_logits = scores;
    loss.weights = weights.slice_rows(first, rows);
    loss.step = r.pass().step;
    loss.result = r.pass().result;
    r.emit(loss);
    if (tape.requires_gradient(head.weight))
      r.emit(weight_gradient(scores, hidden, tape.parameter_gradient(head.weight)));
    if (tape.requires_gradient(head.hidden))
      r.emit(Matmul{.a = scores, .b = head.weight, .out = d_hidden.slice_rows(first, rows)});
  }
  if (!weights) return losses;
  tape.add_gradient(head.hidden, d_hidden);
  tape.run();
  return losses;
}

}  // namespace lmsmith
