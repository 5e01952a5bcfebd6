// The head's product, with an epilogue that makes each logit into E = 2^(logit log2(e) - shift).
//
// A softmax needs a shift that keeps its exponentials in range, and the target's own logit will do: it is one dot
// product, known beforehand. E then overflows only for a token whose loss is over 115 nats, and the step is skipped as
// not finite.
#pragma once

#include "backends/cuda/hopper/gemm.cuh"
#include "backends/cuda/kernels/activation.cuh"

namespace lmsmith::cuda::hopper {

constexpr float kHeadroom = 40;  // the target's E is 2 to the minus this, which leaves the range above for others

// From bf16, E is stored, times the derivative of the soft cap if there is one. From FP8 it is stored in e4m3, as a
// share of its row's sum in that tile, and this is the unit.
__device__ inline float exponential_unit(float sum) { return fmaxf(sum * (1 / 448.0F), 0x1p-120F); }

struct ExponentialArguments {
  int rows, vocab;
  float soft_cap;
  ProductScale scale;
  float* shifts;    // infinite for a row that does not count
  float* partials;  // of each row's sum: a row for each tile across
  const int32_t* targets;
  float* of_targets;  // from FP8: each target's own E
};

// Sets the shifts from the targets' own scores. A warp takes a row.
template <class T>
__global__ void target_score_kernel(ExponentialArguments head, const T* hidden, const T* weight, int64_t width,
                                    float* scores) {
  for (int64_t row = thread_index() / kWarp; row < head.rows; row += thread_count() / kWarp) {
    const int32_t target = head.targets[row];
    float logit = 0;
    for (int64_t col = lane() * kPack; target >= 0 && col < width; col += kWarp * kPack) {
      const Floats x = widen(read_pack(hidden + row * width + col));
      const Floats w = widen(read_pack(weight + target * width + col));
      for (int j = 0; j < kPack; ++j) logit += x[j] * w[j];
    }
    logit = warp_reduce(logit) * head.scale.value();
    if (lane() > 0) continue;
    scores[row] = capped<Bf16>(logit, head.soft_cap);
    head.shifts[row] = target < 0 ? INFINITY : fmaf(scores[row], kLog2E, kHeadroom);
  }
}

struct ExponentialsAndResult : ExponentialArguments {
  TileDestination result;
};

template <bool kFp8, bool kCapped>
class ExponentialEpilogue {
 public:
  using Arguments = ExponentialsAndResult;
  static constexpr bool kDealt = kFp8;
  static constexpr bool kGated = false;

  __device__ ExponentialEpilogue(const Arguments& arguments, uint32_t staging)
      : args_(arguments),
        writer_(arguments.result, staging),
        scale_((kCapped ? 1 / arguments.soft_cap : kLog2E) * arguments.scale.value()) {}

  __device__ void begin(const WarpPlace& place) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int row = place.row + Fragments<kDealt>::row(quarter);
      shift_[quarter] = row < place.shape.m ? args_.shifts[row] : INFINITY;
      if constexpr (kFp8) target_[quarter] = row < place.shape.m ? args_.targets[row] : -1;
    }
    writer_.claim();
  }

  __device__ void finish(const WarpPlace& place, const Accumulators& logits) {
    Chunk chunks[kTileCols / 16];
    float sums[4] = {};
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const int col = place.col + subtile * kSubtileCols;
      bool careful = col + kSubtileCols > args_.vocab;
#pragma unroll
      for (const int target : target_) careful |= kFp8 && static_cast<unsigned>(target - col) < kSubtileCols;
      if (__any_sync(kAllLanes, careful)) {
        exponentiate<true>(place, logits, subtile, chunks, sums);
      } else {
        exponentiate<false>(place, logits, subtile, chunks, sums);
      }
      if constexpr (!kFp8) writer_.store(subtile, place.row, col);
    }
    float factors[4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float sum = warp_reduce(sums[quarter], 4);
      const int row = place.row + Fragments<kDealt>::row(quarter);
      if (row < place.shape.m && lane() % 4 == quarter)
        args_.partials[int64_t{place.col / kTileCols} * place.shape.m + row] = sum;
      factors[quarter] = __fdividef(1, exponential_unit(sum));
    }
    if constexpr (kFp8) store_shares(place, chunks, factors);
  }

  __device__ void end() const { writer_.end(); }

 private:
  __device__ float squashed(float logit) const { return kCapped ? tanh_for<Bf16>(logit * scale_) : logit; }
  __device__ float exponent(float squashed, int quarter) const {
    return fmaf(squashed, kCapped ? args_.soft_cap * kLog2E : scale_, -shift_[quarter]);
  }

  __device__ void store_shares(const WarpPlace& place, Chunk* chunks, const float (&factors)[4]) {
#pragma unroll
    for (int i = 0; i < kTileCols / 16; ++i) {
      chunks[i].for_each([&](float& value, int /*group*/, int quarter, int /*e*/) { value *= factors[quarter]; });
      writer_.put(i / 4, i % 4, chunks[i]);
      if (i % 4 == 3) writer_.store(i / 4, place.row, place.col + i / 4 * kSubtileCols);
    }
  }

  // Few subtiles hold padding or a target, and only those need each column looked at.
  template <bool kCareful>
  __device__ void exponentiate(const WarpPlace& place, const Accumulators& logits, int subtile, Chunk* chunks,
                               float (&sums)[4]) {
    const int first = place.col + Fragments<kDealt>::col(0);
    float of_target[4] = {-1, -1, -1, -1};
#pragma unroll
    for (int i = 4 * subtile; i < 4 * subtile + 4; ++i) {
      chunks[i] = logits.chunk(i);
      chunks[i].for_each([&](float& value, int group, int quarter, int e) {
        const int col = Fragments<kDealt>::col(2 * i + group, 0) + e;  // from `first`
        const float t = squashed(value);
        const float x = kCareful && col >= args_.vocab - first ? -INFINITY : exponent(t, quarter);
        value = fast_exp2(x);
        if (kCareful && kFp8 && col == target_[quarter] - first) of_target[quarter] = value;
        sums[quarter] += value;
        if constexpr (kCapped && !kFp8) value *= fmaf(-t, t, 1);
      });
      if constexpr (!kFp8) writer_.put(subtile, i % 4, chunks[i]);
    }
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      if (kCareful && kFp8 && of_target[quarter] != -1)
        args_.of_targets[place.row + Fragments<kDealt>::row(quarter)] = of_target[quarter];
    }
  }

  const Arguments& args_;
  TileWriter<kFp8 ? DType::u8 : DType::bf16> writer_;
  float scale_;
  float shift_[4];
  int target_[4] = {};
};

template <Inputs kInputs>
void launch_exponentials(const Context& context, const Tensor& hidden, const Tensor& weight,
                         const ExponentialArguments& arguments, const Tensor& result) {
  constexpr bool kFp8 = kInputs == Inputs::e4m3;
  const auto product = arguments.soft_cap > 0 ? launch_gemm<kInputs, ExponentialEpilogue<kFp8, true>>
                                              : launch_gemm<kInputs, ExponentialEpilogue<kFp8, false>>;
  product(context, hidden, weight, {}, {arguments, TileDestination::of(result)});
}

// Each row's sum of E.
inline float* sum_exponentials(const Context& context, const SoftmaxScratch& scratch) {
  const Total total{scratch.sums};
  sum_partials(context, scratch.partials, ceil_div(scratch.logits.cols, kTileCols), scratch.logits.rows, &total, 1);
  return total.tensor.data<float>();
}

}  // namespace lmsmith::cuda::hopper
