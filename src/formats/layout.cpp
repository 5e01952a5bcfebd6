#include "formats/layout.h"

#include <algorithm>

#include "core/fail.h"
#include "formats/floats.h"

namespace lmsmith {

std::vector<Piece> pieces_of(const Parameter& parameter, const Layout& layout) {
  constexpr std::string_view kBlock = "blk.";
  std::string_view layer = parameter.name;
  std::string prefix;
  if (layer.starts_with(kBlock)) {
    const size_t end = layer.find('.', kBlock.size()) + 1;
    prefix = fmt::format("{}{}", layout.block_prefix, layer.substr(kBlock.size(), end - kBlock.size()));
    layer.remove_prefix(end);
  }
  const std::string_view suffix = layer.substr(std::min(layer.rfind('.'), layer.size()));
  layer.remove_suffix(suffix.size());

  const auto listed = std::ranges::find(layout.renamings, layer, &Renaming::ours);
  const Renaming renaming = listed != layout.renamings.end() ? *listed : Renaming{layer, {layer}};
  std::vector<Piece> pieces;
  int64_t first = 0;
  for (const std::string_view name : renaming.theirs) {
    const int64_t rows = renaming.theirs.size() == 1 ? parameter.rows : parameter.parts.at(pieces.size());
    Piece piece{fmt::format("{}{}{}", prefix, name, suffix), first, rows, parameter.cols, parameter.shape()};
    if (piece.shape.size() == 2) {
      piece.transposed = renaming.arrangement == Arrangement::transposed;
      piece.shape = piece.transposed ? Shape{piece.cols, rows} : Shape{rows, piece.cols};
    }
    first += piece.size();
    pieces.push_back(std::move(piece));
  }
  return pieces;
}

void gather_pieces(const std::vector<Piece>& pieces, const ReadPiece& read, float* values) {
  for (const Piece& piece : pieces) {
    std::vector<float> stored(piece.transposed ? piece.size() : 0);
    read(piece, piece.transposed ? stored.data() : values + piece.first);
    if (piece.transposed) transpose(stored.data(), piece.shape[0], piece.shape[1], values + piece.first);
  }
}

void scatter_pieces(const Parameters& parameters, const WeightSource& weights,
                    const std::function<std::vector<Piece>(const Parameter&)>& cut, const WritePiece& write) {
  std::vector<float> values;
  for (const Parameter& parameter : parameters.list()) {
    values.resize(parameter.size());
    weights(parameter, values.data());
    for (const Piece& piece : cut(parameter)) {
      const std::span ours = std::span(values).subspan(piece.first, piece.size());
      std::vector<float> stored(piece.transposed ? piece.size() : 0);
      if (piece.transposed) transpose(ours.data(), piece.rows, piece.cols, stored.data());
      write(parameter, piece, piece.transposed ? std::span(stored) : ours);
    }
  }
}

}  // namespace lmsmith
