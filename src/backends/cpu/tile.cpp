#include "backends/cpu/tile.h"

#include <chrono>

#include "backends/cpu/bf16_instructions.h"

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

HWY_INLINE Vec add_products(Vec a, Vec b, Vec sum) { return hn::MulAdd(a, b, sum); }

// The tile of `p` whose first element is at (row, column).
template <auto kAddProducts, int kRows, int kVectors>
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
      sums[i][j] = kAddProducts(splat(a[i * a_row]), load(b + j * kLanes), sums[i][j]);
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

// A product of half a tile's width has registers for more rows.
constexpr int64_t tallest_tile(int64_t vectors) { return kTileVectors == 4 && vectors <= 2 ? 8 : kTileRows; }

template <auto kAddProducts, size_t... kShape>
void multiply_tiles(const Product& p, Lookahead& ahead, std::index_sequence<kShape...> /*shapes*/) {
  static constexpr std::array kTiles{
      multiply_tile<kAddProducts, std::min<int64_t>(kShape / kTileVectors + 1, tallest_tile(kShape % kTileVectors + 1)),
                    kShape % kTileVectors + 1>...};
  const int64_t tallest = tallest_tile(ceil_div(p.cols, kLanes));
  for (int64_t row = 0, rows = 0; row < p.rows; row += rows) {
    // The last two tiles share evenly, since a very short one waits on its own sums.
    const int64_t left = p.rows - row;
    rows = left <= tallest ? left : std::min(tallest, ceil_div(left, 2));
    for (int64_t column = 0; column < p.cols; column += kTileColumns) {
      const int64_t vectors = std::min(kTileVectors, ceil_div(p.cols - column, kLanes));
      kTiles[(rows - 1) * kTileVectors + vectors - 1](p, row, column, ahead);
    }
  }
}

#ifdef LMSMITH_BF16_INSTRUCTIONS
// Tiles 0 to 3 hold a square of the sums, 4 and 5 its rows of A, and 6 and 7 its columns of B.
void multiply_amx(const Product& product, Lookahead& ahead) {
  constexpr int64_t kSide = kAmxSquare / 2;
  const Product p = product;  // copies stay in registers across the instructions that touch memory
  Lookahead::Run run = ahead.run;
  const Amx amx;
  for (int64_t column = 0; column < p.cols; column += kAmxSquare) {
    for (int64_t row = 0; row < p.rows; row += kAmxSquare) {
      const auto for_sums = [&](const auto& body) {
        float* c = p.c + row * p.c_stride + column;
        body.template operator()<0>(c);
        body.template operator()<1>(c + kSide);
        body.template operator()<2>(c + kSide * p.c_stride);
        body.template operator()<3>(c + kSide * p.c_stride + kSide);
      };
      for_sums(
          [&]<int kTile>(float* c) { p.addend != nullptr ? Amx::load<kTile>(c, p.c_stride) : Amx::zero<kTile>(); });
      const float* a = p.a + row * p.a_row;
      const float* b = p.b + column / kTileColumns * p.b_panel + column % kTileColumns;
      for (int64_t step = 0; step < p.depth; step += kSide, a += kSide * p.a_step, b += kSide * p.b_stride) {
        Amx::load<4>(a, p.a_row);
        Amx::load<6>(b, p.b_stride);
        Amx::multiply<0, 4, 6>();
        Amx::load<7>(b + kSide, p.b_stride);
        Amx::multiply<1, 4, 7>();
        Amx::load<5>(a + kSide * p.a_row, p.a_row);
        Amx::multiply<2, 5, 6>();
        Amx::multiply<3, 5, 7>();
        for (int line = 0; line < 8; ++line) ahead.fetch_line(run);
      }
      for_sums([&]<int kTile>(float* c) { Amx::store<kTile>(c, p.c_stride); });
    }
  }
  ahead.run = run;
}
#endif

}  // namespace

void multiply(const Product& product, Lookahead& ahead) {
  constexpr auto kShapes = std::make_index_sequence<tallest_tile(1) * kTileVectors>();
#ifdef LMSMITH_BF16_INSTRUCTIONS
  if (product.units == Units::amx) return multiply_amx(product, ahead);
  if (product.units == Units::bf16_dot) return multiply_tiles<add_pair_products>(product, ahead, kShapes);
#endif
  multiply_tiles<add_products>(product, ahead, kShapes);
}

void multiply(const Product& product) {
  Lookahead nothing;
  multiply(product, nothing);
}

double measure_tile_flops(Units units) {
  constexpr int64_t kRows = 96;
  constexpr int64_t kDepth = 2 * kKiB;
  HWY_ALIGN float zeros[kRows + kTileColumns] = {};
  Product product{kRows, kTileColumns, kDepth, zeros, 0, 0, zeros, 0, zeros, 0};
  product.units = units;
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int trial = 0; trial < 20; ++trial) {
    const auto began = std::chrono::steady_clock::now();
    multiply(product);
    best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - began);
  }
  return (units == Units::fp32 ? 2.0 : 4.0) * kRows * kTileColumns * kDepth / best.count();
}

}  // namespace lmsmith::cpu
