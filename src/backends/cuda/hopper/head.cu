// The head's loss and gradients, with no pass over the logits.
//
// A softmax needs a shift that keeps its exponentials in range, and the target's own logit will do: it is one dot
// product, known beforehand. So the product's epilogue can store E = exp(logit - shift) and sum it to S. The gradient
// is (E - S onehot) / S: subtracting is one store a row, and dividing moves to the narrow side of the two products that
// follow. E overflows only for a token whose loss is over 115 nats, and the step is then skipped as not finite.
#include "backends/cuda/blas.h"
#include "backends/cuda/hopper/gemm.cuh"
#include "backends/cuda/hopper/kernels.h"
#include "ops/step_state.h"

namespace lmsmith::cuda::hopper {
namespace {

constexpr float kHeadroom = 40;  // the target's E is 2 to the minus this, which leaves the range above for others
constexpr float kTargetExponential = 0x1p-40F;

struct HeadArguments {
  int vocab;
  float soft_cap;
  const float* target_scores;  // infinite for a row that does not count
  Destination scores;
  float* partials;  // of S: a row for each tile across
};

// Under a soft cap, what is stored is E times the cap's slope.
template <bool kCapped>
class ExponentialEpilogue {
 public:
  using Arguments = HeadArguments;

  __device__ ExponentialEpilogue(const Arguments& arguments, const WarpPlace& place) : args_(arguments), place_(place) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      shift_[quarter] = fmaf(args_.target_scores[min(place.row_in(quarter), place.shape.m - 1)], kLog2E, kHeadroom);
    }
  }

  __device__ float2 adjust(float2 logits, int quarter, int col) {
    const int left = args_.vocab - place_.col - 2 * (lane() % 4);
    return {exponential(logits.x, quarter, col < left), exponential(logits.y, quarter, col + 1 < left)};
  }

  __device__ void finish(int piece) const {
    LaneRows rows;
    read_piece(rows, place_.room);
    place_.share(args_.scores, piece).store(args_.scores.values, rows);
  }

  __device__ void end() const {
    __syncwarp();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float sum = warp_reduce(sums_[quarter], 4);
      if (lane() % 4 == quarter && place_.row_in(quarter) < place_.shape.m) {
        args_.partials[int64_t{place_.col / kTileCols} * place_.shape.m + place_.row_in(quarter)] = sum;
      }
    }
  }

 private:
  __device__ float exponential(float logit, int quarter, bool real) {
    const float t = kCapped ? tanh_for<Bf16>(logit * (1 / args_.soft_cap)) : logit;
    const float e = real ? fast_exp2(fmaf(t, kCapped ? args_.soft_cap * kLog2E : kLog2E, -shift_[quarter])) : 0;
    sums_[quarter] += e;
    return kCapped ? e * fmaf(-t, t, 1) : e;
  }

  const Arguments& args_;
  const WarpPlace& place_;
  float shift_[4];
  float sums_[4] = {};
};

// In the kernels below, a warp takes a row.
struct Rows {
  int64_t rows, width, columns;
  float soft_cap;
  const int32_t* targets;
  const Bf16* hidden;
  float* target_scores;
  float* sums;
  float* factors;

  template <class Body>
  __device__ void for_each(Body body) const {
    for (int64_t row = thread_index() / kWarp; row < rows; row += thread_count() / kWarp) body(row);
  }

  __device__ void scale_row(const Bf16* from, Bf16* to, int64_t row, float factor) const {
    for (int64_t at = row * width + lane() * kPack; at < (row + 1) * width; at += kWarp * kPack) {
      Floats x = widen(load(from + at, kPack));
      for (float& value : x.at) value *= factor;
      store(to + at, cast<Bf16>(x), kPack);
    }
  }
};

__global__ void target_score_kernel(Rows r, const Bf16* weight) {
  r.for_each([&](int64_t row) {
    const int32_t target = r.targets[row];
    float logit = 0;
    for (int64_t col = lane() * kPack; target >= 0 && col < r.width; col += kWarp * kPack) {
      const Floats x = widen(load(r.hidden + row * r.width + col, kPack));
      const Floats w = widen(load(weight + target * r.width + col, kPack));
      for (int j = 0; j < kPack; ++j) logit += x[j] * w[j];
    }
    logit = warp_reduce(logit);
    if (r.soft_cap > 0) logit = r.soft_cap * tanh_for<Bf16>(logit * (1 / r.soft_cap));
    if (lane() == 0) r.target_scores[row] = target < 0 ? INFINITY : logit;
  });
}

__global__ void loss_kernel(Rows r, const StepInput* step, const StepResult* result, Bf16* scores, Bf16* scaled_hidden,
                            float* losses) {
  r.for_each([&](int64_t row) {
    const int32_t target = r.targets[row];
    // The dot product and the tensor cores may differ in the last bits.
    const float sum = r.sums[row] < kTargetExponential ? kTargetExponential : r.sums[row];
    const float factor = target < 0 ? 0 : step->inverse_tokens * result->loss_scale / sum;
    r.scale_row(r.hidden, scaled_hidden, row, factor);
    if (lane() > 0) return;
    r.factors[row] = factor;
    losses[row] = target < 0 ? 0 : (log2f(sum) + kHeadroom) / kLog2E;
    const float t = r.soft_cap > 0 ? r.target_scores[row] / r.soft_cap : 0;
    if (target >= 0) scores[row * r.columns + target] = static_cast<Bf16>((kTargetExponential - sum) * (1 - t * t));
  });
}

__global__ void scale_rows_kernel(Rows r, Bf16* matrix) {
  r.for_each([&](int64_t row) { r.scale_row(matrix, matrix, row, r.factors[row]); });
}

}  // namespace

void head_gradient(const HeadGradient& op, Context& context) {
  const int64_t count = op.hidden.rows;
  const int64_t tiles = ceil_div(op.weight.rows, kTileCols);
  ScratchPieces scratch(context);
  const Tensor workspace = scratch.take_bytes(blas_workspace_bytes(context.abilities));
  Tensor scaled_hidden = op.hidden;
  scaled_hidden.address = scratch.take<std::byte>(op.hidden.bytes());
  Tensor sums = op.losses;
  auto* partials = scratch.take<float>(tiles * count);
  sums.address = scratch.take<std::byte>(sums.bytes());
  const Rows rows{count,
                  op.hidden.cols,
                  op.weight.rows,
                  op.shape.soft_cap,
                  op.targets.data<int32_t>(),
                  op.hidden.data<Bf16>(),
                  scratch.take<float>(count),
                  sums.data<float>(),
                  scratch.take<float>(count)};

  launch_over(context, target_score_kernel, count * kWarp, rows, op.weight.data<Bf16>());
  const auto product = op.shape.soft_cap > 0 ? launch_gemm<Inputs::bf16, ExponentialEpilogue<true>>
                                             : launch_gemm<Inputs::bf16, ExponentialEpilogue<false>>;
  product(context, op.hidden, op.weight,
          {static_cast<int>(op.shape.vocab), op.shape.soft_cap, rows.target_scores,
           Destination::of(op.scores, {}, scratch), partials});
  const Total total{sums};
  sum_partials(context, partials, tiles, count, &total, 1);
  launch_over(context, loss_kernel, count * kWarp, rows, op.step.data<StepInput>(), op.result.data<StepResult>(),
              op.scores.data<Bf16>(), scaled_hidden.data<Bf16>(), op.losses.data<float>());
  context.blas->multiply(weight_gradient(op.scores, scaled_hidden, op.d_weight), workspace, context);
  context.blas->multiply({op.scores, op.weight, op.d_hidden}, workspace, context);
  launch_over(context, scale_rows_kernel, count * kWarp, rows, op.d_hidden.data<Bf16>());
}

}  // namespace lmsmith::cuda::hopper
