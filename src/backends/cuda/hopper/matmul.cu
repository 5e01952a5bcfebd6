// A linear layer's products with all that follows them: bias, activation or its derivative, bias gradient and FP8
// copies. Floor   65,536 x 768 x 3,072 at 700 TFLOP/s in bf16: 0.44 ms, under which the 0.9 GB that it moves can hide.
#include "backends/cuda/hopper/gemm.cuh"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/kernels/activation.cuh"

namespace lmsmith::cuda::hopper {
namespace {

struct LayerArguments {
  float scale;
  const Fp8Scale* a_scale;
  const Fp8Scale* b_scale;
  const Bf16* bias;
  const Bf16* other;  // the residual, or the activation's input
  Bf16* before;       // gets the product before its activation
  Destination result;
};

// Forward it applies the activation; backward, it multiplies by the derivative. With neither, it adds any residual.
template <Activation kKind, bool kForward, bool kFp8>
class LayerEpilogue {
 public:
  using Arguments = LayerArguments;
  static constexpr bool kStores = true;

  __device__ LayerEpilogue(const Arguments& arguments, const WarpPlace& place)
      : args_(arguments),
        place_(place),
        scale_(arguments.scale),
        quantiser_(kQuantises ? arguments.result.fp8 : Fp8Output{}) {
    if constexpr (kFp8) scale_ *= args_.a_scale->unit * args_.b_scale->unit;
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const int col = place.col + subtile * kSubtileCols + 2 * lane();
      const bool present = kForward && args_.bias != nullptr && col < place.shape.n;
      bias_[subtile] = present ? *reinterpret_cast<const uint32_t*>(args_.bias + col) : 0;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (has_other()) fetch_other(0, i);
    }
  }

  __device__ float2 adjust(float2 sums, int quarter, int col) {
    if constexpr (!kForward) return {sums.x * scale_, sums.y * scale_};
    if (quarter == 0) pair_ = __shfl_sync(kAllLanes, bias_[col / kSubtileCols], col % kSubtileCols / 2 + lane() % 4);
    return {fmaf(sums.x, scale_, __uint_as_float(pair_ << 16)),
            fmaf(sums.y, scale_, __uint_as_float(pair_ & 0xffff0000U))};
  }

  __device__ void finish(int subtile) {
    const LaneShare share = place_.share(args_.result, subtile);
    if (has_other()) await_copies();
    if (kActivates || has_other()) transform(share, subtile);
    LaneRows rows;
    read_subtile(rows, place_.staging);
    share.store(args_.result.values, rows);
    if constexpr (kBackward) share.sum_columns(rows);
    if constexpr (kQuantises) share.quantise<kForward ? DType::e4m3 : DType::e5m2>(rows, quantiser_);
  }

  __device__ void end() const {
    if constexpr (kQuantises) quantiser_.report_maximum();
  }

 private:
  static constexpr bool kActivates = kKind != Activation::none && kForward;
  static constexpr bool kBackward = kKind != Activation::none && !kForward;
  static constexpr bool kQuantises = kFp8 && kKind != Activation::none;

  __device__ bool has_other() const { return kBackward || (!kActivates && args_.other != nullptr); }

  __device__ uint32_t other_slot(int i) const { return lane_address(place_.staging + kSubtileBytes, i); }

  // Each lane fetches what it alone will read, a subtile ahead.
  __device__ void fetch_other(int subtile, int i) const {
    const LaneShare share = place_.share(args_.result, subtile);
    copy_async(other_slot(i), args_.other + (share.has(i) ? share.element(i) : 0), share.has(i));
  }

  // In place and as a loop, which keeps it small in both registers and code.
  __device__ void transform(const LaneShare& share, int subtile) const {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int first = 0; first < 8; first += kAtOnce) {
      Pack<Bf16> product[kAtOnce];
      Pack<Bf16> other[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        product[i] = load_shared(lane_address(place_.staging, first + i));
        if constexpr (!kActivates) other[i] = load_shared(other_slot(first + i));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (kActivates && args_.before != nullptr) share.store(args_.before, first + i, product[i]);
        if (!kActivates && subtile + 1 < kSubtiles) fetch_other(subtile + 1, first + i);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        store_shared(lane_address(place_.staging, first + i), result_of(product[i], other[i]));
    }
  }

  __device__ Pack<Bf16> result_of(const Pack<Bf16>& product, const Pack<Bf16>& other) const {
    if constexpr (kActivates) {
      return cast<Bf16>(activated<Bf16, kKind>(widen(product)));
    } else if constexpr (kBackward) {
      return cast<Bf16>(times_derivative<Bf16, kKind>(widen(product), widen(other)));
    } else {
      Pack<Bf16> sum = product;
#pragma unroll
      for (int j = 0; j < kPack; j += 2) {
        reinterpret_cast<__nv_bfloat162&>(sum[j]) += reinterpret_cast<const __nv_bfloat162&>(other[j]);
      }
      return sum;
    }
  }

  const Arguments& args_;
  const WarpPlace& place_;
  float scale_;
  Quantiser quantiser_;
  uint32_t bias_[kSubtiles];  // the tile's, a pair for each lane and subtile
  uint32_t pair_ = 0;
};

template <Inputs kInputs>
void launch_layer(const Matmul& op, const Context& context, const LayerArguments& arguments) {
  constexpr bool kForward = kInputs == Inputs::bf16 || kInputs == Inputs::e4m3;
  constexpr bool kFp8 = kInputs >= Inputs::e4m3;
  auto* launcher = launch_gemm<kInputs, LayerEpilogue<Activation::none, kForward, kFp8>>;
  if (op.activation == Activation::gelu)
    launcher = launch_gemm<kInputs, LayerEpilogue<Activation::gelu, kForward, kFp8>>;
  if (op.activation == Activation::relu2)
    launcher = launch_gemm<kInputs, LayerEpilogue<Activation::relu2, kForward, kFp8>>;
  launcher(context, op.a, op.b, arguments);
}

}  // namespace

void multiply(const Matmul& op, Context& context) {
  if (op.activation == Activation::swiglu) return multiply_gated(op, context);
  ScratchArena scratch(context);
  const LayerArguments arguments{op.scale,
                                 op.a_scale.data<Fp8Scale>(),
                                 op.b_scale.data<Fp8Scale>(),
                                 op.bias.data<Bf16>(),
                                 (op.residual ? op.residual : op.activation_input).data<Bf16>(),
                                 op.activates() ? op.out.data<Bf16>() : nullptr,
                                 Destination::of(op.activates() ? op.activated : op.out, op.also, scratch)};
  auto* launcher = op.transpose_b ? launch_layer<Inputs::bf16> : launch_layer<Inputs::bf16_by_row>;
  if (op.a.dtype == DType::e4m3) launcher = launch_layer<Inputs::e4m3>;
  if (op.a.dtype == DType::e5m2) launcher = launch_layer<Inputs::e5m2>;
  launcher(op, context, arguments);
  arguments.result.finish(context, op.also);
}

}  // namespace lmsmith::cuda::hopper
