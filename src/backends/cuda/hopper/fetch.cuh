// Loading a tile of a matrix that has the result's shape. Each subtile waits in the buffer that the result will take.
#pragma once

#include "backends/cuda/hopper/gemm.cuh"

namespace lmsmith::cuda::hopper {

// Once that buffer is free. What lies outside the tile is zeros.
__device__ inline void fetch_subtile(const TileWriter<DType::bf16>& writer, const Bf16* matrix, const WarpPlace& place,
                                     int subtile) {
  const uint32_t to = writer.buffer(subtile) + warp() % kWarpsAGroup * kSubtileBytes;
  const int row = place.row + lane() / 8 * 8;
  const int col = place.col + subtile * kSubtileCols + lane() % 8 * kPack;
  const Bf16* from = matrix + int64_t{row} * place.shape.n + col;
#pragma unroll
  for (int i = 0; i < 8; ++i, from += place.shape.n) {
    const bool present = row + i < place.shape.m && col < place.end_col;
    copy_async(lane_address(to, i), present ? from : matrix, present);
  }
}

// As the mainloop starts. The third subtile has no buffer yet, and waits in the cache.
__device__ inline void fetch_ahead(const TileWriter<DType::bf16>& writer, const Bf16* matrix, const WarpPlace& place) {
  fetch_subtile(writer, matrix, place, 0);
  fetch_subtile(writer, matrix, place, 1);
  const int last_col = place.col + 2 * kSubtileCols;
  if (place.row + lane() < place.shape.m && last_col < place.end_col)
    prefetch(matrix + int64_t{place.row + lane()} * place.shape.n + last_col);
}

}  // namespace lmsmith::cuda::hopper
