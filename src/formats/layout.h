// How another format names, cuts and turns a model's parameters.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/safetensors.h"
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
  Shape shape;  // as theirs lie
  bool transposed = false;

  int64_t size() const { return rows * cols; }
};

std::vector<Piece> pieces_of(const Parameter& parameter, const Layout& layout);

// Fills a parameter's values from its pieces, each of which `read` supplies as it is stored.
using ReadPiece = std::function<void(const Piece&, float* stored)>;
void gather_pieces(const std::vector<Piece>& pieces, const ReadPiece& read, float* values);
inline void gather_pieces(const Parameter& parameter, const Layout& layout, const ReadPiece& read, float* values) {
  gather_pieces(pieces_of(parameter, layout), read, values);
}

// Gives `write` every piece of every parameter in order, as it is to be stored.
using WritePiece = std::function<void(const Parameter&, const Piece&, std::span<float> stored)>;
void scatter_pieces(const Parameters& parameters, const WeightSource& weights,
                    const std::function<std::vector<Piece>(const Parameter&)>& cut, const WritePiece& write);
inline void scatter_pieces(const Parameters& parameters, const WeightSource& weights, const Layout& layout,
                           const WritePiece& write) {
  scatter_pieces(
      parameters, weights, [&](const Parameter& parameter) { return pieces_of(parameter, layout); }, write);
}

}  // namespace lmsmith
