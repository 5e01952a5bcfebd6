// A linear layer's products with all that follows them: bias, activation or its slope, bias gradient and FP8 copies.
// Floor   65,536 x 768 x 3,072 at 700 TFLOP/s in bf16: 0.44 ms, under which the 0.9 GB that it moves can hide.
#include "backends/cuda/activation.cuh"
#include "backends/cuda/fp8.cuh"
#include "backends/cuda/hopper/gemm.cuh"
#include "backends/cuda/hopper/kernels.h"

namespace lmsmith::cuda::hopper {
namespace {

struct LayerArguments {
  float scale;
  const Fp8Scale* a_scale;
  const Fp8Scale* b_scale;
  const Bf16* bias;
  const Bf16* other;  // the residual, or the activation's input
  Bf16* before;       // gets the product before its activation
  Bf16* result;
  float* partials;  // a row of column sums for each warp's rows
  Fp8Output fp8;
};

// Forward it applies the activation; backward, it multiplies by the slope. With neither, it adds any residual.
template <Activation kKind, bool kForward, bool kFp8>
class LayerEpilogue {
 public:
  using Arguments = LayerArguments;

  __device__ LayerEpilogue(const Arguments& arguments, const WarpPlace& place)
      : args_(arguments), place_(place), scale_(arguments.scale), quantise_(kFp8 ? arguments.fp8 : Fp8Output{}) {
    if constexpr (kFp8) scale_ *= args_.a_scale->unit * args_.b_scale->unit;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int col = place.col + piece * kPieceCols + 2 * lane();
      const bool present = kForward && args_.bias != nullptr && col < place.shape.n;
      bias_[piece] = present ? *reinterpret_cast<const uint32_t*>(args_.bias + col) : 0;
    }
    fetch_other(0);
  }

  __device__ float2 adjust(float2 sums, int quarter, int col) {
    if constexpr (!kForward) return {sums.x * scale_, sums.y * scale_};
    if (quarter == 0) pair_ = __shfl_sync(kAllLanes, bias_[col / kPieceCols], col % kPieceCols / 2 + lane() % 4);
    return {fmaf(sums.x, scale_, __uint_as_float(pair_ << 16)),
            fmaf(sums.y, scale_, __uint_as_float(pair_ & 0xffff0000U))};
  }

  __device__ void finish(int piece) {
    Pack<Bf16> product[8];
    Pack<Bf16> other[8];
    if (has_other()) await_copies();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      product[i] = load_shared(place_.slot(i));
      if (has_other()) other[i] = load_shared(place_.slot(i) + kPieceBytes);
    }
    if (piece + 1 < kPieces) fetch_other(piece + 1);

    const int rows = rows_in(piece);
    const int64_t first = first_element(piece);
    Floats sums{};
    uint2 bytes[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int64_t at = first + int64_t{i} * place_.shape.n;
      const Pack<Bf16> result = result_of(product[i], other[i]);
      if (kActivates && args_.before != nullptr && i < rows) store_whole(args_.before + at, product[i]);
      if (args_.result != nullptr && i < rows) store_whole(args_.result + at, result);
        // Outside the matrix a slope's product is zero, so the sums need no mask.
#pragma unroll
      for (int j = 0; kSlopes && j < kPack; ++j) sums[j] += widen(result)[j];
      if constexpr (kQuantises)
        bytes[i] = quantise_.template as < kForward ? DType::e4m3 : DType::e5m2 > (result, rows > 0);
    }
    if (kSlopes && args_.partials != nullptr) leave_partials(sums, piece);
    if (kQuantises && rows > 0) write_fp8(bytes, piece);
  }

  __device__ void end() const {
    if (kQuantises && args_.fp8.scale != nullptr) quantise_.report_maximum();
  }

 private:
  static constexpr bool kActivates = kKind != Activation::none && kForward;
  static constexpr bool kSlopes = kKind != Activation::none && !kForward;
  static constexpr bool kQuantises = kFp8 && kKind != Activation::none;

  __device__ static void store_whole(Bf16* to, const Pack<Bf16>& pack) {
    copy_pack(*reinterpret_cast<Pack<Bf16>*>(to), pack);
  }

  __device__ bool has_other() const { return kSlopes || (!kActivates && args_.other != nullptr); }
  __device__ int rows_in(int piece) const {
    return place_.first_col(piece) < place_.shape.n ? place_.shape.m - place_.first_row() : 0;
  }
  __device__ int64_t first_element(int piece) const {
    return int64_t{place_.first_row()} * place_.shape.n + place_.first_col(piece);
  }

  // Each lane fetches what it alone will read, a piece ahead.
  __device__ void fetch_other(int piece) const {
    if (!has_other()) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool present = i < rows_in(piece);
      copy_async(place_.slot(i) + kPieceBytes,
                 args_.other + (present ? first_element(piece) + int64_t{i} * place_.shape.n : 0), present);
    }
  }

  __device__ Pack<Bf16> result_of(const Pack<Bf16>& product, const Pack<Bf16>& other) const {
    if constexpr (kActivates) {
      return cast<Bf16>(activated<Bf16, kKind>(widen(product)));
    } else if constexpr (kSlopes) {
      return cast<Bf16>(times_slope<Bf16, kKind>(widen(product), widen(other)));
    } else {
      Pack<Bf16> sum = product;
#pragma unroll
      for (int j = 0; j < kPack && has_other(); j += 2) {
        reinterpret_cast<__nv_bfloat162&>(sum[j]) += reinterpret_cast<const __nv_bfloat162&>(other[j]);
      }
      return sum;
    }
  }

  __device__ void leave_partials(Floats sums, int piece) const {
#pragma unroll
    for (float& sum : sums.at) sum = warp_reduce(sum, kWarp, 8);
    if (lane() >= 8 || rows_in(piece) <= 0) return;
    copy_pack(*reinterpret_cast<Floats*>(args_.partials + place_.row / kHopperWarpRows * place_.shape.n +
                                         place_.first_col(piece)),
              sums);
  }

  // Four lanes fill a sector of each transposed row.
  __device__ void write_fp8(const uint2 (&bytes)[8], int piece) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (args_.fp8.plain != nullptr)
        *reinterpret_cast<uint2*>(args_.fp8.plain + first_element(piece) + int64_t{i} * place_.shape.n) = bytes[i];
    }
    if (args_.fp8.transposed == nullptr) return;
    uint8_t* to = args_.fp8.transposed + int64_t{place_.first_col(piece)} * place_.shape.m + place_.first_row();
    const auto write_columns = [&](uint4 upper, uint4 lower) {
      for (const uint2 column :
           {uint2{upper.x, lower.x}, uint2{upper.y, lower.y}, uint2{upper.z, lower.z}, uint2{upper.w, lower.w}}) {
        *reinterpret_cast<uint2*>(to) = column;
        to += place_.shape.m;
      }
    };
    write_columns(transpose_bytes(bytes[0].x, bytes[1].x, bytes[2].x, bytes[3].x),
                  transpose_bytes(bytes[4].x, bytes[5].x, bytes[6].x, bytes[7].x));
    write_columns(transpose_bytes(bytes[0].y, bytes[1].y, bytes[2].y, bytes[3].y),
                  transpose_bytes(bytes[4].y, bytes[5].y, bytes[6].y, bytes[7].y));
  }

  const Arguments& args_;
  const WarpPlace& place_;
  float scale_;
  Quantiser quantise_;
  uint32_t bias_[kPieces];  // the tile's, a pair for each lane and piece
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
  const int64_t warps_down = ceil_div(op.m(), kHopperWarpRows);
  float* partials = op.also.column_sums ? ScratchPieces(context).take<float>(warps_down * op.n()) : nullptr;
  const LayerArguments arguments{op.scale,
                                 op.a_scale.data<Fp8Scale>(),
                                 op.b_scale.data<Fp8Scale>(),
                                 op.bias.data<Bf16>(),
                                 (op.residual ? op.residual : op.activation_input).data<Bf16>(),
                                 op.activates() ? op.out.data<Bf16>() : nullptr,
                                 (op.activates() ? op.activated : op.out).data<Bf16>(),
                                 partials,
                                 Fp8Output::of(op.also)};
  auto* launcher = op.transpose_b ? launch_layer<Inputs::bf16> : launch_layer<Inputs::bf16_by_row>;
  if (op.a.dtype == DType::e4m3) launcher = launch_layer<Inputs::e4m3>;
  if (op.a.dtype == DType::e5m2) launcher = launch_layer<Inputs::e5m2>;
  launcher(op, context, arguments);
  if (partials != nullptr) sum_partials(context, partials, warps_down, op.n(), &op.also.column_sums, 1);
}

}  // namespace lmsmith::cuda::hopper
