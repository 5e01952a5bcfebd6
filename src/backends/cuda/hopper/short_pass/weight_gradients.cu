// Several layers' weight gradients in one launch, with the sums of their squares. Two blocks fit a multiprocessor, so
// that one stores while the other multiplies.
// Floor   writing 4 bytes a weight: 0.11 ms for the blocks of GPT-2 124M at 3 TB/s.
#include "backends/cuda/hopper/short_pass/kernels.h"
#include "backends/cuda/hopper/short_pass/tile_product.cuh"

namespace lmsmith::cuda::hopper {
namespace {

using Product = TileProduct<WeightGradients::kTile, WeightGradients::kTile, 3, true, false>;
constexpr int kThreads = (Product::kConsumers + 1) * kWarp;

struct Member {
  CUtensorMap a, b;
  float *out, *squares;
  int m, n, k;
  bool accumulate;
};

struct Group {
  Member members[kLargestGroup];
  int first_tiles[kLargestGroup];
  int size;
};

// Through the stages, which the product has left empty, so that a warp stores whole rows of the tile.
__device__ void store_tile(const Product& product, const Member& member, Product::Sums& sums) {
  const auto staged = [&](int row, int col) -> uint32_t {
    return product.ring.stages + (row * (Product::kCols + 8) + col) * sizeof(float);
  };
  named_barrier_sync(1);
  Product::for_each_pair(sums, [&](int row, int col, float x, float y) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(staged(row, col)), "f"(x), "f"(y) : "memory");
  });
  __syncwarp();
  const int col = product.col + 4 * lane();
#pragma unroll 4
  for (int i = 0; i < 16; ++i) {
    const int row = product.row + 16 * warp() + i;
    const auto four = load_shared<uint4>(staged(16 * warp() + i, 4 * lane()));
    store_streaming(member.out + int64_t{row} * member.n + col, &four.x, row < member.m && col < member.n);
  }
}

// Returns this thread's part of the squares.
__device__ float make_tile(const Product& product, const Member& member) {
  await_earlier_kernels();
  Product::Sums sums = {};
  if (member.accumulate) {
    const float* before = member.out + int64_t{product.row} * member.n + product.col;
    Product::for_each_pair(sums, [&](int row, int col, float& x, float& y) {
      if (row >= member.m - product.row || col >= member.n - product.col) return;
      const float2 pair = __ldcs(reinterpret_cast<const float2*>(before + int64_t{row} * member.n + col));
      x = pair.x, y = pair.y;
    });
  }
  product.consume(sums);
  float squares = 0;  // outside the matrix, the sums are zeros
#pragma unroll
  for (int i = 0; i < Product::kCols / 2; ++i) squares = fmaf(sums[i], sums[i], squares);
  store_tile(product, member, sums);
  return squares;
}

__global__ void __launch_bounds__(kThreads, 2) weight_gradients_kernel(const __grid_constant__ Group group) {
  let_next_kernel_start();
  int index = 0;
#pragma unroll
  for (int i = 1; i < kLargestGroup; ++i) index += i < group.size && blockIdx.x >= group.first_tiles[i] ? 1 : 0;
  const Member& member = group.members[index];
  const int tile = static_cast<int>(blockIdx.x) - group.first_tiles[index];
  const int across = (member.n + Product::kCols - 1) / Product::kCols;
  const Product product{member.a, member.b, tile / across * Product::kRows, tile % across * Product::kCols, member.k};
  product.set_up();
  float squares = 0;
  if (uniform_warp() < Product::kConsumers) {
    squares = make_tile(product, member);
  } else if (elected()) {
    product.produce(false);
  }
  if (member.squares == nullptr) return;
  squares = block_reduce(squares);
  if (threadIdx.x == 0) member.squares[tile] = squares;
}

}  // namespace

void weight_gradients(const WeightGradients& op, Context& context) {
  Group group{};
  int tiles = 0;
  for (const auto& [product, squares] : op.members) {
    group.first_tiles[group.size] = tiles;
    group.members[group.size++] = {Product::A::map_of(product.a), Product::B::map_of(product.b),
                                   product.out.data<float>(),     squares.data<float>(),
                                   static_cast<int>(product.m()), static_cast<int>(product.n()),
                                   static_cast<int>(product.k()), static_cast<bool>(product.residual)};
    tiles += static_cast<int>(WeightGradients::tiles_of(product.out));
  }
  launch_tile_products(context, weight_gradients_kernel, {dim3(tiles), kThreads, Product::kSharedBytes}, group);
}

}  // namespace lmsmith::cuda::hopper
