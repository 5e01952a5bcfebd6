// RoPE and QK-norm in the epilogue of the product that makes queries, keys and values.
//
// A head of 128 would straddle tiles of 192 columns, so the product is computed transposed: a tile is 128 channels of
// 192 tokens. The sums are turned back on their way through shared memory, from which lanes take them as they would
// from a matrix in kernels/rotary.cu.
// Floor   32,768 x 1,024 x 4,096: 0.39 ms at 700 TFLOP/s in bf16, and in FP8 0.21 ms for the 0.57 GB that it moves.
#include "backends/cuda/hopper/gemm.cuh"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/kernels/norm.cuh"
#include "backends/cuda/kernels/rotary.cuh"

namespace lmsmith::cuda::hopper {
namespace {

struct RotaryArguments {
  ProductScale scale;
  const Bf16* bias;
  Bf16* unrotated;  // it may be null
  Bf16* result;
  const float* waves;
  const int32_t* positions;
  const Bf16 *query_gain, *key_gain;
  int key_column, value_column;
  bool normalised;
  float epsilon;
};

// In a `WarpPlace`, rows are channels and columns are tokens.
template <int kSize>
class RotaryEpilogue {
 public:
  using Arguments = RotaryArguments;
  static constexpr bool kDealt = false;
  static constexpr bool kGated = false;

  __device__ RotaryEpilogue(const Arguments& arguments, uint32_t staging)
      : args_(arguments), staging_(staging), scale_(arguments.scale.value()) {}

  __device__ void begin(const WarpPlace& place) {
    const bool biased = args_.bias != nullptr && place.row < place.shape.m;
    bias_ = biased ? __bfloat162float(args_.bias[place.row + lane()]) : 0;
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const int token = place.col + subtile * kSubtileCols + first_token() + lane() % kTokens;
      positions_[subtile] = args_.positions[min(token, place.shape.n - 1)];
    }
  }

  // Two subtiles fit in shared memory, and the third waits in registers. The loop stays rolled, to keep the code small.
  __device__ void finish(const WarpPlace& place, const Accumulators& sums) {
    const int first_head = place.row / kTileRows * kTileRows;
    const int head = first_head + head_in_tile();
    const bool tile_turns = first_head < args_.value_column;
    float biases[4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      biases[quarter] = __shfl_sync(kAllLanes, bias_, Fragments<kDealt>::row(quarter));
    stage(0, rounded(sums, 0, biases));
    stage(1, rounded(sums, 1, biases));
    const Rounded last = rounded(sums, 2, biases);
    sync_warpgroup(kFirstBarrier);
    // The barrier also keeps these loads from rising to where the sums fill the registers.
    const Bf16* gain = head < args_.key_column ? args_.query_gain : args_.key_gain;
    const Halves<Bf16> gains{read_optional(gain, channel(), 1.0F), read_optional(gain, kSize / 2 + channel(), 1.0F)};
    const Waves waves(args_.waves, kSize, channel());
    const LaneNorm norm{kGroup, kSize, args_.epsilon};
#pragma unroll 1
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      Halves<Bf16> x[kTokens];
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const int low = head_in_tile() + channel();
        x[i] = {load_shared(address(subtile, first_token() + i, low)),
                load_shared(address(subtile, first_token() + i, low + kSize / 2))};
      }
      sync_warpgroup(kFirstBarrier);  // this buffer is free, and the next is full
      if (subtile == 0) stage(2, last);
      const int token = place.col + subtile * kSubtileCols + first_token();
      const int tokens = head < place.shape.m ? place.shape.n - token : 0;
      const int64_t first = int64_t{token} * place.shape.m + head + channel();
      const auto write = [&](int i, const Halves<Bf16>& values, bool wanted) {
        Bf16* to = args_.result + first + i * place.shape.m;
        if (!wanted || i >= tokens) return;
        write_pack(to, values.low);
        write_pack(to + kSize / 2, values.high);
      };
      if (args_.unrotated != nullptr) {
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
          Bf16* to = args_.unrotated + first + i * place.shape.m;
          store_streaming(to, reinterpret_cast<const uint32_t*>(&x[i].low), i < tokens);
          store_streaming(to + kSize / 2, reinterpret_cast<const uint32_t*>(&x[i].high), i < tokens);
        }
      }
      const bool turns = tile_turns && (kSize == kTileRows || head < args_.value_column);
      if (!turns) {
#pragma unroll
        for (int i = 0; i < kTokens; ++i) write(i, x[i], true);
      }
      if (!tile_turns) continue;
      float scales[kTokens] = {1, 1, 1, 1};
      if (args_.normalised) {
#pragma unroll
        for (int i = 0; i < kTokens; ++i) scales[i] = norm.inverse_rms(Pairs(x[i]));
      }
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const Angles angles = waves.at(__shfl_sync(kAllLanes, positions_[0], i, kTokens));
        write(i, LaneNorm::scaled(Pairs(x[i]), scales[i], Pairs(gains)).rotated(angles, 1).as<Bf16>(), turns);
      }
      positions_[0] = positions_[1];
      positions_[1] = positions_[2];
    }
  }

  __device__ void end() const {}

 private:
  static constexpr int kFirstBarrier = 2;           // after the two at which the consumers take turns
  static constexpr int kGroup = kSize / 2 / kPack;  // lanes a head
  static constexpr int kTokens = 4;                 // that a lane has of each subtile

  // A subtile in bf16, by group of tokens and quarter of the warp's channels.
  struct Rounded {
    uint32_t pairs[8][4];
  };

  __device__ static int first_token() { return (warp() % kWarpsAGroup * 4 + lane() / kGroup % 4) * kTokens; }
  __device__ static int head_in_tile() { return lane() / (4 * kGroup) * kSize; }
  __device__ static int channel() { return lane() % kGroup * kPack; }

  // Swizzled, so that neither eight tokens nor the lanes of a head share banks.
  __device__ uint32_t address(int subtile, int token, int channel) const {
    return staging_ + subtile % 2 * kStagingBufferBytes + (token * kTileRows + (channel ^ token % 8 * kPack)) * 2;
  }

  __device__ Rounded rounded(const Accumulators& sums, int subtile, const float (&biases)[4]) const {
    Rounded result;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const auto [left, right] = sums.chunk(4 * subtile + i / 8).at[i / 4 % 2][i % 4];
      result.pairs[i / 4][i % 4] = round_pair(fmaf(left, scale_, biases[i % 4]), fmaf(right, scale_, biases[i % 4]));
    }
#pragma unroll
    for (auto& pairs : result.pairs) pin(pairs);
    return result;
  }

  __device__ void stage(int subtile, const Rounded& values) const {
    const uint32_t first = address(subtile, lane() % 8, warp() % kWarpsAGroup * kSubtileRows + lane() / 8 * kPack);
#pragma unroll
    for (int group = 0; group < 8; ++group)
      store_transposed_matrices(first + group * 8 * kTileRows * 2, values.pairs[group]);
  }

  const Arguments& args_;
  uint32_t staging_;
  float scale_;
  float bias_ = 0;                 // of the warp's channel `lane()`
  int positions_[kSubtiles] = {};  // of the lane's token `lane() % kTokens` in each subtile
};

template <int kSize>
constexpr auto launcher_for(DType inputs) {
  return inputs == DType::e4m3 ? launch_gemm<Inputs::e4m3, RotaryEpilogue<kSize>>
                               : launch_gemm<Inputs::bf16, RotaryEpilogue<kSize>>;
}

}  // namespace

void multiply_and_rotate(const MatmulRotary& op, Context& context) {
  const auto& [product, rotary] = op;
  const Heads& heads = rotary.heads;
  auto* launcher = heads.size == 64 ? launcher_for<64>(product.a.dtype) : launcher_for<128>(product.a.dtype);
  launcher(context, product.b, product.a, {product.thin.b, product.thin.a, true},
           {ProductScale::of(product), product.bias.data<Bf16>(), product.out.data<Bf16>(), rotary.out.data<Bf16>(),
            rotary.waves.data<float>(), rotary.positions.data<int32_t>(), rotary.norm.query_gain.data<Bf16>(),
            rotary.norm.key_gain.data<Bf16>(), static_cast<int>(heads.key_column()),
            static_cast<int>(heads.value_column()), rotary.norm.enabled, rotary.norm.epsilon});
}

}  // namespace lmsmith::cuda::hopper
