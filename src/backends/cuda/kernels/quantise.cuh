// Rounding a row to the 8 bits that a ternary layer reads, in the kernel that makes the row.
#pragma once

#include "backends/cuda/kernels/device.cuh"
#include "ops/ternary.h"

namespace lmsmith::cuda {

// Negative for a warp that has none. The last rows go first, since the kernel before has left them in the cache.
__device__ inline int64_t row_of_warp(int64_t rows) { return rows - 1 - thread_index() / kWarp; }

// By a warp, for a row of whole packs, of which `make(col)` gives one. Each lane keeps its first kHeld packs while the
// largest magnitude is found, and makes any others twice.
template <int kHeld, class T, class Make>
__device__ void quantise_row(T* out, int cols, Make make) {
  constexpr int kStride = kWarp * kPack;
  const int first = lane() * kPack;
  float top = 0;
  const auto measure = [&](const Pack<T>& pack) {
#pragma unroll
    for (const float value : widen(pack).at) top = fmaxf(top, fabsf(value));
  };
  Pack<T> held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = make(min(first + i * kStride, cols - kPack));  // no branch between loads
#pragma unroll
  for (const Pack<T>& pack : held) measure(pack);
#pragma unroll 1
  for (int col = first + kHeld * kStride; col < cols; col += kStride) measure(make(col));

  const ternary::RowGrid rounded(warp_reduce<Max>(top));
  const auto write = [&](int col, const Pack<T>& pack) {
    Floats values = widen(pack);
#pragma unroll
    for (float& value : values.at) value = rounded(value);
    write_pack(out + col, cast<T>(values));
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * kStride < cols) write(first + i * kStride, held[i]);
  }
#pragma unroll 1
  for (int col = first + kHeld * kStride; col < cols; col += kStride) write(col, make(col));
}

// Calls body(held) with the constant kHeld that suits rows of this width.
template <class Body>
void with_held_packs(int64_t cols, Body body) {
  if (cols <= 2 * kWarp * kPack) return body(std::integral_constant<int, 2>{});
  if (cols <= 4 * kWarp * kPack) return body(std::integral_constant<int, 4>{});
  body(std::integral_constant<int, 8>{});
}

}  // namespace lmsmith::cuda
