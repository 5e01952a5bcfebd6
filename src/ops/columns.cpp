#include "ops/columns.h"

#include <algorithm>

#include "ops/tape.h"

namespace lmsmith {

ColumnParts split_columns(Recorder& r, const Tensor& x, const std::array<int64_t, 3>& widths) {
  SplitColumns op{.whole = x};
  std::ranges::transform(widths, op.parts.begin(), [&](int64_t width) { return r.temporary(x.rows, width, x.dtype); });
  r.emit(op);
  return op.parts;
}

void SplitColumns::backward(Tape& tape) const {
  ConcatColumns op{.whole = tape.new_gradient(whole)};
  std::ranges::transform(parts, op.parts.begin(), [&](const Tensor& part) { return tape.gradient(part); });
  tape.emit(op);
}

Tensor concat_columns(Recorder& r, const ColumnParts& parts) {
  const Tensor whole = r.temporary(parts[0].rows, parts[0].cols + parts[1].cols + parts[2].cols, parts[0].dtype);
  r.emit(ConcatColumns{parts, whole});
  return whole;
}

void ConcatColumns::backward(Tape& tape) const {
  SplitColumns op{.whole = tape.gradient(whole)};
  std::ranges::transform(parts, op.parts.begin(), [&](const Tensor& part) { return tape.new_gradient(part); });
  tape.emit(op);
}

}  // namespace lmsmith
