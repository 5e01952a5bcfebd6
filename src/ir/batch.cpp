#include "ir/batch.h"

#include <numeric>

#include "core/fail.h"
#include "core/portable.h"

namespace lmsmith {

BatchTensors BatchTensors::allocate(Program& program, int64_t sequences, int64_t length, int64_t packed_rows) {
  const int64_t rows = packed_rows > 0 ? packed_rows : sequences * length;
  const int64_t bounds = packed_rows > 0 ? sequences + 1 : 0;
  const int64_t stride = round_up(rows, 4);  // kernels load 16 bytes at a time
  const Tensor buffer = program.allocate(4 * stride + bounds, 1, DType::i32, Purpose::state);
  const auto column = [&](int64_t index) { return buffer.slice_rows(index * stride, rows); };
  BatchTensors batch{sequences, length, buffer, column(0), column(1), column(2), column(3)};
  batch.weights.dtype = DType::f32;
  if (bounds > 0) batch.bounds = buffer.slice_rows(4 * stride, bounds);
  return batch;
}

Batch::Rows Batch::add(int64_t sequences, int64_t length, int64_t start) {
  const int64_t count = sequences * length;
  const bool fits = tensors_.bounds ? length <= tensors_.length : length == tensors_.length;
  if (!fits || sequences_ + sequences > tensors_.sequences || rows_ + count > tensors_.rows())
    fail("{} more sequences of {} tokens do not fit the batch", sequences, length);

  const Rows added{column<int32_t>(tensors_.tokens).subspan(rows_, count),
                   column<int32_t>(tensors_.targets).subspan(rows_, count),
                   column<float>(tensors_.weights).subspan(rows_, count)};
  std::ranges::fill(added.tokens, 0);
  std::ranges::fill(added.targets, kNoTarget);
  std::ranges::fill(added.weights, 1.0F);
  for (int64_t i = 0; i < sequences; ++i) {
    const std::span<int32_t> positions = column<int32_t>(tensors_.positions).subspan(rows_, length);
    std::iota(positions.begin(), positions.end(), static_cast<int32_t>(start));
    rows_ += length;
    ++sequences_;
    if (tensors_.bounds) column<int32_t>(tensors_.bounds)[sequences_] = static_cast<int32_t>(rows_);
  }
  return added;
}

const void* Batch::finish() {
  while (rows_ < tensors_.rows() || sequences_ < tensors_.sequences)
    add(1, std::min(tensors_.length, tensors_.rows() - rows_));
  return bytes_.data();
}

}  // namespace lmsmith
