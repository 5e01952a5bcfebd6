#include "backends/cpu/tile.h"

#include <chrono>

namespace lmsmith::cpu {
namespace {

template <int kRows, int kVectors, class Body>
HWY_INLINE void for_tile(const Body& body) {
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) body(i, j);
  }
}

// The tile of `p` whose first element is at (row, column).
template <int kRows, int kVectors>
void multiply_tile(const Product& p, int64_t row, int64_t column, Lookahead& ahead) {
  const int64_t a_row = p.a_row;
  const int64_t a_step = p.a_step;
  const int64_t b_stride = p.b_stride;
  const float* a = p.a + row * a_row;
  const float* b = p.b + column / kTileColumns * p.b_panel;
  Vec sums[kRows][kVectors];
  for_tile<kRows, kVectors>([&](int i, int j) LMSMITH_INLINE { sums[i][j] = splat(0); });

  const auto step = [&]() LMSMITH_INLINE {
    for_tile<kRows, kVectors>([&](int i, int j) LMSMITH_INLINE {
      sums[i][j] = hn::MulAdd(splat(a[i * a_row]), load(b + j * kLanes), sums[i][j]);
    });
    a += a_step;
    b += b_stride;
  };
  Lookahead::Run run = ahead.run;
  for (int64_t left = p.depth / 2; left > 0; --left) {
    ahead.fetch_line(run);
    step();
    step();
  }
  if (p.depth % 2 != 0) step();
  ahead.run = run;

  const int64_t stride = p.c_stride;
  if (p.scale != 1) for_tile<kRows, kVectors>([&](int i, int j) LMSMITH_INLINE { sums[i][j] *= splat(p.scale); });
  if (p.bias != nullptr) {
    for_tile<kRows, kVectors>([&](int i, int j) LMSMITH_INLINE { sums[i][j] += load(p.bias + column + j * kLanes); });
  }
  if (p.addend != nullptr) {
    const float* addend = p.addend + row * stride + column;
    for_tile<kRows, kVectors>([&](int i, int j) LMSMITH_INLINE {
      sums[i][j] = hn::MulAdd(splat(p.addend_scale), load(addend + i * stride + j * kLanes), sums[i][j]);
    });
  }
  float* c = p.c + row * stride + column;
  for_tile<kRows, kVectors>([&](int i, int j) LMSMITH_INLINE { store(c + i * stride + j * kLanes, sums[i][j]); });
}

template <size_t... kIndex>
constexpr auto tiles_by_shape(std::index_sequence<kIndex...> /*indices*/) {
  return std::array{multiply_tile<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

}  // namespace

void multiply(const Product& product, Lookahead& ahead) {
  static constexpr auto kTiles = tiles_by_shape(std::make_index_sequence<kTileRows * kTileVectors>());
  for (int64_t row = 0; row < product.rows; row += kTileRows) {
    const int64_t rows = std::min(kTileRows, product.rows - row);
    for (int64_t column = 0; column < product.cols; column += kTileColumns) {
      const int64_t vectors = std::min(kTileVectors, ceil_div(product.cols - column, kLanes));
      kTiles[(rows - 1) * kTileVectors + vectors - 1](product, row, column, ahead);
    }
  }
}

void multiply(const Product& product) {
  Lookahead nothing;
  multiply(product, nothing);
}

double measure_tile_flops() {
  constexpr int64_t kDepth = 64 * kKiB;
  HWY_ALIGN float zeros[kTileRows * kTileColumns] = {};
  const Product product{kTileRows, kTileColumns, kDepth, zeros, 1, 0, zeros, 0, zeros, kTileColumns};
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int trial = 0; trial < 20; ++trial) {
    const auto began = std::chrono::steady_clock::now();
    multiply(product);
    best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - began);
  }
  return 2 * kTileRows * kTileColumns * kDepth / best.count();
}

}  // namespace lmsmith::cpu
