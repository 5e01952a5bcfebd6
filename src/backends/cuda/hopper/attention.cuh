// What attention's two passes share: 64 x 64 tiles, their products, and the order of the work.
#pragma once

#include "backends/cuda/hopper/pipeline.cuh"
#include "backends/cuda/hopper/subtile.cuh"
#include "ops/sparse_attention.h"

namespace lmsmith::cuda::hopper {

constexpr int kTile = kHopperHeadSize;
constexpr int kTileBytes = kTile * kSwizzleBytes;
constexpr float kScoreScale = 0.125F;  // 1 / sqrt(64)
constexpr float kExponentScale = kScoreScale * kLog2E;

// A lane's share of a tile: element i is in row `tile_row(i / 2 % 2)` and column `tile_col(i)`.
using Sums = float[32];
using Rounded = uint32_t[16];  // the same in pairs of bf16, as the left side of a product

__device__ inline int tile_row(int half) { return warp() % 4 * 16 + lane() / 4 + 8 * half; }
__device__ inline int tile_col(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

__device__ inline void round_tile(Rounded& rounded, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < 16; ++i) rounded[i] = round_pair(sums[2 * i], sums[2 * i + 1]);
}

#define LMSMITH_WGMMA_64 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" LMSMITH_NAMES_32 "}, "

__device__ inline void wgmma_64(Sums& sums, const uint32_t* a, uint64_t b) {
  asm volatile(LMSMITH_WGMMA_64 "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : LMSMITH_SUMS_32(sums, 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// Sums over the columns of both tiles, or `kDown` their rows.
template <int kAdd, int kDown>
__device__ void wgmma_64(Sums& sums, uint64_t a, uint64_t b) {
  asm volatile(LMSMITH_WGMMA_64 "%32, %33, %34, 1, 1, %35, %35;"
               : LMSMITH_SUMS_32(sums, 0)
               : "l"(a), "l"(b), "n"(kAdd), "n"(kDown));
}

template <int kAdd, int kDown>
__device__ void start_gemm(Sums& sums, uint32_t a, uint32_t b) {
  constexpr int kStep = kDown != 0 ? 128 : 2;  // descriptors count 16 bytes
  wgmma_fence();
  wgmma_64<kAdd, kDown>(sums, wgmma_descriptor(a), wgmma_descriptor(b));
#pragma unroll
  for (int step = 1; step < 4; ++step)
    wgmma_64<1, kDown>(sums, wgmma_descriptor(a) + kStep * step, wgmma_descriptor(b) + kStep * step);
  wgmma_commit();
}

// Each starts one product, as a group to wait for. This one is sums = own other^T. `own` comes from shared memory
// although it never changes: held in registers across a loop, CUDA 13.0's assembler reuses them for other values.
__device__ inline void start_qk_gemm(Sums& sums, uint32_t own, uint32_t other) { start_gemm<0, 0>(sums, own, other); }

// sums += weights other
__device__ inline void start_pv_gemm(Sums& sums, Rounded& weights, uint32_t other) {
  pin(weights);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) wgmma_64(sums, weights + 4 * step, wgmma_descriptor(other) + 128 * step);
  wgmma_commit();
}

struct AttentionShape {
  int sequences, length, queries, keys;

  template <class AttentionOp>
  static AttentionShape of(const AttentionOp& op) {
    return {static_cast<int>(op.sequences()), static_cast<int>(op.length), static_cast<int>(op.heads.queries),
            static_cast<int>(op.heads.keys)};
  }

  LMSMITH_HOST_DEVICE int tiles() const { return length / kTile; }
  LMSMITH_HOST_DEVICE int tile_pairs() const { return (tiles() + 1) / 2; }
  LMSMITH_HOST_DEVICE int sharing() const { return queries / keys; }
  __device__ int key_col(int query_head) const { return (queries + query_head / sharing()) * kTile; }
};

// A block's head, and its `rank` among that head's blocks, where the lowest must have the most work. Heads go in
// groups that fit the cache, and within a group the long blocks go first.
struct Assignment {
  int sequence, head, rank;

  __device__ Assignment(int index, int sequences, int heads, int ranks, int group) {
    const int first = index / (group * ranks) * group;
    const int within = index - first * ranks;
    const int size = min(group, sequences * heads - first);
    rank = within / size;
    sequence = (first + within % size) / heads;
    head = (first + within % size) % heads;
  }
};

// A bit for each tile of keys that a query attends to: all, if there are no choices.
__device__ inline uint32_t chosen_tiles(const sparse::Choice* choices, int64_t query) {
  static_assert(sparse::kChunk == kTile && kHopperMostMaskedTiles == 32);
  if (choices == nullptr) return ~0U;
  const sparse::Choice choice = choices[query];
  uint32_t bits = 0;
#pragma unroll
  for (const int32_t chunk : choice.chunk) bits |= chunk < 0 ? 0 : 1U << chunk;
  return bits;
}

// By a warpgroup, into shared memory that no product reads any longer.
__device__ inline void stage_tile(uint32_t staging, const Rounded& tile) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    store_matrices(subtile_address(staging, warp() % 4 * 16 + lane() % 16, 2 * step + lane() / 16),
                   {tile[4 * step], tile[4 * step + 1], tile[4 * step + 2], tile[4 * step + 3]});
  }
}

// Each of a lane's two rows has its own factor.
__device__ inline void stage_result(uint32_t staging, const Sums& sums, float upper_factor, float lower_factor) {
  Rounded tile;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float factor = i % 2 == 0 ? upper_factor : lower_factor;
    tile[i] = round_pair(sums[2 * i] * factor, sums[2 * i + 1] * factor);
  }
  stage_tile(staging, tile);
}

// By a warp.
template <DType kFp8Type>
__device__ void write_subtile(const Destination& to, uint32_t subtile, int row, int col) {
  LaneRows rows;
  read_subtile(rows, subtile);
  const LaneShare share(to, row, col);
  share.store(to.values, rows);
  share.sum_columns(rows);
  Quantiser quantiser(to.fp8);
  share.quantise<kFp8Type>(rows, quantiser);
  quantiser.report_maximum();
}

template <class... Parameters, class... Arguments>
void launch_tiles(const Context& context, void (*kernel)(Parameters...), const Grid& grid, Arguments... arguments) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes),
        "reserving shared memory");
  launch(context, kernel, grid, arguments...);
}

}  // namespace lmsmith::cuda::hopper
