// The products on either side of a ternary model's squared ReLU, whose result is rounded on the accumulators.
//
// Rounding needs each row's largest value, so the tiles of the same rows run at the same time and exchange theirs, as
// in norms.cu. These maxima stay in memory as the scales of the derivative, which takes a byte. The two products' tiles
// match, so each lane later loads the very bytes that it stored.
// Floor   65,536 x 512 x 2,048: 0.17 ms either way, at 800 TFLOP/s or for the 0.47 GB that it moves.
#include "backends/cuda/hopper/byte_levels.cuh"
#include "backends/cuda/hopper/gemm.cuh"
#include "backends/cuda/rwkv/rwkv.h"
#include "ops/ternary.h"

namespace lmsmith::cuda::hopper {
namespace {

constexpr int kChunks = kTileCols / 16;
constexpr float kTopLevel = 255;
static_assert(kTileCols >= RoundedDerivative::kShortestRun);

struct QuantiseArguments {
  TileDestination result;
  uint4* levels;  // a lane's share of a chunk is one of these
  float* tops;    // [tiles across, rows]: the largest inputs

  static QuantiseArguments of(const Matmul& product, const RoundedDerivative& derivative) {
    return {TileDestination::of(product.result()), derivative.levels.data<uint4>(), derivative.scales.data<float>()};
  }

  __device__ uint4* first_levels(const WarpPlace& place) const {
    return levels + (int64_t{place.row / kSubtileRows} * place.shape.n + place.col) / 16 * kWarp + lane();
  }
  // Four lanes have the same four rows, one in each quarter, and each lane looks after one of them.
  __device__ float* top(const WarpPlace& place, int tile) const {
    return tops + int64_t{tile} * place.shape.m + place.row + lane();
  }
};

__device__ float of_quarter(float value, int quarter) { return __shfl_sync(kAllLanes, value, quarter, 4); }

class ForwardEpilogue {
 public:
  using Arguments = QuantiseArguments;
  static constexpr bool kDealt = false;
  static constexpr bool kGated = false;

  __device__ ForwardEpilogue(const Arguments& arguments, uint32_t staging)
      : args_(arguments), writer_(arguments.result, staging) {}

  __device__ void begin(const WarpPlace& /*place*/) const { writer_.claim(); }

  __device__ void finish(const WarpPlace& place, const Accumulators& sums) {
    const bool present = place.row < place.shape.m;
    Rectified x;
    const float own_top = rectify(sums, x);
    if (present)
      asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(args_.top(place, place.col / kTileCols)), "f"(own_top));
    keep_derivative(place, x, own_top);
    write_rounded(place, x, present ? top_of_row(place) : 0);
  }

  __device__ void end() const { writer_.end(); }

 private:
  using Pair = __nv_bfloat162;
  using Rectified = uint32_t[kChunks][2][4];  // pairs, as in a Chunk

  __device__ static Pair& as_pair(uint32_t& word) { return reinterpret_cast<Pair&>(word); }
  __device__ static uint32_t squared(uint32_t pair) {
    asm volatile("mul.rn.bf16x2 %0, %0, %0;" : "+r"(pair));
    return pair;
  }

  // Of body(value, quarter), for the values of each transform(pair).
  template <class Transform, class Body>
  __device__ static Chunk chunk_of(const uint32_t (&pairs)[2][4], Transform transform, Body body) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = widen_pair(transform(pairs[i / 4][i % 4]));
      chunk.at[i / 4][i % 4][0] = body(pair.x, i % 4);
      chunk.at[i / 4][i % 4][1] = body(pair.y, i % 4);
    }
    return chunk;
  }

  // Returns the largest value in this lane's row of the tile. It is never 0, which stands for one that is yet to come.
  __device__ static float rectify(const Accumulators& sums, Rectified& x) {
    Pair tops[4] = {};
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      const Chunk chunk = sums.chunk(index);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* pair = chunk.at[i / 4][i % 4];
        uint32_t& word = x[index][i / 4][i % 4];
        asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair[1]), "f"(pair[0]));
        tops[i % 4] = __hmax2(tops[i % 4], as_pair(word));
      }
    }
    float own = 0x1p-60F;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float top = warp_reduce<Max>(fmaxf(__low2float(tops[quarter]), __high2float(tops[quarter])), 4);
      if (quarter == lane() % 4) own = fmaxf(own, top);
    }
    return own;
  }

  __device__ void keep_derivative(const WarpPlace& place, const Rectified& x, float own_top) const {
    float scales[4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) scales[quarter] = of_quarter(__fdividef(kTopLevel, own_top), quarter);
    uint4* levels = args_.first_levels(place);
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      const Chunk chunk = chunk_of(
          x[index], [](uint32_t pair) { return pair; },
          [&](float value, int quarter) { return fmaf(value, scales[quarter], kToLowestByte); });
      const auto& [left, right] = chunk.at;
      uint32_t words[4];
#pragma unroll
      for (int q = 0; q < 4; ++q) words[q] = lowest_bytes(left[q][0], left[q][1], right[q][0], right[q][1]);
      store_streaming(levels + index * kWarp, words,
                      place.row < place.shape.m && place.col + 16 * index < place.shape.n);
    }
  }

  __device__ float top_of_row(const WarpPlace& place) const {
    constexpr int kAtOnce = 12;
    const int across = place.shape.tiles_across();
    float top = 0;
#pragma unroll 1
    for (int tile = 0; tile < across;) {
      float least = 1;
      float found[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];"
                     : "=f"(found[i])
                     : "l"(args_.top(place, min(tile + i, across - 1))));
#pragma unroll
      for (const float value : found) {
        least = fminf(least, value);
        top = fmaxf(top, value);
      }
      if (__all_sync(kAllLanes, least > 0)) tile += kAtOnce;
    }
    return top;
  }

  // With the roundings of the unfused ops, and so with their bits.
  __device__ void write_rounded(const WarpPlace& place, const Rectified& x, float top) {
    const float largest = widen_pair(squared(round_pair(top, 0))).x;
    const ternary::RowGrid own(largest);
    ternary::RowGrid grids[4] = {own, own, own, own};
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      grids[quarter].scale = of_quarter(own.scale, quarter);
      grids[quarter].unit = of_quarter(own.unit, quarter);
    }
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const int col = place.col + subtile * kSubtileCols;
      if (col >= place.shape.n) return;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        writer_.put(subtile, i, chunk_of(x[4 * subtile + i], squared, [&](float value, int quarter) {
                      return grids[quarter](value);
                    }));
      }
      writer_.store(subtile, place.row, col);
    }
  }

  const Arguments& args_;
  TileWriter<DType::bf16> writer_;
};

class BackwardEpilogue {
 public:
  using Arguments = QuantiseArguments;
  static constexpr bool kDealt = false;
  static constexpr bool kGated = false;

  __device__ BackwardEpilogue(const Arguments& arguments, uint32_t staging)
      : args_(arguments), writer_(arguments.result, staging) {}

  __device__ void begin(const WarpPlace& place) {
    top_ = place.row < place.shape.m ? *args_.top(place, place.col / kTileCols) : 0;
    load(place, 0, kLoadedEarly);
    writer_.claim();
  }

  __device__ void finish(const WarpPlace& place, const Accumulators& sums) {
    float steps[4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) steps[quarter] = of_quarter(top_ * (2 * 128 / kTopLevel), quarter);
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      const int col = place.col + index / 4 * kSubtileCols;
      if (index % 4 == 0 && col >= place.shape.n) return;
      const auto* words = reinterpret_cast<const uint32_t*>(levels_ + index);
      Chunk d = sums.chunk(index);
      d.for_each([&](float& value, int group, int quarter, int e) {
        value *= fmaf(biased_byte(words[quarter], 2 * group + e), steps[quarter], -256 * steps[quarter]);
      });
      writer_.put(index / 4, index % 4, d);
      load(place, kLoadedEarly + 4 * index, kLoadedEarly + 4 * (index + 1));  // into the registers that `d` has left
      if (index % 4 == 3) writer_.store(index / 4, place.row, col);
    }
  }

  __device__ void end() const { writer_.end(); }

 private:
  static constexpr int kLoadedEarly = 4;  // chunks, for which there are registers beside the accumulators

  __device__ void load(const WarpPlace& place, int first, int end) {
    const uint4* levels = args_.first_levels(place);
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      const bool present = place.row < place.shape.m && place.col + 16 * index < place.shape.n;
      if (index >= first && index < end) levels_[index] = present ? __ldcs(levels + index * kWarp) : uint4{};
    }
  }

  const Arguments& args_;
  TileWriter<DType::bf16> writer_;
  uint4 levels_[kChunks];
  float top_ = 0;
};

void forward(const MatmulQuantise& op, Context& context) {
  const Matmul& product = op.product;
  const auto arguments = QuantiseArguments::of(product, op.derivative);
  const int64_t tops = ceil_div(product.n(), kTileCols) * product.m();
  check(cudaMemsetAsync(arguments.tops, 0, tops * sizeof(float), context.stream), "zeroing memory");
  launch_gemm<Inputs::bf16, ForwardEpilogue, TileOrder::by_rows>(context, product.a, product.b, product.thin,
                                                                 arguments);
}

void backward(const MatmulQuantiseBackward& op, Context& context) {
  const Matmul& product = op.product;
  launch_gemm<Inputs::bf16_by_row, BackwardEpilogue>(context, product.a, product.b, product.thin,
                                                     QuantiseArguments::of(product, op.derivative));
}

}  // namespace

void add_matmul_quantise_kernels(Kernels& kernels) {
  kernels.add(forward);
  kernels.add(backward);
}

}  // namespace lmsmith::cuda::hopper
