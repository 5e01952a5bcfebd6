// The head's loss and its logits' gradient in FP8. Making the logits twice is quicker than storing them and reading
// them back: the first product finds each row's sum, and the second writes the probabilities in both FP8 layouts.
#include <cuda_fp8.h>

#include "backends/cuda/hopper/exponentials.cuh"
#include "backends/cuda/hopper/kernels.h"
#include "ir/step_state.h"

namespace lmsmith::cuda::hopper {
namespace {

using E4m3 = __nv_fp8_e4m3;

struct Rows {
  ExponentialArguments head;
  int columns;
  Fp8Output to;
  float* target_scores;
  const float* weights;
  const StepInput* step;
  const StepResult* result;

  __device__ int count() const { return head.rows; }
  __device__ float gradient_scale(int64_t row) const {
    return weights[row] * step->inverse_tokens * result->loss_scale;
  }
};

// Moves each shift on, so that the next exponentials are the scaled probabilities. The tensor cores keep fewer
// bits than the target's dot product does, so the loss uses their result instead.
__global__ void loss_kernel(Rows r, const float* sums, float* losses) {
  for (int64_t row = thread_index(); row < r.count(); row += thread_count()) {
    const bool counts = r.head.targets[row] >= 0;
    losses[row] = counts ? logf(sums[row]) - logf(r.head.of_targets[row]) : 0;
    if (counts) r.head.shifts[row] += log2f(sums[row]) - log2f(fabsf(r.gradient_scale(row)) / r.to.scale->unit);
  }
}

__global__ void target_gradient_kernel(Rows r, const float* sums) {
  Quantiser quantiser(r.to);
  for (int64_t row = thread_index(); row < r.count(); row += thread_count()) {
    const int64_t target = r.head.targets[row];
    if (target < 0) continue;
    for (int64_t col = 0; r.weights[row] < 0 && col < r.columns; ++col) {  // an exponential cannot carry a sign
      r.to.plain[row * r.columns + col] = r.to.transposed[col * r.count() + row] ^= 0x80;
    }
    const float t = r.head.soft_cap > 0 ? r.target_scores[row] / r.head.soft_cap : 0;
    const Floats gradient{r.gradient_scale(row) * (r.head.of_targets[row] / sums[row] - 1) * (1 - t * t)};
    const auto byte = static_cast<uint8_t>(quantiser.as<DType::e5m2>(cast<Bf16>(gradient)).x);
    r.to.plain[row * r.columns + target] = r.to.transposed[target * r.count() + row] = byte;
  }
  quantiser.report_maximum();
}

}  // namespace

void logit_gradient(const LogitGradient& op, Context& context) {
  const Matmul& product = op.product;
  const CrossEntropy& loss = op.loss;
  const int64_t count = product.m();
  ScratchArena arena(context.scratch);
  const SoftmaxScratch scratch{arena, product.out};
  const Rows rows{
      {static_cast<int>(count), static_cast<int>(loss.shape.vocab), loss.shape.soft_cap, ProductScale::of(product),
       scratch.shifts, scratch.partials, loss.targets.data<int32_t>(), scratch.of_rows},
      static_cast<int>(product.n()),
      Fp8Output::of(loss.also),
      scratch.target_scores,
      loss.weights.data<float>(),
      loss.step.data<StepInput>(),
      loss.result.data<StepResult>()};

  launch_over(context, target_score_kernel<E4m3>, count * kWarp, rows.head, product.a.data<E4m3>(),
              product.b.data<E4m3>(), product.k(), rows.target_scores);
  launch_exponentials<Exponentials::summed>(context, product.a, product.b, rows.head);
  const float* sums = sum_exponentials(context, scratch);
  launch_over(context, loss_kernel, count, rows, sums, loss.losses.data<float>());
  launch_exponentials<Exponentials::quantised>(context, product.a, product.b, rows.head,
                                               TileDestination::of({}, loss.also));
  launch_over(context, target_gradient_kernel, count, rows, sums);
}

}  // namespace lmsmith::cuda::hopper
