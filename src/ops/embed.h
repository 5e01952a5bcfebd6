// From token ids to vectors.
#pragma once

#include "ir/op.h"

namespace lmsmith {

// out[i] = table[tokens[i]] + positions[start + i % length]
struct Embed {
  static constexpr const char* kName = "embed";
  Tensor tokens, table, out;
  Tensor positions;  // optional
  Tensor start;      // one i32, when decoding; else 0
  int64_t length;    // of a sequence

  void operands(Operands& o) { o.reads(tokens, table, positions, start).writes(out); }
  void backward(Tape& tape) const;
};

// Adds each row of `d_out` to the fp32 gradients of the rows that made it, in an order that never varies.
struct EmbedBackward {
  static constexpr const char* kName = "embed_backward";
  Tensor tokens, d_out, d_table, d_positions;
  int64_t length;

  void operands(Operands& o) { o.reads(tokens, d_out).updates(d_table, d_positions); }
};

// Of the recorder's tokens.
Tensor embed(Recorder& r, const Tensor& table, const Tensor& positions = {});

}  // namespace lmsmith
