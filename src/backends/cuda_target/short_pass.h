// Hopper's kernels for passes of a few hundred rows, where the usual tiles would leave most of the GPU idle.
#pragma once

#include "backends/cuda_target/scratch.h"
#include "ops/fused/weight_gradients.h"

namespace lmsmith::cuda {

constexpr int kSmallTileRows = 64;
constexpr int kWidestSmallTile = 96;
constexpr int kLargestGroup = 12;  // of weight gradients: their descriptions fill a kernel's 4 KiB of arguments

inline int64_t small_tiles(const Matmul& op, int64_t cols) {
  return ceil_div(op.m(), kSmallTileRows) * ceil_div(op.n(), cols);
}

bool small_tiles_take(const Abilities& abilities, const Matmul& op);

inline float* take_small_tile_sums(ScratchArena& arena, const Matmul& op) {
  return arena.take<float>(op.also.column_sums ? ceil_div(op.m(), kSmallTileRows) * op.n() : 0);
}

}  // namespace lmsmith::cuda
