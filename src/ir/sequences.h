// How the rows of a pass divide into sequences, for the ops that look along one.
//
// Such an op has a `length` and optional `bounds`. Without bounds, every sequence has that length. With them (the
// `cu_seqlens` of FlashAttention), sequence s is the rows from bounds[s] up to bounds[s + 1], and none is longer.
#pragma once

#include "ir/program.h"

namespace lmsmith {

template <class SequenceOp>
int64_t count_sequences(const SequenceOp& op, int64_t rows) {
  return op.bounds ? op.bounds.size() - 1 : rows / op.length;
}

// For kernels that run on the host.
template <class SequenceOp>
Range rows_of(const SequenceOp& op, int64_t sequence) {
  if (!op.bounds) return {sequence * op.length, (sequence + 1) * op.length};
  const int32_t* bounds = op.bounds.template data<int32_t>();
  return {bounds[sequence], bounds[sequence + 1]};
}

}  // namespace lmsmith
