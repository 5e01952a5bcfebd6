// How another format names, cuts and transposes a model's parameters.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/parameters.h"

namespace lmsmith {

// How the stored values lie, where not as ours do.
enum class Arrangement : uint8_t { same, transposed };

// Names are those of layers, without "blk.N." before them or ".weight" or ".bias" after them.
struct Renaming {
  std::string_view ours;
  std::vector<std::string_view> theirs;  // one, or one for each of the parameter's `parts`
  Arrangement arrangement = Arrangement::same;
};

// A layer that is not listed keeps its name, and of one that is listed twice the first entry counts.
struct Layout {
  using RowOrder = std::function<int64_t(int64_t)>;

  std::string_view block_prefix;  // before the block's number
  std::vector<Renaming> renamings;
  RowOrder qkv_order;     // our row for each of their stacked queries, keys and values; empty if it is the same
  float gain_offset = 0;  // a norm's gain is this plus the weight that they store
};

// One of their tensors: rows of one of our parameters, where each element of a vector counts as a row.
struct Piece {
  std::string name;
  int64_t first = 0;  // the element at which it starts, in the parameter as they order it
  int64_t rows = 0;   // as ours lie
  int64_t cols = 0;
  std::vector<int64_t> shape;  // as theirs lie
  bool transposed = false;
  Layout::RowOrder order;  // never together with `transposed`
  float offset = 0;        // ours minus theirs

  int64_t size() const { return rows * cols; }
  int64_t start_of(int64_t row) const { return order ? order(first / cols + row) * cols : first + row * cols; }
};

std::vector<Piece> pieces_of(const Parameter& parameter, const Layout& layout);

}  // namespace lmsmith
