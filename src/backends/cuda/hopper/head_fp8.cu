// The head's loss and its logits' gradient in FP8. The product leaves a byte for each logit, and sums each row; one
// pass then turns those bytes into scaled probabilities where they lie, and writes their transposed copy.
// Moves   four bytes a logit in all.
#include <cuda_fp8.h>

#include "backends/cuda/hopper/exponentials.cuh"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/kernels/staged_rows.cuh"
#include "ir/step_state.h"

namespace lmsmith::cuda::hopper {
namespace {

using E4m3 = __nv_fp8_e4m3;

constexpr int kPassThreads = 256;
constexpr int kPassRows = 128;
constexpr int kPassCols = 256;

struct Rows {
  ExponentialArguments head;
  int columns;
  Fp8Output to;
  float* target_scores;
  const float* weights;
  const StepInput* step;
  const StepResult* result;
  float* factors;  // from E to the gradient, over its unit

  __device__ int count() const { return head.rows; }
  __device__ float gradient_scale(int64_t row) const {
    return weights[row] * step->inverse_tokens * result->loss_scale;
  }
};

// The tensor cores keep fewer bits than the target's dot product does, so the loss uses their result instead.
__global__ void loss_kernel(Rows r, const float* sums, float* losses) {
  for (int64_t row = thread_index(); row < r.count(); row += thread_count()) {
    const bool counts = r.head.targets[row] >= 0;
    losses[row] = counts ? logf(sums[row]) - logf(r.head.of_targets[row]) : 0;
    r.factors[row] = counts ? r.gradient_scale(row) / r.to.scale->unit / sums[row] : 0;
  }
}

// A thread takes 16 columns of a few rows. Without a soft cap no gradient is larger than the target's, so only with one
// is the maximum needed here.
template <bool kCapped>
__global__ void __launch_bounds__(kPassThreads) probabilities_kernel(Rows r) {
  constexpr int kAcross = kPassCols / 16;
  constexpr int kDown = kPassThreads / kAcross;
  constexpr int kHeld = kPassRows / kDown;
  __shared__ uint4 memory[StagedRows<kPassRows>::bytes(kPassCols) / sizeof(uint4)];
  const int first_row = static_cast<int>(blockIdx.x) * kPassRows;
  const int first_col = static_cast<int>(blockIdx.y) * kPassCols;
  const int down = static_cast<int>(threadIdx.x) / kAcross;
  const int col = first_col + static_cast<int>(threadIdx.x) % kAcross * 16;
  const StagedRows<kPassRows> staged(memory, min(kPassCols, r.columns - first_col));
  const auto for_each_held = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int row = first_row + i * kDown + down;
      if (row < r.count() && col < r.columns)
        body(i, row, reinterpret_cast<uint4*>(r.to.plain + int64_t{row} * r.columns + col));
    }
  };
  uint4 shares[kHeld];
  float sums[kHeld];
  float factors[kHeld];
  for_each_held([&](int i, int row, const uint4* at) {
    shares[i] = *at;
    sums[i] = r.head.partials[int64_t{col / kTileCols} * r.count() + row];
    factors[i] = r.factors[row];
  });
  float maximum = 0;
  for_each_held([&](int i, int row, uint4* at) {
    const float unit = exponential_unit(sums[i]);
    const float shift = kCapped ? r.head.shifts[row] : 0;
    const float to_tanh = kCapped ? 1 / (r.head.soft_cap * kLog2E) : 0;
    const auto converted = [&](uint32_t word) {
      const auto widened = static_cast<float4>(reinterpret_cast<const __nv_fp8x4_e4m3&>(word));
      float d[] = {widened.x, widened.y, widened.z, widened.w};
#pragma unroll
      for (float& value : d) {
        const float t = (__log2f(value * unit) + shift) * to_tanh;
        value *= unit * factors[i];
        if constexpr (kCapped) {
          value *= __saturatef(fmaf(-t, t, 1));
          maximum = fmaxf(maximum, fabsf(value));
        }
      }
      return fp8_word<DType::e5m2>(d[0], d[1], d[2], d[3]);
    };
    const uint4 bytes{converted(shares[i].x), converted(shares[i].y), converted(shares[i].z), converted(shares[i].w)};
    *at = bytes;
    staged.put(row - first_row, col - first_col, bytes);
  });
  staged.write_transposed(r.to.transposed, first_row, first_col, r.count());
  if constexpr (kCapped) report_maximum(r.to.scale, maximum * r.to.scale->unit);
}

__global__ void target_gradient_kernel(Rows r, const float* sums) {
  Quantiser quantiser(r.to);
  for (int64_t row = thread_index(); row < r.count(); row += thread_count()) {
    const int64_t target = r.head.targets[row];
    if (target < 0) continue;
    const float t = r.head.soft_cap > 0 ? r.target_scores[row] / r.head.soft_cap : 0;
    const Floats gradient{r.gradient_scale(row) * (r.head.of_targets[row] / sums[row] - 1) * (1 - t * t)};
    const auto byte = static_cast<uint8_t>(quantiser.as<DType::e5m2>(cast<Bf16>(gradient)).x);
    r.to.plain[row * r.columns + target] = byte;
    if (r.to.transposed != nullptr) r.to.transposed[target * r.count() + row] = byte;
  }
  quantiser.report_maximum();
}

}  // namespace

void logit_gradient(const LogitGradient& op, Context& context) {
  const Matmul& product = op.product;
  const CrossEntropy& loss = op.loss;
  const int64_t count = product.m();
  ScratchArena arena(context.scratch);
  const LogitScratch scratch{arena, product.out};
  const SoftmaxScratch& softmax = scratch.softmax;
  const Rows rows{
      {static_cast<int>(count), static_cast<int>(loss.shape.vocab), loss.shape.soft_cap, ProductScale::of(product),
       softmax.shifts, softmax.partials, loss.targets.data<int32_t>(), softmax.of_rows},
      static_cast<int>(product.n()),
      Fp8Output::of(loss.also),
      softmax.target_scores,
      loss.weights.data<float>(),
      loss.step.data<StepInput>(),
      loss.result.data<StepResult>(),
      scratch.factors};

  launch_over(context, target_score_kernel<E4m3>, count * kWarp, rows.head, product.a.data<E4m3>(),
              product.b.data<E4m3>(), product.k(), rows.target_scores);
  launch_exponentials<Inputs::e4m3>(context, product.a, product.b, rows.head, loss.also.fp8);
  const float* sums = sum_exponentials(context, softmax);
  launch_over(context, loss_kernel, count, rows, sums, loss.losses.data<float>());
  launch(context, loss.shape.soft_cap > 0 ? probabilities_kernel<true> : probabilities_kernel<false>,
         {dim3(ceil_div(count, kPassRows), ceil_div(product.n(), kPassCols)), kPassThreads}, rows);
  launch_over(context, target_gradient_kernel, count, rows, sums);
}

}  // namespace lmsmith::cuda::hopper
