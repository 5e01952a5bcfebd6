// A linear layer's products, with a bias and a residual, or times the derivative at an activation's stored input or
// result.
#include "backends/cuda/hopper/fetch.cuh"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/kernels/activation.cuh"

namespace lmsmith::cuda::hopper {
namespace {

struct LinearArguments {
  TileDestination result;
  ProductScale scale;
  const Bf16* bias;
  const Bf16* other;  // the residual, or the activation's input or result
};

template <Activation kKind, bool kReadsResult = false>
class LinearEpilogue {
 public:
  using Arguments = LinearArguments;
  static constexpr bool kDealt = false;
  static constexpr bool kGated = false;

  __device__ LinearEpilogue(const Arguments& arguments, uint32_t staging)
      : args_(arguments), writer_(arguments.result, staging), scale_(arguments.scale.value()) {}

  __device__ void begin(const WarpPlace& place) {
    biases_.load(args_.bias, place);
    writer_.claim();
    if (args_.other != nullptr) fetch_ahead(writer_, args_.other, place);
  }

  __device__ void finish(const WarpPlace& place, const Accumulators& sums) {
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      if (subtile == 2 && args_.other != nullptr) fetch_subtile(writer_, args_.other, place, subtile);
      Chunk chunks[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) chunks[i] = biases_.added<kDealt>(sums, 4 * subtile + i, scale_);
      if (args_.other != nullptr) combine(chunks, subtile);
#pragma unroll
      for (int i = 0; i < 4; ++i) writer_.put(subtile, i, chunks[i]);
      writer_.store(subtile, place.row, place.col + subtile * kSubtileCols);
    }
  }

  __device__ void end() const { writer_.end(); }

 private:
  __device__ static float derivative(float other) {
    if constexpr (kReadsResult) {
      asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(other));
      return 2 * other;
    } else {
      return evaluate<Bf16, kKind>(other).derivative;
    }
  }

  __device__ void combine(Chunk (&chunks)[4], int subtile) const {
    await_copies();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Chunk others = writer_.get(subtile, i);
      chunks[i].for_each([&](float& value, int group, int quarter, int e) {
        const float other = others.at[group][quarter][e];
        value = kKind == Activation::none ? value + other : value * derivative(other);
      });
    }
  }

  const Arguments& args_;
  TileWriter<DType::bf16> writer_;
  float scale_;
  Biases biases_;
};

}  // namespace

void multiply(const Matmul& op, Context& context) {
  if (op.activates() || op.keeps_derivative) return multiply_activating(op, context);
  using Plain = LinearEpilogue<Activation::none>;
  auto* launcher = op.transpose_b ? launch_gemm<Inputs::bf16, Plain> : launch_gemm<Inputs::bf16_by_row, Plain>;
  if (op.a.dtype == DType::e4m3) launcher = launch_gemm<Inputs::e4m3, Plain>;
  if (op.a.dtype == DType::e5m2) launcher = launch_gemm<Inputs::e5m2, Plain>;
  if (op.activation == Activation::gelu) launcher = launch_gemm<Inputs::bf16_by_row, LinearEpilogue<Activation::gelu>>;
  if (op.activation == Activation::relu2)
    launcher = launch_gemm<Inputs::bf16_by_row, LinearEpilogue<Activation::relu2>>;
  if (op.reads_result) launcher = launch_gemm<Inputs::bf16_by_row, LinearEpilogue<Activation::relu2, true>>;
  launcher(context, op.a, op.b, op.thin,
           {TileDestination::of(op.out), ProductScale::of(op), op.bias.data<Bf16>(),
            (op.residual ? op.residual : op.activation_input).data<Bf16>()});
}

}  // namespace lmsmith::cuda::hopper
