// LayerNorm and RMSNorm.
// Moves   forward: x in, y out. Backward: x, dy and the residual's gradient in, dx out, with the gradients of the gain,
//         the bias and the bias of the layer before from the same pass.
// Floor   65,536 x 768 in bf16 at 3 TB/s: 67 us forward and 134 us backward.
// In bf16, a warp holds a forward row of up to 2,048, and a block holds any other row where nothing is wanted of the
// columns. Otherwise, a row too wide for one block has its two sums made by a kernel of their own first.
#include "backends/cuda/kernels/norm.cuh"
#include "backends/cuda/kernels/quantise.cuh"
#include "backends/cuda/kernels/row_tiles.cuh"
#include "backends/cuda/kernels/staged_rows.cuh"
#include "ops/fused/matmul_norm.h"

namespace lmsmith::cuda {
namespace {

template <class T>
struct Forward {
  static constexpr int kSums = 0;
  const T* in;
  const T* gain;
  const T* bias;
  float2* statistics;
  bool centred;
  float epsilon;
  float share;    // of one column in a mean
  bool measured;  // the statistics are already there

  __device__ static float sum_of(const Floats& x) {
    float sum = 0;
#pragma unroll
    for (const float value : x.at) sum += value;
    return sum;
  }

  __device__ static float squares_of(const Floats& x, float mean, int count) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kPack; ++j) sum = j < count ? fmaf(x[j] - mean, x[j] - mean, sum) : sum;
    return sum;
  }

  __device__ float inverse_root(float squares) const { return rsqrtf(squares * share + epsilon); }

  __device__ void operator()(const ThreadTile& tile, Floats (&x)[kThreadRows], Floats* /*sums*/) const {
    Pack<T> loaded[kThreadRows];
    tile.load_rows(loaded, in);
    const Floats g = tile.load_vector(gain, 1);
    const Floats b = tile.load_vector(bias, 0);

    float mean[kThreadRows];
    float scale[kThreadRows];
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      x[i] = widen(loaded[i]);
      mean[i] = centred ? sum_of(x[i]) * share : 0;
    }
    if (centred && !measured) block_reduce(mean);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) scale[i] = squares_of(x[i], mean[i], tile.count(i));
    if (!measured) block_reduce(scale);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (tile.count(i) == 0) continue;
      const float2 row = measured ? statistics[tile.row + i] : float2{mean[i], inverse_root(scale[i])};
      if (!measured && tile.col == 0) statistics[tile.row + i] = row;
      x[i] = normalised(x[i], row, g, b);
    }
  }

  // By one warp.
  __device__ float2 measure(int64_t row, int64_t cols) const {
    float mean = 0;
    float squares = 0;
    for (int64_t col = lane() * kPack; centred && col < cols; col += kWarp * kPack) {
      mean += sum_of(widen(load(in + row * cols + col, count_from(col, cols))));
    }
    mean = warp_reduce(mean) * share;
    for (int64_t col = lane() * kPack; col < cols; col += kWarp * kPack) {
      squares += squares_of(widen(load(in + row * cols + col, count_from(col, cols))), mean, count_from(col, cols));
    }
    const float2 found{mean, inverse_root(warp_reduce(squares))};
    if (lane() == 0) statistics[row] = found;
    return found;
  }
};

// With n the normalised input and u = dy * gain: dx = (u - mean(u) - n mean(u n)) / deviation.
template <class T>
struct Backward {
  static constexpr int kSums = 2;
  const T* in;
  const T* gain;
  const T* d_out;
  const T* residual;
  const float2* statistics;
  bool centred;
  float share;
  float2* measured;  // each row's sums of u and u n; null if the block makes them

  __device__ static void add_row_sums(const Floats& x, const Floats& dy, const Floats& g, float2 row, float* sums) {
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      sums[0] += dy[j] * g[j];
      sums[1] += dy[j] * g[j] * ((x[j] - row.x) * row.y);
    }
  }

  // Adds to `dx`, given the row's two sums, and returns n.
  __device__ Floats add_gradient(Floats& dx, const Floats& x, const Floats& dy, const Floats& g, float2 row,
                                 float2 totals) const {
    const float mean = centred ? totals.x * share : 0;
    Floats normal;
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      normal[j] = (x[j] - row.x) * row.y;
      dx[j] += (dy[j] * g[j] - mean - normal[j] * (totals.y * share)) * row.y;
    }
    return normal;
  }

  __device__ void operator()(const ThreadTile& tile, Floats (&dx)[kThreadRows], Floats* sums) const {
    Pack<T> x[kThreadRows];
    Pack<T> dy[kThreadRows];
    Pack<T> carried[kThreadRows] = {};
    float2 row[kThreadRows];
    tile.load_rows(x, in);
    tile.load_rows(dy, d_out);
    if (residual != nullptr) tile.load_rows(carried, residual);
    const Floats g = tile.load_vector(gain, 1);
    float along[2 * kThreadRows] = {};
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) row[i] = tile.count(i) > 0 ? statistics[tile.row + i] : float2{};
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) add_row_sums(widen(x[i]), widen(dy[i]), g, row[i], along + 2 * i);
    if (measured == nullptr) block_reduce(along);

#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (tile.count(i) == 0) continue;
      const float2 totals = measured == nullptr ? float2{along[2 * i], along[2 * i + 1]} : measured[tile.row + i];
      const Floats gradient = widen(afresh(dy[i]));
      dx[i] = widen(carried[i]);
      const Floats normal = add_gradient(dx[i], widen(afresh(x[i])), gradient, g, row[i], totals);
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        sums[0][j] += gradient[j] * normal[j];
        sums[1][j] += gradient[j];
      }
    }
  }

  __device__ void measure(int64_t row, int64_t cols) const {
    float sums[2] = {};
    for (int64_t col = lane() * kPack; col < cols; col += kWarp * kPack) {
      const int count = count_from(col, cols);
      add_row_sums(widen(load(in + row * cols + col, count)), widen(load(d_out + row * cols + col, count)),
                   load_optional(gain, col, count, 1), statistics[row], sums);
    }
    const float2 totals{warp_reduce(sums[0]), warp_reduce(sums[1])};
    if (lane() == 0) measured[row] = totals;
  }
};

template <class Body>
__global__ void measure_kernel(Body body, int64_t rows, int64_t cols) {
  for (int64_t row = thread_index() / kWarp; row < rows; row += thread_count() / kWarp) body.measure(row, cols);
}

// For ternary layers. A warp takes a row, and all but its first reading comes from the cache.
template <class T>
__global__ void norm_and_quantise_kernel(Forward<T> norm, T* out, int64_t rows, int cols) {
  const int64_t row = row_of_warp(rows);
  if (row < 0) return;
  const float2 statistics = norm.measure(row, cols);
  quantise_row<2>(out + row * cols, cols, [&](int col) {
    return cast<T>(normalised(widen(read_pack(norm.in + row * cols + col)), statistics,
                              load_optional(norm.gain, col, kPack, 1), load_optional(norm.bias, col, kPack, 0)));
  });
}

constexpr int kWidestHeldRow = 8 * kWarp * kPack;

// The last rows go first, since the kernel before has left them in the cache.
template <int kHeld, bool kFp8>
__global__ void __launch_bounds__(256, kHeld > 4 ? 2 : 4)
    held_rows_kernel(Forward<Bf16> norm, RowTileOutput<Bf16> out) {
  extern __shared__ uint4 shared[];
  const auto cols = static_cast<int>(out.cols);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    for (const Bf16* vector : {norm.gain, norm.bias}) {
      if (vector != nullptr) prefetch(vector, cols * static_cast<int>(sizeof(Bf16)));
    }
  }
  take_turn_early();
  const StagedRows<kTransposeRows> staged(shared, cols);
  const int height = kFp8 ? kTransposeRows : warps_per_block();
  const int64_t first_row = int64_t{gridDim.x - 1 - blockIdx.x} * height;
  Quantiser quantiser(out.fp8);
#pragma unroll 1
  for (int i = warp(); i < height && first_row + i < out.rows; i += warps_per_block()) {
    const int64_t first = (first_row + i) * cols + lane() * kPack;
    const auto for_each_held = [&](auto body) {
#pragma unroll
      for (int h = 0; h < kHeld; ++h) {
        if (const int col = h * kWarp * kPack; col + lane() * kPack < cols) body(h, col);
      }
    };
    Pack<Bf16> x[kHeld];
    for_each_held([&](int h, int col) { x[h] = read_pack(norm.in + first + col); });
    if (kFp8 && i + warps_per_block() < height && first_row + i + warps_per_block() < out.rows) {
      for (int col = lane() * 64; col < cols; col += kWarp * 64)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(norm.in + (first_row + i + warps_per_block()) * cols + col));
    }
    Moments own;
    for_each_held([&](int h, int) { own.add(widen(x[h])); });
    const float2 statistics = norm.measured ? norm.statistics[first_row + i]
                                            : Moments{warp_reduce(own.sum), warp_reduce(own.squares)}.statistics(
                                                  norm.centred, norm.share, norm.epsilon);
    if (lane() == 0 && !norm.measured) norm.statistics[first_row + i] = statistics;
    for_each_held([&](int h, int col) {
      const Pack<Bf16> y = cast<Bf16>(normalised(widen(afresh(x[h])), statistics,
                                                 widen(read_optional(norm.gain, lane() * kPack + col, 1.0F)),
                                                 widen(read_optional(norm.bias, lane() * kPack + col, 0.0F))));
      if (out.result != nullptr) write_pack(out.result + first + col, y);
      if constexpr (kFp8) {
        const uint2 bytes = quantiser.as<DType::e4m3>(y);
        if (out.fp8.plain != nullptr) *reinterpret_cast<uint2*>(out.fp8.plain + first + col) = bytes;
        staged.put(i, col + lane() * kPack, bytes);
      }
    });
  }
  if constexpr (kFp8) {
    staged.write_transposed(out.fp8.transposed, first_row, 0, out.rows);
    quantiser.report_maximum();
  }
}

void normalise_held_rows(const Norm& op, const Context& context, const Forward<Bf16>& body) {
  with_held_packs(op.in.cols, [&](auto held) {
    constexpr int kHeld = decltype(held)::value;
    const bool fp8 = static_cast<bool>(op.also.fp8_scale);
    const auto kernel = fp8 ? held_rows_kernel<kHeld, true> : held_rows_kernel<kHeld, false>;
    const int bytes = fp8 ? StagedRows<kTransposeRows>::bytes(static_cast<int>(op.in.cols)) : 0;
    const int threads = fit(context, kernel, fp8 ? 256 : 128, bytes).threads;
    launch_early(context, kernel, {dim3(ceil_div(op.in.rows, fp8 ? kTransposeRows : threads / kWarp)), threads, bytes},
                 body,
                 RowTileOutput<Bf16>{op.in.rows, op.in.cols, op.out.data<Bf16>(), nullptr, Fp8Output::of(op.also)});
  });
}

// The row of a block, of which a thread holds a few packs. The last go first here too.
class BlockRow {
 public:
  static constexpr int kHeld = 4;
  static constexpr int kMostThreads = 512;
  using Held = Pack<Bf16>[kHeld];

  __device__ explicit BlockRow(const RowTileOutput<Bf16>& out) : out_(out), quantise_(out.fp8) {}

  __device__ static int64_t index() { return gridDim.x - 1 - blockIdx.x; }

  // Calls body(h, col).
  template <class Body>
  __device__ void for_each(Body body) const {
#pragma unroll
    for (int h = 0; h < kHeld; ++h) {
      if (const auto col = static_cast<int>((h * blockDim.x + threadIdx.x) * kPack); col < out_.cols) body(h, col);
    }
  }

  __device__ void read(Held& packs, const Bf16* matrix) const {
    for_each(
        [&](int h, int col) { packs[h] = read_optional(matrix == nullptr ? matrix : matrix + first_, col, 0.0F); });
  }

  // What value(h, col) returns.
  template <class Value>
  __device__ void write(Value value) {
    for_each([&](int h, int col) {
      const Pack<Bf16> rounded = cast<Bf16>(value(h, col));
      if (out_.result != nullptr) write_pack(out_.result + first_ + col, rounded);
      if (out_.fp8.plain != nullptr) *reinterpret_cast<uint2*>(out_.fp8.plain + first_ + col) = quantise_(rounded);
    });
    quantise_.report_maximum();
  }

 private:
  const RowTileOutput<Bf16>& out_;
  Quantiser quantise_;
  int64_t first_ = index() * out_.cols;
};

__global__ void __launch_bounds__(BlockRow::kMostThreads)
    block_row_kernel(Forward<Bf16> norm, RowTileOutput<Bf16> out) {
  BlockRow row(out);
  BlockRow::Held x;
  row.read(x, norm.in);
  Moments own;
  row.for_each([&](int h, int) { own.add(widen(x[h])); });
  float sums[] = {own.sum, own.squares};
  block_reduce(sums);
  const float2 statistics = norm.measured
                                ? norm.statistics[BlockRow::index()]
                                : Moments{sums[0], sums[1]}.statistics(norm.centred, norm.share, norm.epsilon);
  if (threadIdx.x == 0 && !norm.measured) norm.statistics[BlockRow::index()] = statistics;
  row.write([&](int h, int col) {
    return normalised(widen(afresh(x[h])), statistics, widen(read_optional(norm.gain, col, 1.0F)),
                      widen(read_optional(norm.bias, col, 0.0F)));
  });
}

__global__ void __launch_bounds__(BlockRow::kMostThreads)
    block_row_kernel(Backward<Bf16> norm, RowTileOutput<Bf16> out) {
  BlockRow row(out);
  BlockRow::Held x, dy, carried;
  row.read(x, norm.in);
  row.read(dy, norm.d_out);
  row.read(carried, norm.residual);
  const float2 statistics = norm.statistics[BlockRow::index()];
  const auto gain = [&](int col) { return widen(read_optional(norm.gain, col, 1.0F)); };
  float sums[2] = {};
  row.for_each([&](int h, int col) { norm.add_row_sums(widen(x[h]), widen(dy[h]), gain(col), statistics, sums); });
  block_reduce(sums);
  row.write([&](int h, int col) {
    Floats dx = widen(carried[h]);
    norm.add_gradient(dx, widen(afresh(x[h])), widen(afresh(dy[h])), gain(col), statistics, {sums[0], sums[1]});
    return dx;
  });
}

// False, with nothing launched, if a block cannot hold a row or the byproducts need columns.
template <template <class> class Body, class T>
bool launch_block_rows(const Context& context, const Body<T>& body, const Tensor& result, const Byproducts& also) {
  if constexpr (std::is_same_v<T, Bf16>) {
    void (*kernel)(Body<T>, RowTileOutput<T>) = block_row_kernel;
    const int64_t threads = round_up(ceil_div(result.cols, BlockRow::kHeld * kPack), kWarp);
    if (result.cols % kPack != 0 || also.column_sums || also.fp8_transposed ||
        fit(context, kernel, threads).threads < threads)
      return false;
    launch(context, kernel, {dim3(result.rows), static_cast<int>(threads)}, body,
           RowTileOutput<T>{result.rows, result.cols, result.data<T>(), nullptr, Fp8Output::of(also)});
  }
  return std::is_same_v<T, Bf16>;
}

void normalise(const Norm& op, const Context& context, bool measured) {
  with_type(op.in.dtype, [&](auto zero) {
    using T = decltype(zero);
    const RowTiles<T, Forward<T>> tiles(context, op.out, op.also, true);
    Forward<T> body{op.in.data<T>(),
                    op.gain.data<T>(),
                    op.bias.data<T>(),
                    op.statistics.data<float2>(),
                    op.centred,
                    op.epsilon,
                    1 / static_cast<float>(op.in.cols),
                    measured};
    if (op.quantises) {
      return launch_each(context, norm_and_quantise_kernel<T>, op.in.rows * kWarp, body, op.out.data<T>(), op.in.rows,
                         static_cast<int>(op.in.cols));
    }
    if constexpr (std::is_same_v<T, Bf16>) {
      if (op.in.cols % kPack == 0 && op.in.cols <= kWidestHeldRow && !op.also.column_sums)
        return normalise_held_rows(op, context, body);
    }
    if (launch_block_rows(context, body, op.out, op.also)) return;
    if (!measured && !tiles.spans_rows()) {
      launch_over(context, measure_kernel<Forward<T>>, op.in.rows * kWarp, body, op.in.rows, op.in.cols);
      body.measured = true;
    }
    tiles.run(body);
  });
}

void forward(const Norm& op, Context& context) { normalise(op, context, false); }
void forward_again(const NormAgain& op, Context& context) { normalise(op.norm, context, true); }

void backward(const NormBackward& op, Context& context) {
  with_type(op.in.dtype, [&](auto zero) {
    using T = decltype(zero);
    const RowTiles<T, Backward<T>> tiles(context, op.d_in, op.also, true);
    ScratchArena scratch(context.scratch);
    const Backward<T> body{op.in.data<T>(),
                           op.gain.data<T>(),
                           op.d_out.data<T>(),
                           op.residual.data<T>(),
                           op.statistics.data<float2>(),
                           op.centred,
                           1 / static_cast<float>(op.in.cols),
                           tiles.spans_rows() ? nullptr : take_row_statistics(scratch, op.in).data<float2>()};
    if (!op.d_gain && !op.d_bias && launch_block_rows(context, body, op.d_in, op.also)) return;
    if (body.measured != nullptr)
      launch_over(context, measure_kernel<Backward<T>>, op.in.rows * kWarp, body, op.in.rows, op.in.cols);
    tiles.run(body, scratch, {op.d_gain, op.d_bias});
  });
}

}  // namespace

void add_norm_kernels(Kernels& kernels) {
  kernels.add(forward);
  kernels.add(forward_again);
  kernels.add(backward);
}

}  // namespace lmsmith::cuda
