// Attention forward, for heads of 64 in bf16. Two warpgroups share each tile of keys and values.
// Floor   64 x 1,024 tokens, 12 heads: 0.15 ms of products at 700 TFLOP/s, and about as much of exponentials.
#include "backends/cuda/hopper/attention.cuh"
#include "backends/cuda/hopper/kernels.h"

namespace lmsmith::cuda::hopper {
namespace {

constexpr int kTeams = QueryBlock::kTeams;
constexpr int kOwnBytes = kTeams * kTileBytes;
using Stream = TileStream<4>;

// The running softmax of a lane's two rows. Scores are as the product gives them, unscaled.
struct Softmax {
  float top[2] = {-INFINITY, -INFINITY};
  float sum[2] = {};

  // Turns scores into weights, and rescales what has been mixed so far.
  __device__ void take(Sums& scores, Sums& mixed, const Chosen& chosen, int tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = top[half];
#pragma unroll
      for (int i = 2 * half; i < 32; i += 4) highest = fmaxf(highest, fmaxf(scores[i], scores[i + 1]));
      highest = warp_reduce<Max>(highest, 4);
      const bool attends = chosen.has(half, tile);
      const float kept = attends ? fast_exp2((top[half] - highest) * kExponentScale) : 1;
      const float shift = attends ? highest * kExponentScale : INFINITY;
      top[half] = attends ? highest : top[half];
      sum[half] *= kept;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (i / 2 % 2 != half) continue;
        sum[half] += scores[i] = fast_exp2(fmaf(scores[i], kExponentScale, -shift));
        mixed[i] *= kept;
      }
    }
  }
};

__global__ void __launch_bounds__(kTeams* kWarpgroup, 2)
    forward_kernel(const __grid_constant__ CUtensorMap map, const AttentionShape shape, const sparse::Choice* choices,
                   float* log_sum, const __grid_constant__ Destination out) {
  const QueryBlock block(shape);
  const uint32_t own = shared_start() + Stream::kBytes;
  const Stream stream(shared_start(), own + kOwnBytes, block.turns);
  const auto fetch = [&](int turn) {
    block.fetch_turn(stream, map, turn, kOwnBytes);
    if (turn == 0) block.fetch_own(own, map, stream.filled(0));
  };
  stream.start(fetch);
  const Chosen chosen(choices, block.tile_index(shape));

  Sums mixed = {};
  Softmax softmax;
#pragma unroll 1
  for (int turn = 0; turn <= block.own_tile; ++turn) {
    Sums scores;
    stream.await(turn);
    start_comparing(scores, own + block.team * kTileBytes, stream.tile(turn, 0));
    stream.refill(turn, fetch);
    await_products<0>();
    pin(scores);
    if (turn == block.own_tile) {
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = tile_col(i) <= tile_row(i / 2 % 2) ? scores[i] : -INFINITY;
    }
    softmax.take(scores, mixed, chosen, turn);
    Rounded weights;
    round_tile(weights, scores);
    pin(mixed);
    start_mixing(mixed, weights, stream.tile(turn, 1));
    await_products<0>();
    pin(mixed);
    stream.release(turn);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    softmax.sum[half] = warp_reduce(softmax.sum[half], 4);
    if (!block.writes() || lane() % 4 != 0) continue;
    log_sum[block.tile_index(shape) * kTile + tile_row(half)] =
        softmax.top[half] * kScoreScale + __logf(softmax.sum[half]);
  }
  write_queries<DType::e4m3>(out, block, stream.tile(0, 0), mixed, 1 / softmax.sum[0], 1 / softmax.sum[1]);
}

}  // namespace

void attend(const Attention& op, Context& context, const sparse::Choice* choices) {
  ScratchPieces scratch(context);
  const Destination out = Destination::of(op.out, op.also, scratch);
  launch_tiles(
      context, forward_kernel,
      {QueryBlock::count_for(op), kTeams * kWarpgroup, 1024 + Stream::kBytes + kOwnBytes + Stream::kBarrierBytes},
      tensor_map(op.qkv, kTile), AttentionShape::of(op), choices, op.log_sum.data<float>(), out);
  out.finish(context, op.also);
}

}  // namespace lmsmith::cuda::hopper
