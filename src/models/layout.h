// How another format names, cuts and transposes a model's parameters.
#pragma once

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

// A layer that is not listed keeps its name.
struct Layout {
  std::string_view block_prefix;  // before the block's number
  std::vector<Renaming> renamings;
};

// One of their tensors: consecutive rows of one of our parameters.
struct Piece {
  std::string name;
  int64_t first = 0;  // the element of the parameter at which it starts
  int64_t rows = 0;   // as ours lie
  int64_t cols = 0;
  std::vector<int64_t> shape;  // as theirs lie
  bool transposed = false;

  int64_t size() const { return rows * cols; }
};

std::vector<Piece> pieces_of(const Parameter& parameter, const Layout& layout);

}  // namespace lmsmith
