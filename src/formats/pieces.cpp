#include "formats/pieces.h"

#include <algorithm>

#include "formats/floats.h"

namespace lmsmith {

namespace {

bool is_rearranged(const Piece& piece) { return piece.transposed || piece.order; }

void add_offset(std::span<float> values, float offset) {
  if (offset == 0) return;  // and -0 stays
  for (float& value : values) value += offset;
}

}  // namespace

void gather_pieces(const std::vector<Piece>& pieces, const ReadPiece& read, float* values) {
  for (const Piece& piece : pieces) {
    std::vector<float> copy(is_rearranged(piece) ? piece.size() : 0);
    const std::span stored = copy.empty() ? std::span(values + piece.first, piece.size()) : std::span(copy);
    read(piece, stored.data());
    add_offset(stored, piece.offset);
    if (piece.transposed) transpose(stored.data(), piece.shape[0], piece.shape[1], values + piece.first);
    for (int64_t row = 0; piece.order && row < piece.rows; ++row)
      std::copy_n(&stored[row * piece.cols], piece.cols, values + piece.start_of(row));
  }
}

void scatter_pieces(const Parameters& parameters, const WeightSource& weights,
                    const std::function<std::vector<Piece>(const Parameter&)>& cut, const WritePiece& write) {
  std::vector<float> values;
  for (const Parameter& parameter : parameters.list()) {
    values.resize(parameter.size());
    weights(parameter, values.data());
    for (const Piece& piece : cut(parameter)) {
      std::vector<float> copy(is_rearranged(piece) ? piece.size() : 0);
      const std::span stored = copy.empty() ? std::span(values).subspan(piece.first, piece.size()) : std::span(copy);
      if (piece.transposed) transpose(&values[piece.first], piece.rows, piece.cols, stored.data());
      for (int64_t row = 0; piece.order && row < piece.rows; ++row)
        std::copy_n(&values[piece.start_of(row)], piece.cols, &stored[row * piece.cols]);
      add_offset(stored, -piece.offset);
      write(parameter, piece, stored);
    }
  }
}

}  // namespace lmsmith
