// 16 x 16 matrices in a warp's registers, laid out so that the result of one product is an operand of the next.
#pragma once

#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda_target/rwkv.h"

namespace lmsmith::cuda {

constexpr int kSide = 16;

// bf16 goes to the tensor cores. Every other type is multiplied exactly, in fp32.
template <class T>
using OperandOf = std::conditional_t<std::is_same_v<T, Bf16>, Bf16, float>;

// Element e of a lane's pack is at (fragment_row(e), fragment_col(e)). Sums are Floats.
template <class T>
using Fragment = Pack<T>;
__device__ inline int fragment_row(int e) { return lane() / 4 + (e & 2) * 4; }
__device__ inline int fragment_col(int e) { return 2 * (lane() % 4) + (e & 1) + (e & 4) * 2; }
// Its row less its column, of which only one term depends on the lane.
__device__ inline int under_diagonal(int e) {
  return fragment_row(0) - fragment_col(0) + ((e & 2) * 4 - (e & 1) - (e & 4) * 2);
}

// Elements e and e + 1, for an even e.
template <class T>
__device__ void write_pair(T* aligned, const Fragment<T>& from, int e) {
  using Pair = std::conditional_t<sizeof(T) == 2, uint32_t, uint2>;
  *reinterpret_cast<Pair*>(aligned) = reinterpret_cast<const Pair&>(from[e]);
}

// Not inlined: a kernel has dozens of products.
static __device__ __noinline__ Floats shuffled_product(Floats sums, Floats a, Floats b) {
#pragma unroll 1
  for (int holder = 0; holder < 4; ++holder) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int e = k % 2 + k / 2 * 4;
      const float upper = __shfl_sync(kAllLanes, a[e], lane() / 4 * 4 + holder);
      const float lower = __shfl_sync(kAllLanes, a[e + 2], lane() / 4 * 4 + holder);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float factor = __shfl_sync(kAllLanes, b[e + j / 2 * 2], 4 * fragment_col(j % 2) + holder);
        sums[j % 2 + j / 2 * 4] += upper * factor;
        sums[j % 2 + j / 2 * 4 + 2] += lower * factor;
      }
    }
  }
  return sums;
}

// sums(i, j) += the sum over k of a(i, k) b(j, k)
template <class T>
__device__ void add_product(Floats& sums, const Fragment<T>& a, const Fragment<T>& b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, Bf16>) {
    const auto* x = reinterpret_cast<const uint32_t*>(a.at);
    const auto* y = reinterpret_cast<const uint32_t*>(b.at);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* d = sums.at + 4 * half;
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[half]), "r"(y[half + 2]));
    }
  } else
#endif
    sums = shuffled_product(sums, widen(a), widen(b));
}

// A matrix in shared memory. Fragments are addressed in units of 16 rows and columns.
template <class T, int kRows, int kCols>
struct alignas(16) Tile {
  T at[kRows][kCols + 16 / sizeof(T)];  // the padding spreads rows over the banks

  __device__ Fragment<T> part(int row, int col) const { return fetch<false, false>(kSide * row, kSide * col); }
  __device__ Fragment<T> transposed(int row, int col) const { return fetch<true, false>(kSide * row, kSide * col); }
  // The same values, in the registers where the right side of a product needs them.
  __device__ Fragment<T> right(int row, int col) const { return fetch<false, true>(kSide * row, kSide * col); }
  __device__ Fragment<T> right_transposed(int row, int col) const {
    return fetch<true, true>(kSide * row, kSide * col);
  }

  __device__ void set(int row, int col, const Fragment<T>& values) {
    if (store_matrices<false>(kSide * row, kSide * col, values)) return;
#pragma unroll
    for (int e = 0; e < kPack; e += 2)
      write_pair(&at[kSide * row + fragment_row(e)][kSide * col + fragment_col(e)], values, e);
  }
  __device__ void set_transposed(int row, int col, const Fragment<T>& values) {
    if (store_matrices<true>(kSide * row, kSide * col, values)) return;
#pragma unroll
    for (int e = 0; e < kPack; ++e) at[kSide * row + fragment_col(e)][kSide * col + fragment_row(e)] = values[e];
  }

 private:
  // Each lane names one row of one 8 x 8 quarter.
  __device__ uint32_t quarter_row(int row, int col, bool across_first) const {
    const uint32_t own = across_first ? (lane() % 8 + lane() / 16 * 8) * sizeof at[0] + (lane() & 8) * sizeof(T)
                                      : lane() % 16 * sizeof at[0] + lane() / 16 * 8 * sizeof(T);
    return static_cast<uint32_t>(__cvta_generic_to_shared(&at[row][col])) + own;
  }

  // In one instruction, where the GPU has it.
  template <bool kTransposed>
  __device__ bool store_matrices([[maybe_unused]] int row, [[maybe_unused]] int col,
                                 [[maybe_unused]] const Fragment<T>& values) {
#if __CUDA_ARCH__ >= 900
    if constexpr (sizeof(T) == 2) {
      const uint32_t address = quarter_row(row, col, kTransposed);
      const auto* x = reinterpret_cast<const uint32_t*>(values.at);
      if constexpr (kTransposed) {  // NOLINT(bugprone-branch-clone): it cannot read PTX
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                     :
                     : "r"(address), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                     : "memory");
      } else {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                     :
                     : "r"(address), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                     : "memory");
      }
    }
    return sizeof(T) == 2;
#else
    return false;
#endif
  }

  template <bool kTransposed, bool kRight>
  __device__ Fragment<T> fetch(int row, int col) const {
    Fragment<T> values;
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(T) == 2) {
      const uint32_t address = quarter_row(row, col, kTransposed != kRight);
      auto* x = reinterpret_cast<uint32_t*>(values.at);
      if constexpr (kTransposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(x[0]), "=r"(x[kRight ? 2 : 1]), "=r"(x[kRight ? 1 : 2]), "=r"(x[3])
                     : "r"(address)
                     : "memory");
      } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(x[0]), "=r"(x[kRight ? 2 : 1]), "=r"(x[kRight ? 1 : 2]), "=r"(x[3])
                     : "r"(address)
                     : "memory");
      }
    } else
#endif
    {
#pragma unroll
      for (int e = 0; e < kPack; ++e) {
        values[e] = kTransposed ? at[row + fragment_col(e)][col + fragment_row(e)]
                                : at[row + fragment_row(e)][col + fragment_col(e)];
      }
    }
    return values;
  }
};

// A block's tiles. GPUs before Ampere have too little shared memory for some, and keep them in scratch.
template <class Tiles>
struct TileSpace {
  static_assert(sizeof(Tiles) <= kMostTileBytes);
  Tiles* spilled = nullptr;

  __device__ Tiles& get() const {
    extern __shared__ uint4 shared[];
#if __CUDA_ARCH__ < 800
    if (spilled != nullptr) return spilled[blockIdx.x];
#endif
    return *reinterpret_cast<Tiles*>(shared);
  }
};

// For a kernel whose first parameter is a TileSpace, and that is written for exactly `threads`.
template <class Tiles, class... Parameters, class... Arguments>
void launch_tiled(const Context& context, void (*kernel)(TileSpace<Tiles>, Parameters...), int64_t blocks, int threads,
                  const Tensor& spilled, Arguments... arguments) {
  const bool spills = spills_tiles(context.abilities) && sizeof(Tiles) > 48 * kKiB;
  const int shared_bytes = spills ? 0 : sizeof(Tiles);
  fit(context, kernel, threads, shared_bytes);
  launch(context, kernel, {dim3(blocks), threads, shared_bytes},
         TileSpace<Tiles>{spills ? spilled.data<Tiles>() : nullptr}, arguments...);
}

}  // namespace lmsmith::cuda
