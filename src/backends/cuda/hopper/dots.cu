// The product before attention's backward pass, which saves that pass from reading d_out and out for their dots.
#include "backends/cuda/hopper/fetch.cuh"
#include "backends/cuda/hopper/kernels.h"

namespace lmsmith::cuda::hopper {
namespace {

static_assert(MatmulDots::kRun == kSubtileCols);

struct DotsArguments {
  TileDestination result;
  ProductScale scale;
  const Bf16* other;
  float* dots;
};

class DotsEpilogue {
 public:
  using Arguments = DotsArguments;
  static constexpr bool kDealt = false;
  static constexpr bool kGated = false;

  __device__ DotsEpilogue(const Arguments& arguments, uint32_t staging)
      : args_(arguments), writer_(arguments.result, staging), scale_(arguments.scale.value()) {}

  __device__ void begin(const WarpPlace& place) const {
    writer_.claim();
    fetch_ahead(writer_, args_.other, place);
  }

  __device__ void finish(const WarpPlace& place, const Accumulators& sums) {
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const int col = place.col + subtile * kSubtileCols;
      if (col >= place.end_col) return;
      if (subtile == 2) fetch_subtile(writer_, args_.other, place, subtile);
      await_copies();
      __syncwarp();
      float dots[4] = {};  // by quarter of the rows
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Chunk other = writer_.get(subtile, i);
        Chunk chunk = sums.chunk(4 * subtile + i);
        chunk.for_each([&](float& value, int, int, int) { value *= scale_; });
        writer_.put(subtile, i, chunk);
        add_dots(dots, chunk, other);
      }
      writer_.store(subtile, place.row, col);
      const float dot = scattered_sum<1>(dots);
      const int row = place.row + Fragments<kDealt>::row(lane() % 4);
      if (row < place.shape.m) args_.dots[int64_t{col / kSubtileCols} * place.shape.m + row] = dot;
    }
  }

  __device__ void end() const { writer_.end(); }

 private:
  // Of the rounded result, since they must cancel against other products of it.
  __device__ static void add_dots(float (&dots)[4], const Chunk& result, const Chunk& other) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto& [left, right] = result.at[i / 4][i % 4];
      const float2 rounded = widen_pair(round_pair(left, right));
      dots[i % 4] = fmaf(rounded.x, other.at[i / 4][i % 4][0], fmaf(rounded.y, other.at[i / 4][i % 4][1], dots[i % 4]));
    }
  }

  const Arguments& args_;
  TileWriter<DType::bf16> writer_;
  float scale_;
};

}  // namespace

void multiply_with_dots(const MatmulDots& op, Context& context) {
  const Matmul& product = op.product;
  auto* launcher = is_fp8(product.a.dtype) ? launch_gemm<Inputs::e5m2, DotsEpilogue>
                                           : launch_fitted_gemm<Inputs::bf16_by_row, DotsEpilogue>;
  launcher(context, product.a, product.b, product.thin,
           {TileDestination::of(product.out), ProductScale::of(product), op.other.data<Bf16>(), op.dots.data<float>()});
}

}  // namespace lmsmith::cuda::hopper
