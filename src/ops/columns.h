// Cutting a matrix into three by its columns, as into queries, keys and values, and joining them again.
#pragma once

#include <array>

#include "ir/op.h"

namespace lmsmith {

using ColumnParts = std::array<Tensor, 3>;

struct SplitColumns {
  static constexpr const char* kName = "split_columns";
  Tensor whole;
  ColumnParts parts;

  void operands(Operands& o) { o.reads(whole).writes(parts[0], parts[1], parts[2]); }
  void backward(Tape& tape) const;  // every part must have been used
};

struct ConcatColumns {
  static constexpr const char* kName = "concat_columns";
  ColumnParts parts;
  Tensor whole;

  void operands(Operands& o) { o.reads(parts[0], parts[1], parts[2]).writes(whole); }
  void backward(Tape& tape) const;
};

ColumnParts split_columns(Recorder& r, const Tensor& x, const std::array<int64_t, 3>& widths);
Tensor concat_columns(Recorder& r, const ColumnParts& parts);

}  // namespace lmsmith
