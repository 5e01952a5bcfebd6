// Attention forward, for heads of 64 in bf16. Two warpgroups share each tile of keys and values.
// Floor   64 x 1,024 tokens, 12 heads: 0.15 ms of products at 700 TFLOP/s, and about as much of exponentials.
#include "backends/cuda/hopper/attention.cuh"
#include "backends/cuda/hopper/kernels.h"

namespace lmsmith::cuda::hopper {
namespace {

constexpr int kTeams = 2;
constexpr int kOwnBytes = kTeams * kTileBytes;
using Stream = TileStream<4>;

// The running softmax of a lane's two rows. Scores are as the product gives them, unscaled.
struct Softmax {
  float top[2] = {-INFINITY, -INFINITY};
  float sum[2] = {};

  // Turns scores into weights, and rescales what has been mixed so far.
  __device__ void take(Sums& scores, Sums& mixed) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = top[half];
#pragma unroll
      for (int i = 2 * half; i < 32; i += 4) highest = fmaxf(highest, fmaxf(scores[i], scores[i + 1]));
      highest = warp_reduce<Max>(highest, 4);
      const float kept = fast_exp2((top[half] - highest) * kExponentScale);
      const float shift = highest * kExponentScale;
      top[half] = highest;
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
    forward_kernel(const __grid_constant__ CUtensorMap map, const AttentionShape shape, float* log_sum,
                   const __grid_constant__ Destination out) {
  const Assignment job(shape.sequences, shape.queries);
  const int team = uniform_warp() / 4;
  const int first_tile = (job.ranks - 1 - job.rank) * kTeams;
  const int turns = min(first_tile + kTeams, shape.length / kTile);
  const int own_tile =
      min(first_tile + team, turns - 1);  // a team past the end works on what lies there, and writes nothing
  const int first_row = job.sequence * shape.length;
  const int own_row = first_row + own_tile * kTile;

  const uint32_t own = shared_start() + Stream::kBytes;
  const Stream stream(shared_start(), own + kOwnBytes, turns);
  const int key_col = shape.key_col(job.head);
  const auto fetch = [&](int turn) {
    stream.filled(turn).arrive_expecting(2 * kTileBytes + (turn == 0 ? kOwnBytes : 0));
    for (int i = 0; turn == 0 && i < kTeams; ++i) {
      load_box(own + i * kTileBytes, map, job.head * kTile, first_row + (first_tile + i) * kTile, stream.filled(turn));
    }
    load_box(stream.tile(turn, 0), map, key_col, first_row + turn * kTile, stream.filled(turn));
    load_box(stream.tile(turn, 1), map, key_col + shape.keys * kTile, first_row + turn * kTile, stream.filled(turn));
  };
  stream.start(fetch);

  Sums mixed = {};
  Softmax softmax;
#pragma unroll 1
  for (int turn = 0; turn <= own_tile; ++turn) {
    Sums scores;
    stream.await(turn);
    start_comparing(scores, own + team * kTileBytes, stream.tile(turn, 0));
    stream.refill(turn, fetch);
    await_products<0>();
    pin(scores);
    if (turn == own_tile) {
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = tile_col(i) <= tile_row(i / 2 % 2) ? scores[i] : -INFINITY;
    }
    softmax.take(scores, mixed);
    Rounded weights;
    round_tile(weights, scores);
    pin(mixed);
    start_mixing(mixed, weights, stream.tile(turn, 1));
    await_products<0>();
    pin(mixed);
    stream.release(turn);
  }

  const bool writes = first_tile + team < turns;
  float* own_log_sum = log_sum + (int64_t{job.sequence} * shape.queries + job.head) * shape.length + own_tile * kTile;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    softmax.sum[half] = warp_reduce(softmax.sum[half], 4);
    if (writes && lane() % 4 == 0)
      own_log_sum[tile_row(half)] = softmax.top[half] * kScoreScale + __logf(softmax.sum[half]);
  }
  __syncthreads();
  const uint32_t room = stream.tile(0, team);
  stage_result(room, mixed, 1 / softmax.sum[0], 1 / softmax.sum[1]);
  __syncthreads();
  const int piece = warp() % 4;
  if (writes && piece < 2)
    write_piece<DType::e4m3>(out, room + piece * kPieceBytes, own_row + piece * kPieceRows, job.head * kTile);
}

}  // namespace

void attend(const Attention& op, Context& context) {
  ScratchPieces scratch(context);
  const Destination out = Destination::of(op.out, op.also, scratch);
  const dim3 blocks(op.sequences() * op.heads.queries * ceil_div(op.length, kTeams * kTile));
  launch_tiles(context, forward_kernel,
               {blocks, kTeams * kWarpgroup, 1024 + Stream::kBytes + kOwnBytes + Stream::kBarrierBytes},
               tensor_map(op.qkv, kTile), AttentionShape::of(op), op.log_sum.data<float>(), out);
  out.finish(context, op.also);
}

}  // namespace lmsmith::cuda::hopper
