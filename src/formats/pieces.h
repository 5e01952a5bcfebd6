// Between a model's parameters and another format's tensors, one parameter at a time.
#pragma once

#include <functional>
#include <span>

#include "models/layout.h"

namespace lmsmith {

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
