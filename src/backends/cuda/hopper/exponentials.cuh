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

// What becomes of E. Under a soft cap, what is stored is E times the cap's derivative.
enum class Exponentials : uint8_t {
  stored_and_summed,  // from bf16
  summed,             // from FP8; the target's own is kept too
  quantised,          // from FP8, to e5m2, with its unit among the shifts
};

struct ExponentialArguments {
  int rows, vocab;
  float soft_cap;
  ProductScale scale;
  float* shifts;    // infinite for a row that does not count
  float* partials;  // of each row's sum: a row for each tile across
  const int32_t* targets;
  float* of_targets;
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

template <Exponentials kUse, bool kCapped>
class ExponentialEpilogue {
 public:
  using Arguments = ExponentialsAndResult;
  static constexpr bool kDealt = kUse == Exponentials::quantised;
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
      if constexpr (!kStores) target_[quarter] = row < place.shape.m ? args_.targets[row] : -1;
    }
    if constexpr (kStores) writer_.claim();
  }

  __device__ void finish(const WarpPlace& place, const Accumulators& logits) {
    float sums[4] = {};
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const int col = place.col + subtile * kSubtileCols;
      bool careful = col + kSubtileCols > args_.vocab;
#pragma unroll
      for (const int target : target_) careful |= !kStores && static_cast<unsigned>(target - col) < kSubtileCols;
      if (__any_sync(kAllLanes, careful)) {
        exponentiate<true>(place, logits, subtile, sums);
      } else {
        exponentiate<false>(place, logits, subtile, sums);
      }
      if constexpr (kStores) writer_.store(subtile, place.row, col);
    }
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float sum = kDealt ? 0 : warp_reduce(sums[quarter], 4);
      const int row = place.row + Fragments<kDealt>::row(quarter);
      if (!kDealt && row < place.shape.m && lane() % 4 == quarter)
        args_.partials[int64_t{place.col / kTileCols} * place.shape.m + row] = sum;
    }
  }

  __device__ void end() const {
    if constexpr (kStores) writer_.end();
  }

 private:
  static constexpr bool kStores = kUse != Exponentials::summed;

  // Few subtiles hold padding or a target, and only those need each column looked at.
  template <bool kCareful>
  __device__ void exponentiate(const WarpPlace& place, const Accumulators& logits, int subtile, float (&sums)[4]) {
    const int first = place.col + Fragments<kDealt>::col(0);
    float of_target[4] = {-1, -1, -1, -1};
#pragma unroll
    for (int i = 4 * subtile; i < 4 * subtile + 4; ++i) {
      Chunk chunk = logits.chunk(i);
      chunk.for_each([&](float& value, int group, int quarter, int e) {
        const int col = Fragments<kDealt>::col(2 * i + group, 0) + e;  // from `first`
        const float t = kCapped ? tanh_for<Bf16>(value * scale_) : value;
        value = fast_exp2(fmaf(t, kCapped ? args_.soft_cap * kLog2E : scale_, -shift_[quarter]));
        if (kCareful && col >= args_.vocab - first) value = 0;
        if (kCareful && !kStores && col == target_[quarter] - first) of_target[quarter] = value;
        sums[quarter] += value;
        if constexpr (kCapped) value *= fmaf(-t, t, 1);
      });
      if constexpr (kStores) writer_.put(subtile, i % 4, chunk);
    }
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      if (kCareful && !kStores && of_target[quarter] != -1)
        args_.of_targets[place.row + Fragments<kDealt>::row(quarter)] = of_target[quarter];
    }
  }

  const Arguments& args_;
  TileWriter<kDealt ? DType::e5m2 : DType::bf16> writer_;
  float scale_;
  float shift_[4];
  int target_[4] = {};
};

template <Exponentials kUse>
void launch_exponentials(const Context& context, const Tensor& hidden, const Tensor& weight,
                         const ExponentialArguments& arguments, const TileDestination& result = {}) {
  constexpr Inputs kInputs = kUse == Exponentials::stored_and_summed ? Inputs::bf16 : Inputs::e4m3;
  const auto product = arguments.soft_cap > 0 ? launch_gemm<kInputs, ExponentialEpilogue<kUse, true>>
                                              : launch_gemm<kInputs, ExponentialEpilogue<kUse, false>>;
  product(context, hidden, weight, {arguments, result});
}

// Each row's sum of E.
inline float* sum_exponentials(const Context& context, const SoftmaxScratch& scratch) {
  const Total total{scratch.sums};
  sum_partials(context, scratch.partials, ceil_div(scratch.logits.cols, kTileCols), scratch.logits.rows, &total, 1);
  return total.tensor.data<float>();
}

}  // namespace lmsmith::cuda::hopper
