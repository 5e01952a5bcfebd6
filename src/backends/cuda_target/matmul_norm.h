// The scratch of a norm in the epilogue of one of Hopper's products.
#pragma once

#include "backends/cuda_target/scratch.h"
#include "ops/fused/matmul_norm.h"

namespace lmsmith::cuda {

// How many sets of clusters fit the GPU, where each set takes 256 whole rows at a time.
inline int64_t peer_sets(const Abilities& abilities, int64_t cols) {
  return abilities.multiprocessors / 2 / ceil_div(cols, kHopperTileCols);
}

// All of it starts as zeros.
struct NormScratch {
  ScratchArena& arena;
  const Abilities& abilities;
  const Tensor& result;
  int64_t column_sums;
  // Rows of partial sums: one for each 32 rows that can be in hand at once.
  int64_t slots = 16 * peer_sets(abilities, result.cols);
  uint64_t* row_sums = arena.take<uint64_t>(ceil_div(result.cols, kHopperTileCols) * result.rows);
  float* partials = arena.take<float>(column_sums * slots * result.cols);
  int64_t bytes = arena.used();
};

}  // namespace lmsmith::cuda
