// A warp's matrix product from shared memory, on the tensor cores where the GPU and the type allow.
#pragma once

#include "backends/cuda/kernels/device.cuh"

namespace lmsmith::cuda {

// A 16 x (8 * kGroups) matrix of sums, spread over a warp as the tensor cores leave it.
template <int kGroups>
struct WarpTile {
  float at[kGroups][4] = {};

  // This lane's two rows, for `half` 0 and 1, and the first of its two columns in each group.
  __device__ static int row(int half) { return lane() / 4 + 8 * half; }
  __device__ static int col(int group) { return 8 * group + 2 * (lane() % 4); }

  // Calls body(value, half, col) for each element that this lane holds.
  template <class Body>
  __device__ void for_each(Body body) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) body(at[group][i], i / 2, col(group) + i % 2);
    }
  }
};

// A matrix as a product reads it: (i, k), where k is summed over. It is stored either way round.
template <class T, bool kTransposed = false>
struct Factor {
  const T* start;
  int stride;

  __device__ const T& operator()(int i, int k) const {
    return kTransposed ? start[k * stride + i] : start[i * stride + k];
  }

  // Elements k and k + 1 of a 16-bit type.
  __device__ uint32_t pair(int i, int k) const {
    if constexpr (!kTransposed) return reinterpret_cast<const uint32_t&>((*this)(i, k));
    return __byte_perm(reinterpret_cast<const uint16_t&>((*this)(i, k)),
                       reinterpret_cast<const uint16_t&>((*this)(i, k + 1)), 0x5410);
  }
};

template <class T>
__device__ constexpr bool has_tensor_cores() {
#if __CUDA_ARCH__ >= 800
  return true;
#elif __CUDA_ARCH__ >= 750
  return std::is_same_v<T, __half>;
#else
  return false;
#endif
}

// sums(i, j) += a(i, k) b(j, k) for the eight k from `first`.
template <class T, bool kTransposeA, bool kTransposeB, int kGroups>
__device__ void tensor_core_step(WarpTile<kGroups>& sums, Factor<T, kTransposeA> a, Factor<T, kTransposeB> b,
                                 int first) {
  const int i = lane() / 4;
  if constexpr (std::is_same_v<T, float>) {
    const auto tf32 = [](float value) { return __float_as_uint(value) + 0x1000U; };  // the cores truncate
    const int k = first + lane() % 4;
    const uint32_t a0 = tf32(a(i, k)), a1 = tf32(a(i + 8, k)), a2 = tf32(a(i, k + 4)), a3 = tf32(a(i + 8, k + 4));
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float(&d)[4] = sums.at[group];
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(tf32(b(8 * group + i, k))), "r"(tf32(b(8 * group + i, k + 4))));
    }
  } else {
    const int k = first + 2 * (lane() % 4);
    const uint32_t a0 = a.pair(i, k), a1 = a.pair(i + 8, k);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float(&d)[4] = sums.at[group];
      if constexpr (std::is_same_v<T, Bf16>) {  // NOLINT(bugprone-branch-clone): it cannot read PTX
        asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a0), "r"(a1), "r"(b.pair(8 * group + i, k)));
      } else {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a0), "r"(a1), "r"(b.pair(8 * group + i, k)));
      }
    }
  }
}

// sums(i, j) += the sum over k < depth of a(i, k) b(j, k); `depth` is a multiple of 8. Floats are multiplied exactly
// unless `tf32` is set.
template <class T, bool kTransposeA, bool kTransposeB, int kGroups>
__device__ void warp_product(WarpTile<kGroups>& sums, Factor<T, kTransposeA> a, Factor<T, kTransposeB> b, int depth,
                             [[maybe_unused]] bool tf32) {
  const bool rounded = has_tensor_cores<T>() && (sizeof(T) < sizeof(float) || tf32);
  if constexpr (has_tensor_cores<T>()) {
#pragma unroll 2
    for (int k = 0; rounded && k < depth; k += 8) tensor_core_step(sums, a, b, k);
  }
#pragma unroll 4
  for (int k = 0; !rounded && k < depth; ++k) {
    const float rows[2] = {static_cast<float>(a(sums.row(0), k)), static_cast<float>(a(sums.row(1), k))};
    sums.for_each([&](float& sum, int half, int col) { sum = fmaf(rows[half], static_cast<float>(b(col, k)), sum); });
  }
}

}  // namespace lmsmith::cuda
