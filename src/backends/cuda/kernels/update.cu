// The gradient's norm and the optimizers. All are bound by memory.
// Floor   AdamW moves 30 bytes a parameter in bf16: 1.24 ms for 124M at 3 TB/s.
#include "backends/cuda/kernels/descent.cuh"
#include "passes/fp8.h"

namespace lmsmith::cuda {
namespace {

// By a whole block, in double since there may be many.
__device__ float total_of(const float* partials, int count) {
  double sum = 0;
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) sum += partials[i];
  return block_reduce(static_cast<float>(sum));
}

__device__ void leave_partial(float sum, float* partials) {
  sum = block_reduce(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

// For a kernel that leaves one partial sum a block.
template <class Kernel>
Grid reduction_grid(const Context& context, Kernel kernel, int64_t packs) {
  const Fit size = fit(context, kernel);
  return {std::min<unsigned>(size.blocks_for(packs), kMostReductionBlocks), size.threads};
}

__global__ void partial_sums_kernel(const float* in, const float* factors, int64_t size, float* partials) {
  Floats sums{};
  for_each_pack(size, [&](int64_t first, int count) {
    const Floats x = load(in + first, count);
    const Floats y = factors == in ? x : load_optional(factors, first, count, 1);
#pragma unroll
    for (int j = 0; j < kPack; ++j) sums[j] += x[j] * y[j];
  });
  leave_partial(((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7])), partials);
}

__global__ void total_kernel(const float* partials, int count, float* out, bool accumulate) {
  const float total = total_of(partials, count);
  if (threadIdx.x == 0) *out = accumulate ? *out + total : total;
}

void reduce(const Reduce& op, Context& context) {
  const Grid grid = reduction_grid(context, partial_sums_kernel, ceil_div(op.in.size(), kPack));
  ScratchArena scratch(context.scratch);
  auto* partials = take_block_sums(scratch).data<float>();
  launch(context, partial_sums_kernel, grid, op.in.data<float>(), (op.squares ? op.in : op.factors).data<float>(),
         op.in.size(), partials);
  launch(context, total_kernel, {1, fit(context, total_kernel).threads}, partials, grid.blocks.x,
         op.out.tensor.data<float>(), op.out.accumulate);
}

__global__ void clip_kernel(StepResult* result, float max_norm, bool adapt) { settle_step(*result, max_norm, adapt); }

void clip(const Clip& op, Context& context) {
  launch(context, clip_kernel, {1, 1}, op.result.data<StepResult>(), op.max_norm, op.adapt_loss_scale);
}

template <class T>
__global__ void adamw_kernel(Weights<T> weights, const float* gradient, float* first_moment, float* second_moment,
                             float beta1, float beta2, float epsilon) {
  if (weights.result->skip != 0) return;
  const float factor = weights.result->grad_factor;
  const float rate = weights.rate();
  const StepInput step = *weights.step;
  for_each_pack<kQuad>(weights.size, [&](int64_t first, int count) {
    Quad direction = load<kQuad>(gradient + first, count);
    Quad m = load<kQuad>(first_moment + first, count);
    Quad v = load<kQuad>(second_moment + first, count);
    const Quad w = load<kQuad>(weights.master + first, count);
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      const float g = factor * direction[j];
      m[j] = beta1 * m[j] + (1 - beta1) * g;
      v[j] = beta2 * v[j] + (1 - beta2) * g * g;
      direction[j] = __fdividef(m[j] * step.first_correction, sqrtf(v[j] * step.second_correction) + epsilon);
    }
    store(first_moment + first, m, count);
    store(second_moment + first, v, count);
    weights.move(first, count, w, direction, rate);
  });
}

void adamw(const AdamW& op, Context& context) {
  with_type(op.descent.working.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_each(context, adamw_kernel<T>, ceil_div(op.gradient.size(), kQuad), Weights<T>(op.descent),
                op.gradient.data<float>(), op.first_moment.data<float>(), op.second_moment.data<float>(), op.beta1,
                op.beta2, op.epsilon);
  });
}

struct Momentum {
  const float* gradient;
  float* momentum;
  const StepInput* step;
  const StepResult* result;
  int64_t size;

  // Nesterov's look ahead from the momentum in memory, which `advance` first moves on.
  __device__ Quad ahead(int64_t first, int count, bool advance) const {
    const float kept = step->muon_momentum;
    const float share = (1 - kept) * result->grad_factor;
    Quad x = load<kQuad>(gradient + first, count);
    Quad m = load<kQuad>(momentum + first, count);
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      if (advance) m[j] = kept * m[j] + share * x[j];
      x[j] = share * x[j] + kept * m[j];
    }
    if (advance) store(momentum + first, m, count);
    return x;
  }
};

__global__ void advance_momentum_kernel(Momentum momentum, float* partials) {
  float squares = 0;
  for_each_pack<kQuad>(momentum.result->skip == 0 ? momentum.size : 0, [&](int64_t first, int count) {
    for (const float x : momentum.ahead(first, count, true).at) squares += x * x;
  });
  leave_partial(squares, partials);
}

// One matrix is small enough that this second read comes from the cache.
template <class T>
__global__ void normalise_momentum_kernel(Momentum momentum, const float* partials, int count_of_partials, T* out) {
  const float scale = 1 / (sqrtf(total_of(partials, count_of_partials)) + 1e-7F);
  for_each_pack<kQuad>(momentum.size, [&](int64_t first, int count) {
    Quad x = momentum.result->skip == 0 ? momentum.ahead(first, count, false) : Quad{};
    for (float& value : x.at) value *= scale;
    store(out + first, cast<T>(x), count);
  });
}

void muon_momentum(const MuonMomentum& op, Context& context) {
  const Momentum momentum{op.gradient.data<float>(), op.momentum.data<float>(), op.step.data<StepInput>(),
                          op.result.data<StepResult>(), op.gradient.size()};
  const int64_t packs = ceil_div(momentum.size, kQuad);
  const Grid grid = reduction_grid(context, advance_momentum_kernel, packs);
  ScratchArena scratch(context.scratch);
  auto* partials = take_block_sums(scratch).data<float>();
  launch(context, advance_momentum_kernel, grid, momentum, partials);
  with_type(op.out.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_over(context, normalise_momentum_kernel<T>, packs, momentum, partials, grid.blocks.x, op.out.data<T>());
  });
}

template <class T>
__global__ void descend_kernel(Weights<T> weights, const T* direction, float scale) {
  if (weights.result->skip != 0) return;
  const float rate = weights.rate();
  for_each_pack<kQuad>(weights.size, [&](int64_t first, int count) {
    const Quad w = load<kQuad>(weights.master + first, count);
    Quad scaled = widen(load<kQuad>(direction + first, count));
    for (float& value : scaled.at) value *= scale;
    weights.move(first, count, w, scaled, rate);
  });
}

void descend(const Descend& op, Context& context) {
  with_type(op.direction.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_each(context, descend_kernel<T>, ceil_div(op.direction.size(), kQuad), Weights<T>(op.descent),
                op.direction.data<T>(), op.direction_scale);
  });
}

__global__ void rescale_kernel(Fp8Slot* slots, int64_t count) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    rescale(slots[i].scale, static_cast<Fp8Operand>(i % kFp8Operands));
  }
}

void rescale_all(const Rescale& op, Context& context) {
  launch_over(context, rescale_kernel, op.scales.rows, op.scales.data<Fp8Slot>(), op.scales.rows);
}

}  // namespace

void add_update_kernels(Kernels& kernels) {
  kernels.add(reduce);
  kernels.add(clip);
  kernels.add(adamw);
  kernels.add(muon_momentum);
  kernels.add(descend);
  kernels.add(rescale_all);
}

}  // namespace lmsmith::cuda
