// Matrix products. The output is cut into blocks, one a task. A task packs a slab of B so that it lies in the L2 cache
// in the order that tiles read it, and passes A over it a band of rows at a time. Each band is finished (rounded,
// activated, summed) while it is still in the cache, and fetches what the next one needs while it multiplies.
#include "backends/cpu/matmul.h"

#include <limits>

#include "backends/cpu/activation.h"
#include "backends/cpu/fp8.h"
#include "backends/cpu/pack.h"

namespace lmsmith::cpu {
namespace {

constexpr int64_t kTallestBand = band_rows(Units::amx);
constexpr int64_t kBlockRows = 11 * kTallestBand;
constexpr int64_t kFewRows = 16;
constexpr int64_t kRowsTogether = 4;

// A thread's workspace.
struct Packed {
  float b[kSlabDepth * kSlabColumns];
  float a[kTallestBand * kBandStride];
  float sums[kBlockRows * kSlabColumns];  // where they cannot be kept in the output itself
};
static_assert(sizeof(Packed) <= kWorkspaceFloats * sizeof(float));

struct Span {
  int64_t first = 0, size = 0;

  int64_t end() const { return first + size; }
  // The piece that starts `offset` in, which is empty past the end.
  Span piece(int64_t offset, int64_t most) const {
    return {first + offset, std::clamp<int64_t>(size - offset, 0, most)};
  }
};

struct Block {
  int64_t product = 0;  // of the batch
  Span rows, cols;
};

// Completes rows of the output. `sums` has their bare products, unless it is null and the tiles have stored them.
void finish(const Matmul& op, const Block& block, Matrix sums, Array column_sums) {
  if (!sums && op.activation == Activation::none && !column_sums) return;
  const int64_t size = block.cols.size;
  const Array bias = Array(op.bias) + block.cols.first;
  for (int64_t i = 0; i < block.rows.size; ++i) {
    const int64_t first = (block.product * op.m() + block.rows.first + i) * op.n() + block.cols.first;
    const Array out = Array(op.out) + first;
    if (const Array sum = sums[i]) {
      const Array residual = Array(op.residual) + first;
      for_lanes(size, [&, scale = op.scale, residual_scale = op.residual_scale](Lanes at) LMSMITH_INLINE {
        Vec value = scale * sum[at];
        if (bias) value += bias[at];
        if (residual) value += residual_scale * residual[at];
        out.set(at, value);
      });
    }
    const Array result = op.activates() ? Array(op.activated) + first : out;
    if (op.activates()) apply_activation(op.activation, out, result, size);
    if (op.activation_input) apply_slope(op.activation, Array(op.activation_input) + first, out, out, size);
    if (column_sums) add_scaled(column_sums + block.cols.first, 1, result, size);
  }
}

// Of the ways to cut the output into blocks, the one whose busiest thread ends first.
class Grid {
 public:
  Grid(const Matmul& op, Units units, int threads) : m_(op.m()), n_(op.n()), batch_(op.batch) {
    // What it costs to bring in an element of A or B, counted in multiplications.
    constexpr int64_t kCostOfA = 8;
    constexpr int64_t kCostOfB = 16;
    int64_t least = std::numeric_limits<int64_t>::max();
    const int64_t fewest = ceil_div(m_, kBlockRows);
    for (int64_t cuts = fewest; cuts < fewest + threads; ++cuts) {
      const int64_t rows = std::min(round_up(ceil_div(m_, cuts), units == Units::amx ? kAmxSquare : kTileRows), m_);
      for (int64_t cols = kSlabColumns; cols > 0; cols -= kTileColumns) {
        const int64_t rounds = ceil_div(batch_ * ceil_div(m_, rows) * ceil_div(n_, cols), threads);
        const int64_t cost = rounds * (rows * cols + kCostOfA * rows + kCostOfB * cols);
        if (cost >= least) continue;
        least = cost;
        rows_ = rows;
        cols_ = cols;
      }
    }
  }

  int64_t size() const { return batch_ * ceil_div(m_, rows_) * ceil_div(n_, cols_); }

  // Empty past the end.
  Block operator[](int64_t index) const {
    if (index >= size()) return {};
    const int64_t across = ceil_div(n_, cols_);
    const int64_t down = ceil_div(m_, rows_);
    return {index / across / down, Span{0, m_}.piece(index / across % down * rows_, rows_),
            Span{0, n_}.piece(index % across * cols_, cols_)};
  }

 private:
  int64_t m_, n_, batch_;
  int64_t rows_ = 1, cols_ = 1;
};

// A block, and the stretch of the inner dimension that one slab covers.
struct Slab {
  Block block;
  Span depth;
};

// Whether tiles can keep their sums in the output itself.
bool adds_up_in_place(const Matmul& op, Units units) {
  if (op.out.dtype != DType::f32) return false;
  if (units != Units::amx) return op.n() % kLanes == 0;
  const bool plain = op.scale == 1 && !op.bias && (!op.residual || (op.residual == op.out && op.residual_scale == 1));
  return plain && op.m() % kAmxSquare == 0 && op.n() % kAmxSquare == 0;
}

// Multiplies blocks on one thread.
class BlockMultiplier {
 public:
  BlockMultiplier(const Matmul& op, const Context& context, int thread, Array column_sums)
      : op_(op),
        units_(context.units_for(op.a.dtype)),
        in_place_(adds_up_in_place(op, units_)),
        packed_(*reinterpret_cast<Packed*>(context.workspace(thread))),
        column_sums_(column_sums) {}

  void run(const Block& block, const Block& next_block) const {
    // Every tile touches the whole of a transposed band of floats, which must therefore fit the L1 cache.
    const int64_t deepest = units_ != Units::fp32 ? 2 * kSlabDepth : kSlabDepth / (op_.transpose_a ? 2 : 1);
    const int64_t depth = round_up(ceil_div(op_.k(), ceil_div(op_.k(), deepest)), 2 * kLanes);
    const Span inner{0, op_.k()};
    for (int64_t p = 0; p < op_.k(); p += depth) {
      const Span rest = inner.piece(p + depth, depth);
      run({block, inner.piece(p, depth)}, rest.size > 0 ? Slab{block, rest} : Slab{next_block, inner.piece(0, depth)});
    }
  }

 private:
  Matrix corner(const Tensor& tensor, const Block& block, int64_t row, int64_t column) const {
    return Matrix(tensor).from(block.product * (tensor.rows / op_.batch) + row, column);
  }
  Source source(const Tensor& tensor, const Slab& slab, Span items, bool by_item) const {
    if (items.size == 0) return {};
    return {by_item ? corner(tensor, slab.block, items.first, slab.depth.first)
                    : corner(tensor, slab.block, slab.depth.first, items.first),
            items.size, slab.depth.size, by_item};
  }
  Source a_of(const Slab& slab, Span rows) const { return source(op_.a, slab, rows, !op_.transpose_a); }
  Source b_of(const Slab& slab) const { return source(op_.b, slab, slab.block.cols, op_.transpose_b); }
  Matrix like_out(const Tensor& tensor, const Slab& slab, Span rows) const {
    return corner(tensor, slab.block, rows.first, slab.block.cols.first);
  }

  // What the band at `offset` fetches: all that the next band touches, and its share of the next slab.
  Lookahead look_ahead(const Slab& slab, const Slab& next_slab, int64_t offset) const {
    Lookahead ahead;
    const int64_t height = slab.block.rows.size;
    const int64_t end = std::min(offset + band_rows(units_), height);
    const Slab& coming = end == height ? next_slab : slab;
    const Span rows = coming.block.rows.piece(end % height, band_rows(units_));
    const Source a = a_of(coming, rows);
    ahead.add(a.start, a.stored_rows(), a.stored_cols());

    const auto add = [&](const Tensor& tensor) {
      ahead.add(like_out(tensor, coming, rows), rows.size, coming.block.cols.size);
    };
    const bool finishes = coming.depth.end() == op_.k();
    if (op_.residual != op_.out && (in_place_ ? coming.depth.first == 0 : finishes)) add(op_.residual);
    if (in_place_ || finishes) add(op_.out);
    if (finishes) add(op_.activates() ? op_.activated : op_.activation_input);

    const Source b = b_of(next_slab);
    const int64_t first = b.stored_rows() * offset / height;
    ahead.add(b.start.from(first, 0), b.stored_rows() * end / height - first, b.stored_cols());
    return ahead;
  }

  void run(const Slab& slab, const Slab& next_slab) const {
    const Block& block = slab.block;
    Product product{.scale = in_place_ ? op_.scale : 1, .units = units_};
    pack_slab(b_of(slab), packed_.b, product);
    for (int64_t offset = 0; offset < block.rows.size; offset += band_rows(units_)) {
      const Span rows = block.rows.piece(offset, band_rows(units_));
      pack_band(a_of(slab, rows), packed_.a, product);
      const Matrix sums =
          in_place_ ? like_out(op_.out, slab, rows) : Matrix(packed_.sums, kSlabColumns).from(offset, 0);
      product.c = sums.start.floats();
      product.c_stride = sums.stride;
      if (slab.depth.first > 0) {
        product.addend = product.c;
      } else if (in_place_) {
        product.bias = (Array(op_.bias) + block.cols.first).floats();
        product.addend = like_out(op_.residual, slab, rows).start.floats();
        product.addend_scale = op_.residual_scale;
      }
      Lookahead ahead = look_ahead(slab, next_slab, offset);
      multiply(product, ahead);
      if (slab.depth.end() < op_.k()) continue;
      finish(op_, {block.product, rows, block.cols}, in_place_ ? Matrix() : sums, column_sums_);
    }
  }

  const Matmul& op_;
  Units units_;
  bool in_place_;
  Packed& packed_;
  Array column_sums_;
};

// A word holds one f32, or two bf16, which one instruction each turns into floats.
template <int kTerms>
HWY_INLINE Vec term_of(Vec words, int term) {
  if constexpr (kTerms == 1) return words;
  const hn::RebindToUnsigned<Floats> bits;
  const auto both = hn::BitCast(bits, words);
  return hn::BitCast(Floats(), term == 0 ? hn::ShiftLeft<16>(both) : both & hn::Set(bits, 0xffff0000U));
}

// The bytes after the start of a row that are fetched while it is read: `pace` for each word.
struct Ahead {
  int64_t first, pace;
};

// sums[i][j * apart] = x[i] . weights[j], for up to kStreams rows of weights. The rows of x take turns, a vector each.
template <int64_t kRows, int64_t kStreams, int kTerms>
HWY_NOINLINE void dot_rows(const float* x, Matrix weights, int64_t count, int64_t words, Ahead ahead, Matrix sums,
                           int64_t apart) {
  const float* rows[kStreams];
  Vec totals[kRows * kStreams];
#pragma GCC unroll 8
  for (int64_t j = 0; j < kStreams; ++j) rows[j] = weights[std::min(j, count - 1)].floats();
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kStreams; ++i) totals[i] = splat(0);
  for (int64_t at = 0; at < words; at += kLanes, ahead.first += kLanes * ahead.pace) {
#pragma GCC unroll 8
    for (int64_t j = 0; j < kStreams; ++j)
      __builtin_prefetch(reinterpret_cast<const char*>(rows[j]) + ahead.first, 0, 2);
#pragma GCC unroll 2
    for (int term = 0; term < kTerms; ++term) {
      Vec weight[kStreams];
#pragma GCC unroll 8
      for (int64_t j = 0; j < kStreams; ++j) weight[j] = term_of<kTerms>(load(rows[j] + at), term);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kRows; ++i, x += kLanes) {
        const Vec value = load(x);
#pragma GCC unroll 8
        for (int64_t j = 0; j < kStreams; ++j) totals[i * kStreams + j] += value * weight[j];
      }
      asm volatile("" : : : "memory");  // loading the words again is cheaper than the registers to keep them
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kStreams; ++i) {
    if (i % kStreams < count) sums[i / kStreams].floats()[i % kStreams * apart] = sum_of(totals[i]);
  }
}

// When decoding, the time goes on reading the weights, so they are read once, where they lie, as a few long streams.
// Where kRows at a time take several turns, each turn fetches a part of the next rows.
template <int64_t kRows, int64_t kStreams, int kTerms>
void multiply_few_rows(const Matmul& op, Context& context) {
  const int64_t turns = ceil_div(op.m(), kRows);
  const int64_t words = op.k() / kTerms;
  const Matrix a(op.a.data<float>(), words);
  const Matrix b(op.b.data<float>(), words);
  context.split(op.n(), op.k(), [&](Part part) {
    const Matrix x(context.of_thread(part.thread), kRows * op.k());
    const Matrix sums(x[turns], op.n());
    for (int64_t i = 0; i < turns * kRows * kTerms; ++i) {
      const int64_t row = i / kTerms;
      const auto term = static_cast<int>(i % kTerms);
      float* to = x[row / kRows].floats() + (term * kRows + row % kRows) * kLanes;
      const float* from = a[std::min(row, op.m() - 1)].floats();
      for (int64_t at = 0; at < words; at += kLanes)
        store(to + kRows * kTerms * at, term_of<kTerms>(load(from + at), term));
    }
    const int64_t apart = ceil_div(part.size(), kStreams);
    const int64_t pace = ceil_div(size_of(DType::f32), turns);
    for (int64_t j = 0; j < apart; ++j) {
      for (int64_t turn = 0; turn < turns; ++turn) {
        const Ahead ahead{turns == 1 ? kKiB : words * (size_of(DType::f32) + turn * pace), pace};
        dot_rows<kRows, kStreams, kTerms>(x[turn].floats(), {b[part.begin + j], apart * words},
                                          ceil_div(part.size() - j, apart), words, ahead, sums.from(turn * kRows, j),
                                          apart);
      }
    }
    finish(op, {0, {0, op.m()}, {part.begin, part.size()}}, sums, {});
  });
}

template <int kTerms>
void multiply_few_rows(const Matmul& op, Context& context) {
  if (op.m() == 1) return multiply_few_rows<1, 8, kTerms>(op, context);
  multiply_few_rows<kRowsTogether, kTileVectors == 4 ? 6 : 3, kTerms>(op, context);
}

bool has_few_rows(const Matmul& op) {
  const bool in_vectors = op.a.dtype == op.b.dtype && op.k() % (op.a.dtype == DType::f32 ? kLanes : 2 * kLanes) == 0;
  return op.m() <= kFewRows && in_vectors && op.transpose_b && !op.transpose_a && op.batch == 1 && !op.also.column_sums;
}

void multiply_large(const Matmul& op, Context& context) {
  if (is_fp8(op.a.dtype)) {
    Matmul wide = op;
    wide.a = widened(op.a, context);
    wide.b = widened(op.b, context, wide.a);
    wide.scale *= unit_of(op.a_scale) * unit_of(op.b_scale);
    return multiply_blocks(wide, context);
  }
  if (!has_few_rows(op)) return multiply_blocks(op, context);
  op.a.dtype == DType::f32 ? multiply_few_rows<1>(op, context) : multiply_few_rows<2>(op, context);
}

void matmul(const Matmul& op, Context& context) {
  if (!op.thin) return multiply_large(op, context);
  const auto [thin, large] = in_two_steps(op);
  multiply_blocks(thin, context);
  multiply_large(large, context);
}

Scratch matmul_scratch(const Matmul& op) {
  return {.per_thread = has_few_rows(op) ? round_up(op.m(), kRowsTogether) * (op.n() + op.k()) : 0,
          .per_part = op.also.column_sums ? op.n() : 0,
          .shared = is_fp8(op.a.dtype) ? (op.a.size() + op.b.size()) / 2 : 0};
}

}  // namespace

void multiply_blocks(const Matmul& op, Context& context) {
  const Grid grid(op, context.units_for(op.a.dtype), context.pool.threads());
  if (!op.also.column_sums) {
    return context.pool.run(grid.size(), [&](int64_t i, int thread) {
      BlockMultiplier(op, context, thread, {}).run(grid[i], grid[i + 1]);
    });
  }
  const int64_t parts = context.split(grid.size(), op.out.size(), [&](Part part) {
    float* sums = context.of_part(part.index);
    std::fill_n(sums, op.n(), 0.0F);
    for (int64_t i = part.begin; i < part.end; ++i)
      BlockMultiplier(op, context, part.thread, sums).run(grid[i], grid[i + 1]);
  });
  context.gather(parts, 0, op.also.column_sums);
}

void add_matmul_kernels(Kernels& kernels) { kernels.add(matmul, matmul_scratch); }

}  // namespace lmsmith::cpu
