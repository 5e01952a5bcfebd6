// A linear layer's products for a few hundred rows, with their bias, residual, activation or derivative.
//
// A block starts while the kernels before it still run, and meanwhile fills its shared memory with weights. One
// warpgroup multiplies, and all the threads then share the epilogue.
#include "backends/cuda/capture.h"
#include "backends/cuda/hopper/short_pass/kernels.h"
#include "backends/cuda/hopper/short_pass/tile_product.cuh"
#include "backends/cuda/kernels/activation.cuh"

namespace lmsmith::cuda::hopper {
namespace {

constexpr int kFinishers = 3 * kWarpgroup;  // threads; one more warp is the producer

struct Arguments {
  CUtensorMap a, b;
  int m, n, k;
  bool b_is_ready;
  Activation activation;
  bool backward;
  const Bf16* bias;
  const Bf16* other;    // the residual, or the activation's input
  Bf16 *kept, *result;  // the first gets the activation's input, unless it is null
  float* partials;      // of the column sums: a row for each tile
};

// The sums in shared memory, after the pipeline.
template <class Product>
struct Sums {
  static constexpr int kStride = Product::kCols + 4;
  static constexpr int kSharedBytes = Product::kSharedBytes + Product::kRows * kStride * sizeof(float);

  __device__ static float* at(int row, int col) {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<float*>(reinterpret_cast<char*>(shared) + Product::kSharedBytes) + row * kStride + col;
  }
};

__device__ Floats plus(Floats a, const Pack<Bf16>& b) {
#pragma unroll
  for (int j = 0; j < kPack; ++j) a[j] += widen(b)[j];
  return a;
}

template <Activation kKind>
__device__ Pack<Bf16> activate(const Arguments& args, const Pack<Bf16>& x, const Pack<Bf16>& other) {
  return cast<Bf16>(args.backward ? times_derivative<Bf16, kKind>(widen(x), widen(other))
                                  : activated<Bf16, kKind>(widen(x)));
}

template <class Product>
__device__ void finish_tile(const Product& product, const Arguments& args) {
  constexpr int kPacks = Product::kCols / kPack;
  constexpr int kRowsATurn = kFinishers / kPacks;
  constexpr int kTurns = ceil_div(Product::kRows, kRowsATurn);
  const auto sync_finishers = [] { asm volatile("bar.sync 1, %0;" ::"n"(kFinishers) : "memory"); };
  const auto thread = static_cast<int>(threadIdx.x);
  const int rows = min(Product::kRows, args.m - product.row);
  const int cols = min(Product::kCols, args.n - product.col);
  const int col = thread % kPacks * kPack;
  const auto for_each_pack = [&](auto body) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = turn * kRowsATurn + thread / kPacks;
      if (row < rows && col < cols)
        body(turn, Sums<Product>::at(row, col), int64_t{product.row + row} * args.n + product.col + col);
    }
  };

  await_earlier_kernels();
  Pack<Bf16> bias{};
  Pack<Bf16> others[kTurns] = {};
  if (args.bias != nullptr && col < cols) bias = read_pack(args.bias + product.col + col);
  if (args.other != nullptr)
    for_each_pack([&](int turn, float*, int64_t at) { others[turn] = read_pack(args.other + at); });
  if (uniform_warp() < Product::kConsumers) {
    typename Product::Sums sums = {};
    product.consume(sums);
    Product::for_each_pair(sums, [](int row, int col, float x, float y) {
      *reinterpret_cast<float2*>(Sums<Product>::at(row, col)) = {x, y};
    });
  }
  sync_finishers();

  for_each_pack([&](int turn, float* sums, int64_t at) {
    const Floats biased = plus(read_pack(sums), bias);
    Pack<Bf16> x = cast<Bf16>(args.backward ? biased : plus(biased, others[turn]));
    if (args.kept != nullptr) write_pack(args.kept + at, x);
    if (args.activation == Activation::gelu) x = activate<Activation::gelu>(args, x, others[turn]);
    if (args.activation == Activation::relu2) x = activate<Activation::relu2>(args, x, others[turn]);
    write_pack(args.result + at, x);
    if (args.partials != nullptr) write_pack(sums, widen(x));
  });
  if (args.partials == nullptr) return;
  sync_finishers();
  if (thread >= cols) return;
  float sum = 0;
#pragma unroll 16
  for (int row = 0; row < rows; ++row) sum += *Sums<Product>::at(row, thread);
  args.partials[int64_t{blockIdx.x} * args.n + product.col + thread] = sum;
}

template <class Product>
__global__ void __launch_bounds__(kFinishers + kWarp, 1) small_tiles_kernel(const __grid_constant__ Arguments args) {
  let_next_kernel_start();
  const Product product{args.a, args.b, static_cast<int>(blockIdx.x) * Product::kRows,
                        static_cast<int>(blockIdx.y) * Product::kCols, args.k};
  product.set_up();
  if (uniform_warp() < kFinishers / kWarp) {
    finish_tile(product, args);
  } else if (elected()) {
    product.produce(args.b_is_ready);
  }
}

template <class Product>
void launch_small_tiles(const Matmul& op, Context& context) {
  ScratchArena scratch(context.scratch);
  const Arguments args{Product::A::map_of(op.a),
                       Product::B::map_of(op.b),
                       static_cast<int>(op.m()),
                       static_cast<int>(op.n()),
                       static_cast<int>(op.k()),
                       Capture::is_constant(op.b),
                       op.activation,
                       static_cast<bool>(op.activation_input),
                       op.bias.data<Bf16>(),
                       (op.residual ? op.residual : op.activation_input).data<Bf16>(),
                       op.activates() ? op.out.data<Bf16>() : nullptr,
                       op.result().data<Bf16>(),
                       take_small_tile_sums(scratch, op)};
  const Grid grid{dim3(ceil_div(op.m(), Product::kRows), ceil_div(op.n(), Product::kCols)), kFinishers + kWarp,
                  Sums<Product>::kSharedBytes};
  launch_tile_products(context, small_tiles_kernel<Product>, grid, args);
  if (op.also.column_sums) sum_partials(context, args.partials, grid.blocks.x, op.n(), &op.also.column_sums, 1);
}

template <int kCols, int kStages>
void launch_for_layout(const Matmul& op, Context& context) {
  (op.transpose_b ? launch_small_tiles<TileProduct<kSmallTileRows, kCols, kStages, false, true>>
                  : launch_small_tiles<TileProduct<kSmallTileRows, kCols, kStages, false, false>>)(op, context);
}

}  // namespace

void multiply_in_small_tiles(const Matmul& op, Context& context) {
  const bool narrow_fit = small_tiles(op, 64) <= context.abilities.multiprocessors;
  (narrow_fit ? launch_for_layout<64, 12> : launch_for_layout<kWidestSmallTile, 10>)(op, context);
}

}  // namespace lmsmith::cuda::hopper
