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
  quantised,          // from FP8, to e5m2
};

struct ExponentialArguments {
  int vocab;
  float soft_cap;
  float* shifts;  // infinite for a row that does not count
  Destination result;
  float* partials;  // of each row's sum: a row for each tile across
  const Fp8Scale* a_scale;
  const Fp8Scale* b_scale;
  const int32_t* targets;
  float* of_targets;
};

// Sets the shifts from the targets' own scores. A warp takes a row.
template <class T>
__global__ void target_score_kernel(ExponentialArguments head, const T* hidden, const T* weight, int64_t width,
                                    float* scores) {
  for (int64_t row = thread_index() / kWarp; row < head.result.rows; row += thread_count() / kWarp) {
    const int32_t target = head.targets[row];
    float logit = 0;
    for (int64_t col = lane() * kPack; target >= 0 && col < width; col += kWarp * kPack) {
      const Floats x = widen(read_pack(hidden + row * width + col));
      const Floats w = widen(read_pack(weight + target * width + col));
      for (int j = 0; j < kPack; ++j) logit += x[j] * w[j];
    }
    logit = warp_reduce(logit);
    if constexpr (sizeof(T) == 1) logit = logit * head.a_scale->unit * head.b_scale->unit;
    if (lane() > 0) continue;
    scores[row] = capped<Bf16>(logit, head.soft_cap);
    head.shifts[row] = target < 0 ? INFINITY : fmaf(scores[row], kLog2E, kHeadroom);
  }
}

template <Exponentials kUse, bool kCapped>
class ExponentialEpilogue {
 public:
  using Arguments = ExponentialArguments;
  static constexpr bool kStores = kUse != Exponentials::summed;

  __device__ ExponentialEpilogue(const Arguments& arguments, const WarpPlace& place)
      : args_(arguments),
        place_(place),
        scale_(kCapped ? 1 / arguments.soft_cap : kLog2E),
        quantiser_(kUse == Exponentials::quantised ? arguments.result.fp8 : Fp8Output{}) {
    if constexpr (kUse != Exponentials::stored_and_summed) scale_ *= args_.a_scale->unit * args_.b_scale->unit;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int row = min(place.row_in(quarter), place.shape.m - 1);
      shift_[quarter] = args_.shifts[row];
      if constexpr (!kStores) target_[quarter] = args_.targets[row] - first_col();
    }
  }

  __device__ float2 adjust(float2 logits, int quarter, int col) {
    return {exponential(logits.x, quarter, col), exponential(logits.y, quarter, col + 1)};
  }

  __device__ void finish(int subtile) {
    LaneRows rows;
    read_subtile(rows, place_.staging);
    const LaneShare share = place_.share(args_.result, subtile);
    if constexpr (kUse == Exponentials::quantised) {
      share.quantise<DType::e5m2>(rows, quantiser_);
    } else {
      share.store(args_.result.values, rows);
    }
  }

  __device__ void end() const {
    __syncwarp();
    kUse == Exponentials::quantised ? quantiser_.report_maximum() : report_sums();
  }

 private:
  __device__ void report_sums() const {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float sum = warp_reduce(sums_[quarter], 4);
      const int row = place_.row_in(quarter);
      if (row >= place_.shape.m) continue;
      if (lane() % 4 == quarter) args_.partials[int64_t{place_.col / kTileCols} * place_.shape.m + row] = sum;
      if (!kStores && static_cast<unsigned>(target_[quarter]) < kTileCols && target_[quarter] % 8 < 2)
        args_.of_targets[row] = of_target_[quarter];
    }
  }

  __device__ int first_col() const { return place_.col + 2 * (lane() % 4); }

  __device__ float exponential(float logit, int quarter, int col) {
    const float t = kCapped ? tanh_for<Bf16>(logit * scale_) : logit;
    const float power = fmaf(t, kCapped ? args_.soft_cap * kLog2E : scale_, -shift_[quarter]);
    const float e = col < args_.vocab - first_col() ? fast_exp2(power) : 0;
    sums_[quarter] += e;
    if (!kStores && col == target_[quarter]) of_target_[quarter] = e;
    return kCapped ? e * fmaf(-t, t, 1) : e;
  }

  const Arguments& args_;
  const WarpPlace& place_;
  float scale_;
  Quantiser quantiser_;
  float shift_[4];
  float sums_[4] = {};
  int target_[4] = {};  // counted from this lane's first column
  float of_target_[4] = {};
};

template <Exponentials kUse>
void launch_exponentials(const Context& context, const Tensor& hidden, const Tensor& weight,
                         const ExponentialArguments& arguments) {
  constexpr Inputs kInputs = kUse == Exponentials::stored_and_summed ? Inputs::bf16 : Inputs::e4m3;
  const auto product = arguments.soft_cap > 0 ? launch_gemm<kInputs, ExponentialEpilogue<kUse, true>>
                                              : launch_gemm<kInputs, ExponentialEpilogue<kUse, false>>;
  product(context, hidden, weight, arguments);
}

// Each row's sum of E, in scratch.
inline float* sum_exponentials(const Context& context, const ExponentialArguments& arguments, ScratchArena& scratch) {
  const Destination& shape = arguments.result;
  const Total total{scratch.take_bytes(shape.rows * size_of(DType::f32))};
  sum_partials(context, arguments.partials, ceil_div(shape.cols, kTileCols), shape.rows, &total, 1);
  return total.tensor.data<float>();
}

}  // namespace lmsmith::cuda::hopper
