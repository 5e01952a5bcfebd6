// One tile of a bf16 product for each block: a producer thread, and a consumer warpgroup for each 64 rows.
#pragma once

#include "backends/cuda/hopper/pipeline.cuh"
#include "backends/cuda/kernels/overlap.cuh"

namespace lmsmith::cuda::hopper {

constexpr int kStageDepth = 64;

#define LMSMITH_WGMMA(cols, names, rest, ...)                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32.bf16.bf16 {" names "}, " rest ";" \
               : __VA_ARGS__                                                                        \
               : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{!kTransposeB}))
#define LMSMITH_NAMES_48 \
  LMSMITH_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"

template <bool kTransposeA, bool kTransposeB, int kSums>
__device__ void add_product(float (&sums)[kSums], uint64_t a, uint64_t b) {
  if constexpr (kSums == 32)
    LMSMITH_WGMMA(64, LMSMITH_NAMES_32, "%32, %33, 1, 1, 1, %34, %35", LMSMITH_SUMS_32(sums, 0));
  if constexpr (kSums == 48) {
    LMSMITH_WGMMA(96, LMSMITH_NAMES_48, "%48, %49, 1, 1, 1, %50, %51", LMSMITH_SUMS_32(sums, 0),
                  LMSMITH_SUMS_8(sums, 32), LMSMITH_SUMS_8(sums, 40));
  }
  if constexpr (kSums == 64) {
    LMSMITH_WGMMA(128, LMSMITH_NAMES_64, "%64, %65, 1, 1, 1, %66, %67", LMSMITH_SUMS_32(sums, 0),
                  LMSMITH_SUMS_32(sums, 32));
  }
}

// A stage's part of a factor: `kSide` of its rows, or of its columns if the sum runs down the matrix.
template <int kSide, bool kDown>
struct TileFactor {
  static constexpr int kBoxCols = kDown && kSide % 64 != 0 ? 32 : 64;
  static constexpr int kRowBytes = kBoxCols * sizeof(Bf16);
  static constexpr int kBoxBytes = kRowBytes * kStageDepth;
  static constexpr int kBytes = kSide * kStageDepth * sizeof(Bf16);

  static CUtensorMap map_of(const Tensor& matrix) { return tensor_map(matrix, kDown ? kStageDepth : kSide, kRowBytes); }

  // Calls body(offset in the stage, column, row).
  template <class Body>
  __device__ static void for_each_box(int first, int k, Body body) {
    if constexpr (!kDown) body(0, k, first);
#pragma unroll
    for (int box = 0; kDown && box < kSide / kBoxCols; ++box) body(box * kBoxBytes, first + box * kBoxCols, k);
  }

  // Of the 16 terms from `k`. The top two bits give the width of the swizzle.
  __device__ static uint64_t descriptor(uint32_t start, int k) {
    return wgmma_descriptor(start, 8 * kRowBytes, kDown ? kBoxBytes : 16) +
           (uint64_t{kRowBytes < kSwizzleBytes} << 62) + (kDown ? kRowBytes : sizeof(Bf16)) * k / 16;
  }
};

template <int kTileRows, int kTileCols, int kStages, bool kTransposeA, bool kTransposeB>
struct TileProduct {
  using A = TileFactor<kTileRows, kTransposeA>;
  using B = TileFactor<kTileCols, !kTransposeB>;
  using Ring = Pipeline<kStages, A::kBytes + B::kBytes>;
  using Sums = float[kTileCols / 2];
  static constexpr int kRows = kTileRows;
  static constexpr int kCols = kTileCols;
  static constexpr int kConsumers = kRows / 16;  // warps
  static constexpr int kSharedBytes = 1024 + Ring::kBytes + Ring::kBarrierBytes;

  const CUtensorMap &a, &b;
  int row, col, depth;
  Ring ring{shared_start(), shared_start() + Ring::kBytes};

  // By the whole block, which need not have waited for earlier kernels.
  __device__ void set_up() const {
    if (threadIdx.x == 0) {
      asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" ::"l"(&a), "l"(&b));
      ring.init(1, kConsumers);
    }
    __syncthreads();
  }

  // If no earlier kernel writes B, it is fetched while they still run: into the stages, and the rest into the cache.
  __device__ void produce(bool b_is_ready) const {
    const auto load_b = [&](const Ring& to, int k) {
      to.wait_empty();
      to.full().arrive_expecting(Ring::kStageBytes);
      B::for_each_box(col, k, [&](int at, int x, int y) { tma_load(to.stage() + A::kBytes + at, b, x, y, to.full()); });
    };
    const int early = b_is_ready ? min(kStages * kStageDepth, depth) : 0;
    Ring to = ring;
#pragma unroll 1
    for (int k = 0; k < early; k += kStageDepth, ++to) load_b(to, k);
#pragma unroll 1
    for (int k = early; b_is_ready && row == 0 && k < depth; k += kStageDepth) {
      B::for_each_box(col, k, [&](int, int x, int y) {
        asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&b), "r"(x), "r"(y));
      });
    }
    await_earlier_kernels();
    to = ring;
#pragma unroll 1
    for (int k = 0; k < depth; k += kStageDepth, ++to) {
      if (k >= early) load_b(to, k);
      A::for_each_box(row, k, [&](int at, int x, int y) { tma_load(to.stage() + at, a, x, y, to.full()); });
    }
  }

  // Adds to `sums`.
  __device__ void consume(Sums& sums) const {
    const int own_rows = uniform_warp() / kWarpsAGroup * A::kBoxBytes;
    Ring from = ring;
    __builtin_assume(depth > 0);  // a way around the loop would make the assembler run the products one by one
    pin(sums);
#pragma unroll 1
    for (int k = 0; k < depth; k += kStageDepth, ++from) {
      from.wait_full();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kStageDepth; i += 16) {
        add_product<kTransposeA, kTransposeB>(sums, A::descriptor(from.stage() + own_rows, i),
                                              B::descriptor(from.stage() + A::kBytes, i));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (k > 0 && lane() == 0) (from - 1).empty().arrive();
    }
    wgmma_wait<0>();
    pin(sums);
  }

  // Calls body(row, col, x, y) for each two neighbours that a consumer holds, by their place in the tile.
  template <class Body>
  __device__ static void for_each_pair(Sums& sums, Body body) {
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i)
      body(16 * warp() + lane() / 4 + i % 2 * 8, 2 * (lane() % 4) + i / 2 * 8, sums[2 * i], sums[2 * i + 1]);
  }
};

template <class Arguments>
void launch_tile_products(const Context& context, void (*kernel)(Arguments), const Grid& grid,
                          const Arguments& arguments) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes),
        "reserving shared memory");
  launch_early(context, kernel, grid, arguments);
}

}  // namespace lmsmith::cuda::hopper
