// The products on either side of an activation, which is applied to the accumulators.
//
// The forward product keeps the derivative, so that the backward one only multiplies. Their tiles match, and so each
// lane stores its own values and later loads them again, with no rearranging. For SwiGLU there are two for each result:
// by the gate, and by its partner. Beside FP8 gradients, GELU's takes a byte.
// Floor   65,536 x 768 x 3,072: 0.44 ms at 700 TFLOP/s in bf16, and in FP8 0.22 ms for the 0.66 GB that it moves.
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

// GELU's derivative lies within -0.13 and 1.13. The levels of its byte have 0 and 1 among them.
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
      if (col >= place.shape.n) return;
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
  using Derivatives = Kept<kDealt && kKind == Activation::gelu>;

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

  // Derivatives that were prefetched here would mostly have left the cache again before they were read.
  __device__ void begin(const WarpPlace& /*place*/) const { writer_.claim(); }

  __device__ void finish(const WarpPlace& place, const Accumulators& sums) {
    const uint4* kept = Derivatives::at(args_.derivatives, place.row, kParts * place.col, kParts * place.shape.n);
    const int present = place.row < place.shape.m ? min(place.shape.n - place.col, kTileCols) / 16 * kChunkUnits : 0;
    uint4 units[kChunks * kChunkUnits];
    float column_sums[2][8];  // by column of a pair, and by group
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int turn = i / kTurnChunks;
      const int col = place.col + turn * kTurnChunks * 16;
      if (i % kTurnChunks == 0 && col >= place.shape.n) return;
#pragma unroll
      for (int unit = 0; unit < kChunks * kChunkUnits; ++unit) {
        if (unit >= loaded_by(i - 1) && unit < loaded_by(i))
          units[unit] = unit < present ? __ldcs(kept + unit * kWarp) : uint4{};
      }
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
  using Derivatives = Kept<kDealt && kKind == Activation::gelu>;
  static constexpr int kParts = kKind == Activation::swiglu ? 2 : 1;  // of the result, side by side
  static constexpr int kChunks = kTileCols / 16;
  static constexpr int kTurnChunks = 4 / kParts;
  static constexpr int kChunkUnits = kParts * Derivatives::kUnits;

  // Loads run ahead into the registers that finished chunks leave free.
  __device__ static constexpr int loaded_by(int chunk) { return chunk < 0 ? 0 : 4 + chunk * (kChunkUnits + 2); }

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
  auto* launcher = op.activates() ? launch_gemm<Inputs::bf16, ForwardEpilogue<kKind, DType::bf16>>
                                  : launch_gemm<Inputs::bf16_by_row, BackwardEpilogue<kKind, DType::bf16>>;
  if (op.a.dtype == DType::e4m3) launcher = launch_gemm<Inputs::e4m3, ForwardEpilogue<kKind, DType::e4m3>>;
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
