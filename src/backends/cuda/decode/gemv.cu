// Products of up to eight rows, with the norm before them and the activation or residual after them.
// Floor   the weights, once.
//
// A block has 16 rows of weights, or 8 of the gate and 8 of what it gates, and its warps share out the inner dimension.
// The norm's sum of squares is made on the way, and divides the results.
#include "backends/cuda/decode/decode.h"
#include "backends/cuda/decode/packed_mma.cuh"
#include "backends/cuda/kernels/activation.cuh"
#include "backends/cuda/kernels/overlap.cuh"

namespace lmsmith::cuda {
namespace {

constexpr int kWeightRows = 16;
constexpr int kSteps = 4;  // of loads that a warp has in flight
constexpr int kRun = kSteps * kPackedSum;
constexpr int kMostWarps = 16;
constexpr int kUsualWarps = 8;
constexpr int kResidentWarps = 3 * kUsualWarps;  // with more, the weights would not fit their registers

template <class T>
struct Problem {
  const T *in, *weight, *bias, *residual, *gain;
  void* out;
  bool wide_out;
  int rows, inputs, outputs;
  Activation activation;
  float epsilon;

  // The output that row `i` of this block's weights goes to, and that row's place among all.
  __device__ int output(int i) const {
    return static_cast<int>(is_gated(activation) ? blockIdx.x * 8 + i % 8 : blockIdx.x * kWeightRows + i);
  }
  __device__ int weight_row(int i) const {
    return min(output(i), outputs - 1) + (is_gated(activation) && i >= 8 ? outputs : 0);
  }
  __device__ const T* weights(int i) const { return weight + int64_t{weight_row(i)} * inputs; }
};

// Read once, and by no other block. A read-only load would do, but the assembler moves those past the wait.
__device__ uint4 stream_in([[maybe_unused]] const void* address, [[maybe_unused]] bool present) {
  uint4 words{};
#if __CUDA_ARCH__ >= 800
  if (present) {
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(address)
                 : "memory");
  }
#endif
  return words;
}

// Eight bf16, times those that lane `holder` has of the gain.
__device__ uint4 times_gain(uint4 x, [[maybe_unused]] uint4 gain, [[maybe_unused]] int holder) {
#if __CUDA_ARCH__ >= 800
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto own = reinterpret_cast<const __nv_bfloat162*>(&gain)[i];
    reinterpret_cast<__nv_bfloat162*>(&x)[i] *= __shfl_sync(kAllLanes, own, holder);
  }
#endif
  return x;
}

template <class T>
__device__ void add_squares(float& sum, uint4 x) {
  const Floats values = widen(reinterpret_cast<const Pack<T>&>(x));
#pragma unroll
  for (const float value : values.at) sum += value * value;
}

template <class T>
__device__ float activate(Activation kind, float x) {
  switch (kind) {
    case Activation::gelu:
    case Activation::geglu: return evaluate<T, Activation::gelu>(x).value;
    case Activation::relu2: return evaluate<T, Activation::relu2>(x).value;
    case Activation::swiglu: return evaluate<T, Activation::swiglu>(x).value;
    case Activation::tanh: return evaluate<T, Activation::tanh>(x).value;
    case Activation::sigmoid: return evaluate<T, Activation::sigmoid>(x).value;
    case Activation::exact_gelu: return evaluate<T, Activation::exact_gelu>(x).value;
    case Activation::none: break;
  }
  return x;
}

template <class T, bool kNormalises>
__global__ void __launch_bounds__(kResidentWarps* kWarp, 1) gemv_kernel(Problem<T> p) {
  __shared__ float partials[kMostWarps][kGemvRows][kWeightRows + 1];  // and the sum of squares
  let_next_kernel_start();
  const int stride = warps_per_block() * kRun;
  const T* upper = p.weights(quad());
  const T* lower = p.weights(quad() + 8);
  uint4 weights[kSteps][2], gain;  // each quad has one step of the gain
  const auto fetch = [&](int col) {
    const int gain_col = col + quad() % kSteps * kPackedSum;
    if constexpr (kNormalises) gain = words_or_zeros(p.gain + gain_col, p.gain != nullptr && gain_col < p.inputs);
#pragma unroll
    for (int step = 0; step < kSteps; ++step, col += kPackedSum) {
      weights[step][0] = stream_in(upper + col, col < p.inputs);
      weights[step][1] = stream_in(lower + col, col < p.inputs);
    }
  };
  const int own = warp() * kRun + in_quad() * kPack;
  fetch(own);
  await_earlier_kernels();

  // Each of the first threads will finish one result. It reads the residual early, where it has the registers.
  const auto row = static_cast<int>(threadIdx.x / kWeightRows);
  const auto i = static_cast<int>(threadIdx.x % kWeightRows);
  const bool finishes = row < p.rows && p.output(i) < p.outputs && (i < 8 || !is_gated(p.activation));
  const int place = row * p.outputs + p.output(i);
  const auto read_residual = [&] { return finishes && p.residual != nullptr ? p.residual[place] : T{}; };
  const T residual = kNormalises ? T{} : read_residual();

  float sums[4] = {};
  float squares = 0;
  const T* in = p.in + quad() * p.inputs;
#pragma unroll 1
  for (int first = own; first - in_quad() * kPack < p.inputs; first += stride) {
    uint4 x[kSteps];
#pragma unroll
    for (int step = 0, col = first; step < kSteps; ++step, col += kPackedSum)
      x[step] = words_or_zeros(in + col, quad() < p.rows && col < p.inputs);
    __syncwarp();  // so that all are in flight before the first is used
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (kNormalises) {
        add_squares<T>(squares, x[step]);
        if (p.gain != nullptr) x[step] = times_gain(x[step], gain, step * kQuad + in_quad());
      }
      multiply_packs<T>(sums, weights[step][0], weights[step][1], x[step]);
    }
    fetch(first + stride);
  }
#pragma unroll
  for (int e = 0; e < 4; ++e) partials[warp()][2 * in_quad() + e % 2][quad() + e / 2 * 8] = sums[e];
  if constexpr (kNormalises) {
    squares = warp_reduce(squares, kQuad);
    if (in_quad() == 0) partials[warp()][quad()][kWeightRows] = squares;
  }
  __syncthreads();
  if (!finishes) return;

  const auto total = [&](int index) {
    float sum = 0;
    for (int w = 0; w < warps_per_block(); ++w) sum += partials[w][row][index];
    return sum;
  };
  const float scale = kNormalises ? rsqrtf(total(kWeightRows) / static_cast<float>(p.inputs) + p.epsilon) : 1;
  const auto product = [&](int index) {
    return scale * total(index) + (p.bias == nullptr ? 0 : static_cast<float>(p.bias[p.weight_row(index)]));
  };
  float result = activate<T>(p.activation, product(i));
  if (is_gated(p.activation)) result *= product(i + 8);
  result += static_cast<float>(kNormalises ? read_residual() : residual);
  if (p.wide_out) {
    static_cast<float*>(p.out)[place] = result;
  } else {
    static_cast<T*>(p.out)[place] = static_cast<T>(result);
  }
}

void gemv(const Gemv& op, Context& context) {
  with_narrow_type(op.in.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Problem<T> p{op.in.data<T>(),
                       op.weight.data<T>(),
                       op.bias.data<T>(),
                       op.residual.data<T>(),
                       op.gain.data<T>(),
                       op.out.data(),
                       op.out.dtype == DType::f32,
                       static_cast<int>(op.in.rows),
                       static_cast<int>(op.in.cols),
                       static_cast<int>(op.out.cols),
                       op.activation,
                       op.epsilon};
    const int64_t blocks = ceil_div(op.weight.rows, kWeightRows);
    const int warps = blocks <= context.abilities.multiprocessors ? kMostWarps : kUsualWarps;
    constexpr bool kCanNormalise = std::is_same_v<T, Bf16>;
    const auto kernel = op.normalises ? gemv_kernel<T, kCanNormalise> : gemv_kernel<T, false>;
    launch_early(context, kernel, {dim3(blocks), warps * kWarp}, p);
  });
}

}  // namespace

void add_gemv_kernels(Kernels& kernels) { kernels.add(gemv); }

}  // namespace lmsmith::cuda
