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
  const std::vector<int64_t> whole = parameter.shape();
  const bool is_vector = whole.size() == 1;
  std::vector<Piece> pieces;
  int64_t first = 0;
  for (const std::string_view name : renaming.theirs) {
    const int64_t rows = renaming.theirs.size() == 1 ? whole.front() : parameter.parts.at(pieces.size());
    Piece piece{fmt::format("{}{}{}", prefix, name, suffix), first, rows, is_vector ? 1 : parameter.cols, {rows}};
    piece.transposed = !is_vector && renaming.arrangement == Arrangement::transposed;
    if (!is_vector) piece.shape.insert(piece.transposed ? piece.shape.begin() : piece.shape.end(), piece.cols);
    if (layer == "attn_qkv") piece.order = layout.qkv_order;
    if (layer.ends_with("_norm") && suffix == ".weight") piece.offset = layout.gain_offset;
    first += piece.size();
    pieces.push_back(std::move(piece));
  }
  return pieces;
}

}  // namespace lmsmith
