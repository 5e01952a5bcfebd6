// Matrix products. The output is cut into blocks, one a task. A task packs a slab of B so that it lies in the L2 cache
// in the order that tiles read it, and passes A over it a band of rows at a time. Each band is finished (rounded,
// activated, summed) while it is still in the cache, and fetches what the next one needs while it multiplies.
#include "ops/matmul.h"

#include <limits>

#include "backends/cpu/activation.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/tile.h"

namespace lmsmith::cpu {
namespace {

constexpr int64_t kSlabDepth = 256;
constexpr int64_t kSlabColumns = kLanes == 16 ? 256 : 128;  // processors without AVX-512 have smaller L2 caches
constexpr int64_t kBandRows = 8 * kTileRows;
constexpr int64_t kBlockRows = 22 * kBandRows;
constexpr int64_t kFewRows = 6;

// A thread's workspace.
struct Packed {
  float b[kSlabDepth * kSlabColumns];
  float a[kSlabDepth * kBandRows];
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
  Grid(const Matmul& op, int threads) : m_(op.m()), n_(op.n()), batch_(op.batch) {
    // What it costs to bring in an element of A or B, counted in multiplications.
    constexpr int64_t kCostOfA = 8;
    constexpr int64_t kCostOfB = 16;
    int64_t least = std::numeric_limits<int64_t>::max();
    const int64_t fewest = ceil_div(m_, kBlockRows);
    for (int64_t cuts = fewest; cuts < fewest + threads; ++cuts) {
      const int64_t rows = std::min(round_up(ceil_div(m_, cuts), kTileRows), m_);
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

// Part of an operand, as it is stored.
struct Stored {
  Matrix start;
  int64_t rows, cols;
};

Stored stored(const Tensor& tensor, int64_t batch, int64_t product, Span rows, Span cols, bool transposed = false) {
  if (rows.size == 0 || cols.size == 0) return {};
  if (transposed) std::swap(rows, cols);
  return {Matrix(tensor).from(product * (tensor.rows / batch) + rows.first, cols.first), rows.size, cols.size};
}

// A block, and the stretch of the inner dimension that one slab covers.
struct Slab {
  Block block;
  Span depth;

  Stored a(const Matmul& op, Span rows) const {
    return stored(op.a, op.batch, block.product, rows, depth, op.transpose_a);
  }
  Stored b(const Matmul& op) const { return stored(op.b, op.batch, block.product, depth, block.cols, op.transpose_b); }
  Stored like_out(const Matmul& op, const Tensor& tensor, Span rows) const {
    return stored(tensor, op.batch, block.product, rows, block.cols);
  }
};

void pack_b(const Matmul& op, const Slab& slab, float* to) {
  const Matrix b = slab.b(op).start;
  const int64_t depth = slab.depth.size;
  for (int64_t j = 0; j < slab.block.cols.size; j += kTileColumns) {
    const int64_t cols = std::min(kTileColumns, slab.block.cols.size - j);
    if (op.transpose_b) {
      widen_transposed(b.from(j, 0), to + j * depth, kTileColumns, cols, depth);
    } else {
      widen(b.from(0, j), to + j * depth, kTileColumns, depth, cols);
    }
  }
}

// Whether tiles can add up in the output itself.
bool sums_in_place(const Matmul& op) { return op.out.dtype == DType::f32 && op.n() % kLanes == 0; }

// What the band at `offset` needs to have fetched for those after it.
Lookahead look_ahead(const Matmul& op, const Slab& slab, const Slab& next_slab, int64_t offset) {
  Lookahead ahead;
  const auto add = [&](const Stored& part) { ahead.add(part.start, part.rows, part.cols); };
  const int64_t height = slab.block.rows.size;
  const bool last = offset + kBandRows >= height;
  const Slab& coming = last ? next_slab : slab;
  const Span rows = coming.block.rows.piece(last ? 0 : offset + kBandRows, kBandRows);
  add(coming.a(op, rows));
  if (coming.depth.first == 0 && op.residual != op.out) add(coming.like_out(op, op.residual, rows));
  if (sums_in_place(op) || coming.depth.end() == op.k()) add(coming.like_out(op, op.out, rows));
  if (coming.depth.end() == op.k()) add(coming.like_out(op, op.activates() ? op.activated : op.activation_input, rows));

  const Stored b = next_slab.b(op);
  const int64_t first = b.rows * offset / height;
  ahead.add(b.start.from(first, 0), b.rows * std::min(offset + kBandRows, height) / height - first, b.cols);
  return ahead;
}

void multiply_slab(const Matmul& op, const Slab& slab, const Slab& next_slab, Packed& packed, Array column_sums) {
  const Block& block = slab.block;
  const bool in_place = sums_in_place(op);
  pack_b(op, slab, packed.b);
  for (int64_t offset = 0; offset < block.rows.size; offset += kBandRows) {
    const Span rows = block.rows.piece(offset, kBandRows);
    Stored a = slab.a(op, rows);
    if (op.transpose_a || a.start.start.narrow()) {
      const int64_t stride = op.transpose_a ? kBandRows : kSlabDepth;
      widen(a.start, packed.a, stride, a.rows, a.cols);
      a.start = {packed.a, stride};
    }
    const Matrix c =
        in_place ? slab.like_out(op, op.out, rows).start : Matrix(packed.sums, kSlabColumns).from(offset, 0);
    Product product{.rows = rows.size,
                    .cols = block.cols.size,
                    .depth = slab.depth.size,
                    .a = a.start.start.floats(),
                    .a_row = op.transpose_a ? 1 : a.start.stride,
                    .a_step = op.transpose_a ? a.start.stride : 1,
                    .b = packed.b,
                    .b_stride = kTileColumns,
                    .c = c.start.floats(),
                    .c_stride = c.stride,
                    .b_panel = slab.depth.size * kTileColumns,
                    .scale = in_place ? op.scale : 1};
    if (slab.depth.first > 0) {
      product.addend = product.c;
    } else if (in_place) {
      product.bias = (Array(op.bias) + block.cols.first).floats();
      product.addend = slab.like_out(op, op.residual, rows).start.start.floats();
      product.addend_scale = op.residual_scale;
    }
    Lookahead ahead = look_ahead(op, slab, next_slab, offset);
    multiply(product, ahead);
    if (slab.depth.end() == op.k()) finish(op, {block.product, rows, block.cols}, in_place ? Matrix() : c, column_sums);
  }
}

void multiply_blocks(const Matmul& op, Context& context) {
  const Grid grid(op, context.pool.threads());
  const Span inner{0, op.k()};
  const int64_t deepest = op.transpose_a ? kSlabDepth / 2 : kSlabDepth;  // there every tile touches the whole band
  const int64_t depth = round_up(ceil_div(op.k(), ceil_div(op.k(), deepest)), kLanes);
  const auto multiply_block = [&](int64_t index, int thread, Array column_sums) {
    Packed& packed = *reinterpret_cast<Packed*>(context.workspace(thread));
    const Block block = grid[index];
    for (int64_t p = 0; p < op.k(); p += depth) {
      const Slab next = p + depth < op.k() ? Slab{block, inner.piece(p + depth, depth)}
                                           : Slab{grid[index + 1], inner.piece(0, depth)};
      multiply_slab(op, {block, inner.piece(p, depth)}, next, packed, column_sums);
    }
  };
  if (!op.also.column_sums) {
    return context.pool.run(grid.size(), [&](int64_t index, int thread) { multiply_block(index, thread, {}); });
  }
  const int64_t parts = context.split(grid.size(), op.out.size(), [&](Part part) {
    float* sums = context.of_part(part.index);
    std::fill_n(sums, op.n(), 0.0F);
    for (int64_t index = part.begin; index < part.end; ++index) multiply_block(index, part.thread, sums);
  });
  context.gather(parts, 0, op.also.column_sums);
}

// sums[j] = x . weights[j], for up to kStreams rows of weights that are `apart` rows from each other.
constexpr int64_t kStreams = 4;
void dot_rows(Array x, Matrix weights, int64_t count, int64_t size, float* sums) {
  constexpr int64_t kAhead = 2 * kKiB;
  Array rows[kStreams];
  Vec totals[kStreams];
#pragma GCC unroll 8
  for (int64_t j = 0; j < kStreams; ++j) {
    rows[j] = weights[std::min(j, count - 1)];
    totals[j] = splat(0);
  }
  for_lanes(size, [&](Lanes at) LMSMITH_INLINE {
    const Vec value = x[at];
#pragma GCC unroll 8
    for (int64_t j = 0; j < kStreams; ++j) {
      __builtin_prefetch((rows[j] + at.first).bytes() + kAhead, 0, 2);
      totals[j] += value * rows[j][at];
    }
  });
#pragma GCC unroll 8
  for (int64_t j = 0; j < kStreams; ++j) sums[j] = sum_of(totals[j]);
}

// When decoding, the time goes on reading the weights, so they are read once, where they lie, as a few long streams.
void multiply_few_rows(const Matmul& op, Context& context) {
  context.split(op.n(), op.k(), [&](Part part) {
    const Matrix sums(context.of_thread(part.thread), op.n());
    const int64_t apart = ceil_div(part.size(), kStreams);
    for (int64_t j = 0; j < apart; ++j) {
      const int64_t count = ceil_div(part.size() - j, apart);
      for (int64_t i = 0; i < op.m(); ++i) {
        float dots[kStreams];
        dot_rows(Matrix(op.a)[i], {Matrix(op.b)[part.begin + j], apart * op.k()}, count, op.k(), dots);
        for (int64_t s = 0; s < count; ++s) sums[i].floats()[j + s * apart] = dots[s];
      }
    }
    finish(op, {0, {0, op.m()}, {part.begin, part.size()}}, sums, {});
  });
}

bool has_few_rows(const Matmul& op) {
  return op.m() <= kFewRows && op.transpose_b && !op.transpose_a && op.batch == 1 && !op.also.column_sums;
}

void matmul(const Matmul& op, Context& context) {
  if (has_few_rows(op)) return multiply_few_rows(op, context);
  multiply_blocks(op, context);
}

Scratch matmul_scratch(const Matmul& op) {
  return {.per_thread = has_few_rows(op) ? op.out.size() : 0, .per_part = op.also.column_sums ? op.n() : 0};
}

}  // namespace

void add_matmul_kernels(Kernels& kernels) { kernels.add(matmul, matmul_scratch); }

}  // namespace lmsmith::cpu
