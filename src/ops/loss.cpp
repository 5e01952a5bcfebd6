#include "ops/loss.h"

#include <algorithm>

#include "ops/matmul.h"
#include "ops/tape.h"

namespace lmsmith {

Tensor logits(Recorder& r, const Head& head) { return linear(r, head.hidden, head.weight); }

void head_loss(Recorder& r, const Head& head, const Tensor& targets, const Tensor& losses, int64_t chunk) {
  const bool training = r.pass().mode == Mode::train;
  Tape tape(r);
  const Tensor d_hidden = r.like(head.hidden);
  for (int64_t first = 0; first < head.hidden.rows; first += chunk) {
    const int64_t rows = std::min(chunk, head.hidden.rows - first);
    const Tensor hidden = head.hidden.slice_rows(first, rows);
    const Tensor scores = linear(r, hidden, head.weight);
    CrossEntropy loss{head.loss, scores, targets.view(first, rows, 1), losses.view(first, rows, 1)};
    if (!training) {
      r.emit(loss);
      continue;
    }
    loss.d_logits = scores;
    loss.step = r.pass().step;
    loss.result = r.pass().result;
    r.emit(loss);
    r.emit(weight_gradient(scores, hidden, tape.parameter_gradient(head.weight)));
    r.emit(Matmul{.a = scores, .b = head.weight, .out = d_hidden.slice_rows(first, rows)});
  }
  if (!training) return;
  tape.add_gradient(head.hidden, d_hidden);
  tape.run();
}

}  // namespace lmsmith
