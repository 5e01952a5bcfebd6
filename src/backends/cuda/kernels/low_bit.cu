// Ternary layers and SR4, from the ops' own functions. No result depends on the size of a launch.
#include "backends/cuda/kernels/activation.cuh"
#include "backends/cuda/kernels/descent.cuh"
#include "backends/cuda/kernels/quantise.cuh"

namespace lmsmith::cuda {
namespace {

template <class T, int kHeld, Activation kKind>
__global__ void quantise_kernel(const T* in, T* out, int64_t rows, int cols) {
  const int64_t row = row_of_warp(rows);
  if (row < 0) return;
  quantise_row<kHeld>(out + row * cols, cols, [&](int col) {
    const Pack<T> x = read_pack(in + row * cols + col);
    if constexpr (kKind == Activation::none) {
      return x;
    } else {
      return cast<T>(activated<T, kKind>(widen(x)));
    }
  });
}

template <class T>
__global__ void quantise_ragged_kernel(const T* in, T* out, int64_t rows, int cols) {
  const int64_t row = row_of_warp(rows);
  if (row < 0) return;
  const int64_t end = (row + 1) * cols;
  float top = 0;
  for (int64_t i = row * cols + lane(); i < end; i += kWarp) top = fmaxf(top, fabsf(static_cast<float>(in[i])));
  const ternary::RowGrid rounded(warp_reduce<Max>(top));
  for (int64_t i = row * cols + lane(); i < end; i += kWarp)
    out[i] = static_cast<T>(rounded(static_cast<float>(in[i])));
}

void quantise_rows(const QuantiseRows& op, Context& context) {
  with_type(op.in.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_held_packs(op.in.cols, [&](auto held) {
      constexpr int kHeld = decltype(held)::value;
      auto* kernel = op.in.cols % kPack == 0 ? quantise_kernel<T, kHeld, Activation::none> : quantise_ragged_kernel<T>;
      if (op.activation == Activation::gelu) kernel = quantise_kernel<T, kHeld, Activation::gelu>;
      if (op.activation == Activation::relu2) kernel = quantise_kernel<T, kHeld, Activation::relu2>;
      launch_each(context, kernel, op.in.rows * kWarp, op.in.data<T>(), op.out.data<T>(), op.in.rows,
                  static_cast<int>(op.in.cols));
    });
  });
}

// Every thread gets the block's total.
__device__ int64_t block_total(int64_t value) {
  __shared__ int64_t of_warp[kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  if (lane() == 0) of_warp[warp()] = value;
  __syncthreads();
  value = 0;
  for (int w = 0; w < warps_per_block(); ++w) value += of_warp[w];
  return value;
}

__global__ void magnitudes_kernel(ternary::Latent latent, int64_t* partials) {
  int64_t sum = 0;
#pragma unroll 4
  for (int64_t i = thread_index(); i < latent.size(); i += thread_count()) sum += latent.magnitude(i);
  sum = block_total(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

template <class T>
__global__ void ternary_view_kernel(ternary::Latent latent, const int64_t* partials, unsigned count, T* out) {
  int64_t sum = 0;
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) sum += partials[i];
  const ternary::Latent::Rule rule = latent.rule(block_total(sum));
#pragma unroll 4
  for (int64_t i = thread_index(); i < latent.size(); i += thread_count())
    out[i] = static_cast<T>(latent.ternary(i, rule));
}

void ternarise(const Ternarise& op, Context& context) {
  const ternary::Latent latent(op);
  const int64_t items = ceil_div(latent.size(), 4);
  const Fit size = fit(context, magnitudes_kernel);
  const unsigned blocks = std::min(size.blocks_for(items), kMostReductionBlocks);
  ScratchArena scratch(context.scratch);
  auto* partials = take_block_sums(scratch).data<int64_t>();
  launch(context, magnitudes_kernel, {blocks, size.threads}, latent, partials);
  with_type(op.out.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_over(context, ternary_view_kernel<T>, items, latent, partials, blocks, op.out.data<T>());
  });
}

template <class T>
__device__ void move(const Weights<T>& weights, const sr4::Update& update, int64_t first, int count,
                     const float* direction) {
  Quad w = load<kQuad>(weights.master + first, count);
#pragma unroll
  for (int j = 0; j < kQuad; ++j) w[j] = update.moved(w[j], direction[j]);
  store(weights.master + first, w, count);
  if (weights.working != nullptr) store(weights.working + first, cast<T>(w), count);
}

template <class T>
__global__ void wide_sr4_kernel(sr4::Update update, Weights<T> weights, const float* gradient, float* first_moment,
                                float* second_moment) {
  if (!update.begin()) return;
  for_each_pack<kQuad>(weights.size, [&](int64_t first, int count) {
    Quad direction = load<kQuad>(gradient + first, count);
    Quad m = load<kQuad>(first_moment + first, count);
    Quad v = load<kQuad>(second_moment + first, count);
#pragma unroll
    for (int j = 0; j < kQuad; ++j) direction[j] = update.advance(direction[j], m[j], v[j]);
    store(first_moment + first, m, count);
    store(second_moment + first, v, count);
    move(weights, update, first, count, direction.at);
  });
}

struct Codes {
  uint16_t *first, *second, *levels;
  sr4::Scales* scales;
};

// A warp takes a block.
template <class T>
__global__ void packed_sr4_kernel(sr4::Update update, Weights<T> weights, const float* gradient, int64_t size,
                                  Codes codes) {
  static_assert(sr4::kBlock == kWarp * kQuad);
  if (!update.begin()) return;
  for (int64_t index = thread_index(); index / kWarp * sr4::kBlock < size; index += thread_count()) {
    const int count = count_from<kQuad>(index * kQuad, size);
    const Quad g = load<kQuad>(gradient + index * kQuad, count);
    sr4::Quad quad;
    sr4::Scales scales;
    scales.second = warp_reduce<Max>(
        quad.advance(update, index, count, g.at, codes.first[index], codes.second[index], codes.scales[index / kWarp]));
    scales.first = warp_reduce<Max>(quad.round_second(scales.second, codes.second[index]));
    quad.round_first(scales.first, codes.first[index]);
    if (lane() == 0) codes.scales[index / kWarp] = scales;
    if (codes.levels != nullptr) {
      quad.move_levels(update, index, codes.levels[index]);
    } else {
      move(weights, update, index * kQuad, count, quad.direction);
    }
  }
}

void sr4_update(const Sr4& op, Context& context) {
  with_type(op.descent.working.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t size = op.gradient.size();
    const int64_t quads = round_up(size, sr4::kBlock) / kQuad;
    if (!op.scales) {
      return launch_over(context, wide_sr4_kernel<T>, quads, sr4::Update(op), Weights<T>(op.descent),
                         op.gradient.data<float>(), op.first_moment.data<float>(), op.second_moment.data<float>());
    }
    const Codes codes{op.first_moment.data<uint16_t>(), op.second_moment.data<uint16_t>(), op.levels.data<uint16_t>(),
                      op.scales.data<sr4::Scales>()};
    launch_over(context, packed_sr4_kernel<T>, quads, sr4::Update(op), Weights<T>(op.descent),
                op.gradient.data<float>(), size, codes);
  });
}

}  // namespace

void add_low_bit_kernels(Kernels& kernels) {
  kernels.add(quantise_rows);
  kernels.add(ternarise);
  kernels.add(sr4_update);
}

}  // namespace lmsmith::cuda
