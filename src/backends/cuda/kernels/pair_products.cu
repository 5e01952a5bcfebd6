// Two thin products in one pass over a wide matrix, which is all the traffic that counts.
//
// The matrix goes from memory straight into fragments. Their columns are then out of order, which neither sum minds.
// A warp walks down 64 columns, and keeps their sums over rows in registers. Sums over columns meet in shared memory.
// A second kernel adds up what the blocks leave, in a fixed order. The matrix is first to leave the cache, so that the
// layer's other side may stay there between its own two products.
#include <cuda_fp8.h>

#include "backends/cuda/kernels/adapter.h"
#include "backends/cuda/kernels/fragment.cuh"
#include "backends/cuda_target/adapter.h"

namespace lmsmith::cuda {
namespace {

constexpr int kPairFragments = 4;  // side by side in a warp
constexpr int kPairWarps = PairTiling::kStripCols / (kPairFragments * kSide);
constexpr int kPairThreads = kPairWarps * kWarp;
constexpr int kPairBands = 2;  // of 16 rows, on their way at once

struct PairArguments {
  Diagonal diagonal;
  const std::byte* wide;
  const Fp8Scale* wide_scale;
  const Bf16 *factor, *other;
  Bf16* narrow;
  float *d_factor, *of_strips, *of_chunks;
  int rows, cols, rank, narrow_cols, factor_size, chunk_rows, chunks;
  bool of_input, accumulate;
};

struct Strip {
  int part = 0;
  int first = 0, end = 0;  // columns
  int skipped = 0;         // columns before it that have no pair
};

__device__ int strips_in(const Range& part) {
  return static_cast<int>(part.end - part.first + PairTiling::kStripCols - 1) / PairTiling::kStripCols;
}

__device__ Strip strip_at(const Diagonal& diagonal, int index) {
  Strip strip;
  int paired = 0;
#pragma unroll
  for (int part = 0; part < Diagonal::kMostParts; ++part) {
    const auto first = static_cast<int>(diagonal.parts[part].first), end = static_cast<int>(diagonal.parts[part].end);
    if (index >= 0) strip = {part, first + index * PairTiling::kStripCols, end, first - paired};
    index -= strips_in(diagonal.parts[part]);
    paired += end - first;
  }
  return strip;
}

__device__ Fragment<Bf16> transposed(const Fragment<Bf16>& matrix) {
  Fragment<Bf16> result{};
#if __CUDA_ARCH__ >= 800  // no older GPU runs bf16
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
        : "=r"(reinterpret_cast<uint32_t*>(result.at)[i % 2 * 2 + i / 2])
        : "r"(reinterpret_cast<const uint32_t*>(matrix.at)[i]));
  }
#endif
  return result;
}

// A warp's 16 x 64 elements as they were loaded, with the same rows of `other`.
template <DType kType>
struct Band {
  static constexpr int kBytes = kType == DType::bf16 ? 2 : 1;
  static constexpr int kPerLoad = 16 / kBytes;
  uint4 words[2][kBytes];
  Fragment<Bf16> other;

  // Among the warp's 64, the column that is column `col` of fragment `f`.
  __device__ static int column(int f, int col) {
    const int i = 4 * f + col / 8 * 2 + col % 2;
    return (i / kPerLoad * 4 + col % 8 / 2) * kPerLoad + i % kPerLoad;
  }

  __device__ uint32_t pair(int half, int index) const {
    if constexpr (kType == DType::bf16) {
      return reinterpret_cast<const uint32_t*>(words[half])[index];
    } else {
      const uint32_t bytes = reinterpret_cast<const uint32_t*>(words[half])[index / 2] >> index % 2 * 16;
      const __half2 halves = __nv_cvt_fp8x2_to_halfraw2(bytes, kType == DType::e5m2 ? __NV_E5M2 : __NV_E4M3);
      const __nv_bfloat162 exact = __float22bfloat162_rn(__half22float2(halves));
      return reinterpret_cast<const uint32_t&>(exact);
    }
  }

  __device__ Fragment<Bf16> fragment(int f) const {
    Fragment<Bf16> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) reinterpret_cast<uint32_t*>(result.at)[i] = pair(i % 2, 2 * f + i / 2);
    return result;
  }
};

template <DType kType>
__global__ void __launch_bounds__(kPairThreads, 2) pair_kernel(PairArguments op) {
  using Loaded = Band<kType>;
  // The groups of a strip are launched together, so that the cache serves all but one.
  const int group = static_cast<int>(blockIdx.x) * PairTiling::kGroupRank;
  const Strip strip = strip_at(op.diagonal, static_cast<int>(blockIdx.y));
  const int top = static_cast<int>(blockIdx.z) * op.chunk_rows, bottom = min(top + op.chunk_rows, op.rows);
  const int left = strip.first + warp() * kPairFragments * kSide;

  const auto fetch = [&](Loaded& band, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + fragment_row(2 * half), col = left + lane() % 4 * Loaded::kPerLoad;
      const auto* wide = reinterpret_cast<const uint4*>(op.wide + (int64_t{row} * op.cols + col) * Loaded::kBytes);
#pragma unroll
      for (int i = 0; i < Loaded::kBytes; ++i)
        band.words[half][i] =
            row < bottom && col + 4 * i * Loaded::kPerLoad < strip.end ? __ldcs(wide + 4 * i) : uint4{};
      const int k = group + fragment_col(0);
      const auto* other = reinterpret_cast<const uint32_t*>(op.other + row * op.narrow_cols + strip.part * op.rank + k);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        reinterpret_cast<uint32_t*>(band.other.at)[2 * i + half] =
            row < bottom && k + 8 * i < op.rank ? other[4 * i] : 0;
    }
  };
  Loaded bands[kPairBands];
#pragma unroll
  for (int b = 0; b < kPairBands; ++b) fetch(bands[b], top + b * kSide);

  // Calls body(f, e, col, k) for this lane's elements of [rank, 64] fragments, where the factor has them.
  const auto each_element = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kPairFragments * kPack; ++i) {
      const int col = left + Loaded::column(i / kPack, fragment_col(i % kPack)), k = group + fragment_row(i % kPack);
      if (col < strip.end && k < op.rank) body(i / kPack, i % kPack, col - strip.skipped, k);
    }
  };
  Fragment<Bf16> factor[kPairFragments] = {};
  each_element([&](int f, int e, int col, int k) {
    factor[f][e] = op.factor[op.of_input ? k * op.cols + col : col * op.rank + k];
  });

  __shared__ float4 of_warps[2][kPairBands][kPairWarps][2][kWarp];
  Floats gradient[kPairFragments] = {};
  for (int row = top, turn = 0; row < bottom; row += kPairBands * kSide, turn ^= 1) {
#pragma unroll
    for (int b = 0; b < kPairBands; ++b) {
      const Fragment<Bf16> other = transposed(bands[b].other);
      Floats sums{};
#pragma unroll
      for (int f = 0; f < kPairFragments; ++f) {
        const Fragment<Bf16> wide = bands[b].fragment(f);
        add_product(sums, wide, factor[f]);
        add_product(gradient[f], other, transposed(wide));
      }
      fetch(bands[b], row + (kPairBands + b) * kSide);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        of_warps[turn][b][warp()][half][lane()] = reinterpret_cast<const float4*>(sums.at)[half];
    }
    __syncthreads();
    // A thread adds up two neighbours.
    static_assert(kPairBands * kSide * kSide == 2 * kPairThreads);
    const int b = warp() / 4, half = warp() / 2 % 2, holder = warp() % 2 * 16 + lane() / 2;
    float2 total{};
#pragma unroll
    for (int w = 0; w < kPairWarps; ++w) {
      const float2 term = reinterpret_cast<const float2*>(&of_warps[turn][b][w][half][holder])[lane() % 2];
      total = {total.x + term.x, total.y + term.y};
    }
    const int own_row = row + b * kSide + lane() % 2 * 8 + holder / 4, k = group + half * 8 + holder % 4 * 2;
    if (own_row < bottom && k < op.rank)
      *reinterpret_cast<float2*>(op.of_strips + (int64_t{blockIdx.y} * op.rows + own_row) * op.rank + k) = total;
  }
  float* of_chunk = op.of_chunks + int64_t{blockIdx.z} * op.factor_size;
  each_element([&](int f, int e, int col, int k) { of_chunk[col * op.rank + k] = gradient[f][e]; });
}

__device__ float2 sum_of_pairs(const float* first, int count, int64_t stride) {
  float2 total{};
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const float2 term = *reinterpret_cast<const float2*>(first + i * stride);
    total = {total.x + term.x, total.y + term.y};
  }
  return total;
}

// A thread makes two neighbours of the factor's gradient, or else of `narrow`.
__global__ void finish_pair_kernel(PairArguments op) {
  const float scale = op.diagonal.scale * (op.wide_scale != nullptr ? op.wide_scale->unit : 1);
  int i = 2 * static_cast<int>(thread_index());
  if (i < op.factor_size) {
    const float2 sum = sum_of_pairs(op.of_chunks + i, op.chunks, op.factor_size);
    float* first = op.d_factor + (op.of_input ? i % op.rank * op.cols + i / op.rank : i);
    float* second = first + (op.of_input ? op.cols : 1);
    const float2 before = op.accumulate ? float2{*first, *second} : float2{};
    *first = fmaf(scale, sum.x, before.x);
    *second = fmaf(scale, sum.y, before.y);
    return;
  }
  i -= op.factor_size;
  const int row = i / op.narrow_cols, part = i % op.narrow_cols / op.rank;
  if (row >= op.rows) return;
  int first = 0, count = 0;
#pragma unroll
  for (int p = 0; p < Diagonal::kMostParts; ++p) {
    if (p < part) first += strips_in(op.diagonal.parts[p]);
    if (p == part) count = strips_in(op.diagonal.parts[p]);
  }
  const int64_t stride = int64_t{op.rows} * op.rank;
  const float2 sum = sum_of_pairs(op.of_strips + first * stride + (row * op.rank + i % op.rank), count, stride);
  *reinterpret_cast<__nv_bfloat162*>(op.narrow + i) = __floats2bfloat162_rn(scale * sum.x, scale * sum.y);
}

}  // namespace

void pair_products(const PairProducts& op, Context& context) {
  const PairTiling tiling(context.abilities, op);
  ScratchArena arena(context.scratch);
  const PairScratch scratch{arena, op, tiling};
  const PairArguments arguments{op.diagonal,
                                op.wide.data<std::byte>(),
                                op.wide_scale.data<Fp8Scale>(),
                                op.factor.data<Bf16>(),
                                op.other.data<Bf16>(),
                                op.narrow.data<Bf16>(),
                                op.d_factor.tensor.data<float>(),
                                scratch.of_strips,
                                scratch.of_chunks,
                                static_cast<int>(op.wide.rows),
                                static_cast<int>(op.wide.cols),
                                static_cast<int>(op.diagonal.rank),
                                static_cast<int>(op.narrow.cols),
                                static_cast<int>(op.factor.size()),
                                static_cast<int>(tiling.chunk_rows),
                                static_cast<int>(tiling.chunks),
                                op.of_input,
                                op.d_factor.accumulate};
  auto kernel = pair_kernel<DType::bf16>;
  if (op.wide.dtype == DType::e4m3) kernel = pair_kernel<DType::e4m3>;
  if (op.wide.dtype == DType::e5m2) kernel = pair_kernel<DType::e5m2>;
  launch(context, kernel, {dim3(tiling.groups, tiling.strips, tiling.chunks), kPairThreads}, arguments);
  launch_each(context, finish_pair_kernel, (op.factor.size() + op.narrow.size()) / 2, arguments);
}

}  // namespace lmsmith::cuda
