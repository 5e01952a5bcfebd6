#include "models/layout.h"

#include <fmt/core.h>

#include <algorithm>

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
      piece.shape = piece.transposed ? std::vector{piece.cols, rows} : std::vector{rows, piece.cols};
    }
    first += piece.size();
    pieces.push_back(std::move(piece));
  }
  return pieces;
}

}  // namespace lmsmith
