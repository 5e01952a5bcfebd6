// The products on either side of an activation, which is applied to the accumulators.
//
// The forward product keeps the derivative, so that the backward one only multiplies. Their tiles match, and so each
// lane stores its own values and later loads them again, with no rearranging. For SwiGLU there are two for each result:
// by the gate, and by its partner. GELU's takes a byte.
// Floor   65,536 x 768 x 3,072: 0.44 ms at 700 TFLOP/s in bf16, and in FP8 0.22 ms for the 0.66 GB that it moves.
#include "backends/cuda/hopper/byte_levels.cuh"
#include "backends/cuda/hopper/gemm.cuh"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/kernels/activation.cuh"

namespace lmsmith::cuda::hopper {
namespace {

struct ActivationArguments {
  TileDestination result;
  ProductScale scale;
  const Bf16* bias;
  uint4* derivatives;  // null where nothing runs backward
  float* partials;     // of the column sums: a row for every 32
};

// GELU's derivative lies within -0.13 and 1.13. The levels of its byte are about as close as bf16's are
// near 1, and have 0 and 1 among them.
constexpr float kLevelsToOne = 200;
constexpr float kLevelOfZero = 27;

// A chunk of derivatives in memory, as 16-byte units of each lane.
template <bool kBytes>
struct Kept {
  static constexpr int kUnits = kBytes ? 1 : 2;

  __device__ static void store(uint4* to, const Chunk& chunk, bool wanted) {
    const float* values = chunk.at[0][0];
    uint32_t words[4 * kUnits];
#pragma unroll
    for (int i = 0; i < 4 * kUnits; ++i) {
      if constexpr (kBytes) {
        const auto level = [&](int j) { return fmaf(values[4 * i + j], kLevelsToOne, kToLowestByte + kLevelOfZero); };
        words[i] = lowest_bytes(level(0), level(1), level(2), level(3));
      } else {
        words[i] = round_pair(values[2 * i], values[2 * i + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < kUnits; ++i) store_streaming(to + i * kWarp, words + 4 * i, wanted);
  }

  __device__ static Chunk times(Chunk chunk, const uint4* units, float scale) {
    const auto* words = reinterpret_cast<const uint32_t*>(units);
    const float step = scale * (1 / kLevelsToOne);
    chunk.for_each([&](float& value, int group, int quarter, int e) {
      const int i = 8 * group + 2 * quarter + e;
      if constexpr (kBytes) {
        value *= fmaf(biased_byte(words[i / 4], i % 4), 128 * step, -(32768 + kLevelOfZero) * step);
      } else {
        const float2 pair = widen_pair(words[i / 2]);
        value *= scale * (e == 0 ? pair.x : pair.y);
      }
    });
    return chunk;
  }

  // This lane's first unit of the columns from `col`, in a matrix of `cols`.
  __device__ static uint4* at(uint4* matrix, int row, int col, int cols) {
    return matrix + (int64_t{row / kSubtileRows} * cols + col) / 16 * (kUnits * kWarp) + lane();
  }
};

template <Activation kKind, DType kType>
class ForwardEpilogue {
 public:
  using Arguments = ActivationArguments;
  static constexpr bool kDealt = kType != DType::bf16;
  static constexpr bool kGated = kKind == Activation::swiglu;

  __device__ ForwardEpilogue(const Arguments& arguments, uint32_t staging)
      : args_(arguments),
        writer_(arguments.result, staging),
        scale_(kDealt ? arguments.scale.value() : 1),
        factor_(writer_.factor()) {}

  __device__ void begin(const WarpPlace& place) {
    if constexpr (kKind == Activation::gelu) biases_.load(args_.bias, place);
    writer_.claim();
  }

  __device__ void finish(const WarpPlace& place, const Accumulators& sums) {
    uint4* kept = Derivatives::at(args_.derivatives, place.row, place.col, place.shape.n);
    const bool keeps = args_.derivatives != nullptr && place.row < place.shape.m;
    const auto keep = [&](int index, const Chunk& derivatives) {
      // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): nothing is stored unless `keeps`
      Derivatives::store(kept + index * Derivatives::kUnits * kWarp, derivatives, keeps);
    };
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const int col = place.col + subtile * kSubtileCols;
      if (col >= place.end_col) return;
#pragma unroll
      for (int i = 0; i < (kGated ? 2 : 4); ++i) {
        Chunk x = input(sums, 4 * subtile + i);
        Chunk up = kGated ? input(sums, 4 * subtile + i + 2) : Chunk{};
        Chunk derivative;
        x.for_each([&](float& value, int group, int quarter, int e) {
          const Dual dual = evaluate<Bf16, kKind>(value);
          const float partner = kGated ? up.at[group][quarter][e] : 1;
          up.at[group][quarter][e] = dual.value;
          derivative.at[group][quarter][e] = dual.derivative * partner;
          value = dual.value * partner * factor_;
        });
        writer_.put(subtile, i, x);
        keep(4 * subtile + (kGated ? 2 * i : i), derivative);
        if constexpr (kGated) keep(4 * subtile + 2 * i + 1, up);
      }
      writer_.store(subtile, place.row, kGated ? col / 2 : col);
    }
  }

  __device__ void end() const { writer_.end(); }

 private:
  using Derivatives = Kept<kKind == Activation::gelu>;

  __device__ Chunk input(const Accumulators& sums, int index) const {
    if constexpr (kKind == Activation::gelu) return biases_.added<kDealt>(sums, index, scale_);
    Chunk x = sums.chunk(index);
    x.for_each([&](float& value, int, int, int) { value *= scale_; });
    return x;
  }

  const Arguments& args_;
  TileWriter<kType, kGated ? kSubtileCols / 2 : kSubtileCols> writer_;
  float scale_, factor_;
  Biases biases_;
};

// An FP8 mainloop is too short to hide GELU in fp32, and pairs of fp16 are far finer than the two bytes that are kept.
class Fp8GeluEpilogue {
 public:
  using Arguments = ActivationArguments;
  static constexpr bool kDealt = true;
  static constexpr bool kGated = false;

  __device__ Fp8GeluEpilogue(const Arguments& arguments, uint32_t staging)
      : args_(arguments), writer_(arguments.result, staging), scale_(arguments.scale.value() / kReach) {
    constexpr float kLargestHalf = 65504;
    const float factor = kReach * writer_.factor();
    factors_[0] = both(fminf(sqrtf(factor), kLargestHalf));
    factors_[1] = both(fminf(factor / __low2float(factors_[0]), kLargestHalf));
  }

  __device__ void begin(const WarpPlace& place) {
    biases_.load(args_.bias, place);
    writer_.claim();
  }

  __device__ void finish(const WarpPlace& place, const Accumulators& sums) {
    uint4* kept = Kept<true>::at(args_.derivatives, place.row, place.col, place.shape.n);
    const bool keeps = args_.derivatives != nullptr && place.row < place.shape.m;
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const int col = place.col + subtile * kSubtileCols;
      if (col >= place.end_col) return;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int index = 4 * subtile + i;
        const Chunk x = sums.chunk(index);
        uint32_t levels[8];
        uint16_t results[2][4];
#pragma unroll
        for (int group = 0; group < 2; ++group) {
          const float2 bias = biases_.pair<kDealt>(2 * index + group);
#pragma unroll
          for (int q = 0; q < 4; ++q) {
            const __half2 z = __floats2half2_rn(fmaf(x.at[group][q][0], scale_, bias.x / kReach),
                                                fmaf(x.at[group][q][1], scale_, bias.y / kReach));
            activate(z, results[group][q], levels[4 * group + q]);
          }
        }
        uint32_t words[4];
        uint32_t bytes[4];
#pragma unroll
        for (int q = 0; q < 4; ++q) {
          asm("mov.b32 %0, {%1, %2};" : "=r"(words[q]) : "h"(results[0][q]), "h"(results[1][q]));
          bytes[q] = __byte_perm(levels[2 * q], levels[2 * q + 1], 0x6420);
        }
        writer_.put_fp8(subtile, i, words);
        // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): nothing is stored unless `keeps`
        store_streaming(kept + index * kWarp, bytes, keeps);
      }
      writer_.store(subtile, place.row, col);
    }
  }

  __device__ void end() const {
    writer_.end();
    report_maximum(args_.result.scale, kReach * fmaxf(__low2float(maximum_), __high2float(maximum_)));
  }

 private:
  // Inputs and results are divided by this. The gate is flat beyond it, so their squares may saturate at 1.
  static constexpr float kReach = 8;

  __device__ static __half2 both(float value) { return __float2half2_rn(value); }

  // The derivatives' levels are the low bytes of their halves.
  __device__ void activate(const __half2& z, uint16_t& results, uint32_t& levels) {
    constexpr float kLinear = 0.7978845608028654F * kReach;
    constexpr float kCubic = 0.044715F * kLinear * kReach * kReach;
    const __half2 square = __hmul2_sat(z, z);
    __half2 t = __hmul2(z, __hfma2(square, both(kCubic), both(kLinear)));
    asm("tanh.approx.f16x2 %0, %0;" : "+r"(reinterpret_cast<uint32_t&>(t)));
    const __half2 gate = __hfma2(t, both(0.5F), both(0.5F));
    const __half2 value = __hmul2(z, gate);
    const __half2 inner_derivative = __hfma2(square, both(3 * kCubic), both(kLinear));
    const __half2 derivative = __hfma2(value, __hfma2(__hneg2(t), inner_derivative, inner_derivative), gate);
    const __half2 level = __hfma2(derivative, both(kLevelsToOne), both(1024 + kLevelOfZero));
    levels = reinterpret_cast<const uint32_t&>(level);
    maximum_ = __hmax2(maximum_, __habs2(value));
    const __half2 scaled = __hmul2(__hmul2(value, factors_[0]), factors_[1]);
    asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(results) : "r"(reinterpret_cast<const uint32_t&>(scaled)));
  }

  const Arguments& args_;
  TileWriter<DType::e4m3> writer_;
  float scale_;
  __half2 factors_[2];  // whose product may be too large for fp16
  __half2 maximum_ = both(0);
  Biases biases_;
};

template <Activation kKind, DType kType>
class BackwardEpilogue {
 public:
  using Arguments = ActivationArguments;
  static constexpr bool kDealt = kType != DType::bf16;
  static constexpr bool kGated = false;

  __device__ BackwardEpilogue(const Arguments& arguments, uint32_t staging)
      : args_(arguments),
        writer_(arguments.result, staging),
        scale_(kDealt ? arguments.scale.value() * writer_.factor() : 1),
        unit_(1 / writer_.factor()) {}

  // The first derivatives wait in the buffers that the results will take.
  __device__ void begin(const WarpPlace& place) const {
    writer_.claim();
    const uint4* kept = first_unit(place);
    const int present = units_of(place);
#pragma unroll
    for (int unit = 0; unit < kStaged; ++unit)
      copy_async(staged(unit), unit < present ? kept + unit * kWarp : args_.derivatives, unit < present);
  }

  __device__ void finish(const WarpPlace& place, const Accumulators& sums) {
    const uint4* kept = first_unit(place);
    const int present = units_of(place);
    await_copies();
    uint4 units[kChunks * kChunkUnits];
    float column_sums[2][8];  // by column of a pair, and by group
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int turn = i / kTurnChunks;
      const int col = place.col + turn * kTurnChunks * 16;
      if (i % kTurnChunks == 0 && col >= place.end_col) return;
#pragma unroll
      for (int unit = 0; unit < kChunks * kChunkUnits; ++unit) {
        if (unit < loaded_by(i - 1) || unit >= loaded_by(i)) continue;
        if (unit < kStaged) units[unit] = load_shared<uint4>(staged(unit));
        if (unit >= kStaged) units[unit] = unit < present ? __ldcs(kept + unit * kWarp) : uint4{};
      }
      if (i == 0) writer_.claim();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const Chunk d = Derivatives::times(sums.chunk(i), units + (i * kParts + part) * Derivatives::kUnits, scale_);
        writer_.put(turn, part * kTurnChunks + i % kTurnChunks, d);
#pragma unroll
        for (int group = 0; group < 2; ++group) {
          const auto& x = d.at[group];
#pragma unroll
          for (int e = 0; e < 2; ++e) column_sums[e][i % 4 * 2 + group] = (x[0][e] + x[1][e]) + (x[2][e] + x[3][e]);
        }
      }
      if (i % kTurnChunks < kTurnChunks - 1) continue;
      writer_.store(turn, place.row, col, kParts == 2 ? place.shape.n + col : -1);
      if (kKind == Activation::gelu && args_.partials != nullptr && present > 0) report(column_sums, place, col);
    }
  }

  __device__ void end() const { writer_.end(); }

 private:
  using Derivatives = Kept<kKind == Activation::gelu>;
  static constexpr int kParts = kKind == Activation::swiglu ? 2 : 1;  // of the result, side by side
  static constexpr int kChunks = kTileCols / 16;
  static constexpr int kTurnChunks = 4 / kParts;
  static constexpr int kChunkUnits = kParts * Derivatives::kUnits;

  // Loads run ahead into the registers that finished chunks leave free.
  __device__ static constexpr int loaded_by(int chunk) { return chunk < 0 ? 0 : 4 + chunk * (kChunkUnits + 2); }

  // Those in the first buffer are loaded before the first chunk, and those in the second before the first turn ends.
  static constexpr int kStaged = kParts == 1 ? 12 : 10;
  __device__ uint32_t staged(int unit) const {
    const bool first = unit < loaded_by(0);
    return writer_.buffer(first ? 0 : 1) +
           ((first ? unit : unit - loaded_by(0)) * kWarpgroup + threadIdx.x % kWarpgroup) * sizeof(uint4);
  }

  __device__ const uint4* first_unit(const WarpPlace& place) const {
    return Derivatives::at(args_.derivatives, place.row, kParts * place.col, kParts * place.shape.n);
  }
  __device__ static int units_of(const WarpPlace& place) {
    return place.row < place.shape.m ? min(place.end_col - place.col, kTileCols) / 16 * kChunkUnits : 0;
  }

  __device__ void report(float (&sums)[2][8], const WarpPlace& place, int col) const {
    float* row = args_.partials + int64_t{place.row / kSubtileRows} * place.shape.n;
    *reinterpret_cast<float2*>(row + col + Fragments<kDealt>::col(lane() / 4)) = {scattered_sum<4>(sums[0]) * unit_,
                                                                                  scattered_sum<4>(sums[1]) * unit_};
  }

  const Arguments& args_;
  TileWriter<kType, kSubtileCols / kParts> writer_;
  float scale_, unit_;
};

template <Activation kKind>
void launch_for(const Matmul& op, const Context& context, const ActivationArguments& arguments) {
  using Fp8Forward =
      std::conditional_t<kKind == Activation::gelu, Fp8GeluEpilogue, ForwardEpilogue<kKind, DType::e4m3>>;
  auto* launcher = op.activates() ? launch_gemm<Inputs::bf16, ForwardEpilogue<kKind, DType::bf16>>
                                  : launch_gemm<Inputs::bf16_by_row, BackwardEpilogue<kKind, DType::bf16>>;
  if constexpr (kKind == Activation::gelu) {  // which GPT-2's widths need
    launcher = op.activates() ? launch_fitted_gemm<Inputs::bf16, ForwardEpilogue<kKind, DType::bf16>>
                              : launch_fitted_gemm<Inputs::bf16_by_row, BackwardEpilogue<kKind, DType::bf16>>;
  }
  if (op.a.dtype == DType::e4m3) launcher = launch_gemm<Inputs::e4m3, Fp8Forward>;
  if (op.a.dtype == DType::e5m2) launcher = launch_gemm<Inputs::e5m2, BackwardEpilogue<kKind, DType::e5m2>>;
  launcher(context, op.a, op.b, op.thin, arguments);
}

}  // namespace

void multiply_activating(const Matmul& op, Context& context) {
  const bool gated = op.activation == Activation::swiglu;
  ScratchArena scratch(context.scratch);
  const Destination sums = Destination::of(op.out, op.also, scratch);
  const ActivationArguments arguments{
      TileDestination::of(op.result(), op.also, gated ? kSubtileCols / 2 : kSubtileCols), ProductScale::of(op),
      op.bias.data<Bf16>(), (op.activates() ? op.out : op.activation_input).data<uint4>(), sums.partials};
  auto* launcher = op.activation == Activation::gelu ? launch_for<Activation::gelu> : launch_for<Activation::relu2>;
  (gated ? launch_for<Activation::swiglu> : launcher)(op, context, arguments);
  sums.finish(context, op.also);
}

}  // namespace lmsmith::cuda::hopper
