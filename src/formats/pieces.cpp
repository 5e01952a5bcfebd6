#include "formats/pieces.h"

#include "formats/floats.h"

namespace lmsmith {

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
