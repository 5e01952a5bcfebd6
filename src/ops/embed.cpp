#include "ops/embed.h"

#include "ops/tape.h"

namespace lmsmith {

Tensor embed(Recorder& r, const Tensor& table, const Tensor& positions) {
  const Pass& pass = r.pass();
  const Tensor out = r.temporary(pass.tokens.size(), table.cols);
  r.emit(Embed{pass.tokens, table, out, positions, pass.start, pass.length});
  return out;
}

void Embed::backward(Tape& tape) const {
  tape.emit(EmbedBackward{tokens, tape.gradient(out), tape.zeroed_parameter_gradient(table),
                          tape.zeroed_parameter_gradient(positions), length});
}

}  // namespace lmsmith
