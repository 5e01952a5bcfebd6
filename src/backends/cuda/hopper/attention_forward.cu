// Attention forward, for heads of 64 in bf16.
//
// A block has two warpgroups, which own neighbouring tiles of queries and share each tile of keys and values. Each
// simply alternates between products and softmax arithmetic: several are resident, and one's products fill another's
// gaps.
// Floor   64 x 1,024 tokens, 12 heads: 0.15 ms of products at 700 TFLOP/s, and about as much of exponentials.
#include "backends/cuda/hopper/attention.cuh"
#include "backends/cuda/hopper/kernels.h"

namespace lmsmith::cuda::hopper {
namespace {

constexpr int kTeams = 2;
constexpr int kOwnBytes = kTeams * kTileBytes;
constexpr int kHeadsAGroup = 48;
using Turns = Ring<4, 2 * kTileBytes>;  // keys, then values

// Where a sequence has an odd number of tiles, the last warpgroup works on whatever lies there and writes nothing.
struct QueryBlock : Assignment {
  int team, first_tile, turns, own_tile, first_row, key_col, value_col;

  __device__ explicit QueryBlock(const AttentionShape& shape)
      : Assignment(static_cast<int>(blockIdx.x), shape.sequences, shape.queries, shape.tile_pairs(), kHeadsAGroup),
        team(uniform_warp() / kWarpsAGroup),
        first_tile((shape.tile_pairs() - 1 - rank) * kTeams),
        turns(min(first_tile + kTeams, shape.tiles())),
        own_tile(min(first_tile + team, turns - 1)),
        first_row(sequence * shape.length),
        key_col(shape.key_col(head)),
        value_col(key_col + shape.keys * kTile) {}

  __device__ bool writes() const { return first_tile + team < turns; }
  __device__ int64_t tile_index(const AttentionShape& shape) const {
    return (int64_t{sequence} * shape.queries + head) * shape.tiles() + own_tile;
  }

  // By one thread. The first turn also waits for `own_bytes`.
  __device__ void fetch(const Turns& turn, const CUtensorMap& map, int own_bytes) const {
    const int row = first_row + static_cast<int>(turn.count) * kTile;
    turn.filled().arrive_expecting(Turns::kSlotBytes + own_bytes);
    load_box(turn.slot(), map, key_col, row, turn.filled());
    load_box(turn.slot() + kTileBytes, map, value_col, row, turn.filled());
  }

  __device__ void fetch_first(const Turns& first, uint32_t own, const CUtensorMap& map) const {
    fetch(first, map, kOwnBytes);
    for (int i = 0; i < kTeams; ++i)
      load_box(own + i * kTileBytes, map, head * kTile, first_row + (first_tile + i) * kTile, first.filled());
    for (int turn = 1; turn < min(Turns::kSlots, turns); ++turn) fetch(first + turn, map, 0);
  }

  // By the whole block, once its products have ended; `room` has two tiles.
  __device__ void write(const Destination& to, uint32_t room, const Sums& sums, float upper_factor,
                        float lower_factor) const {
    room += team * kTileBytes;
    __syncthreads();
    stage_result(room, sums, upper_factor, lower_factor);
    __syncthreads();
    const int piece = warp() % kWarpsAGroup - 2 * team;  // a warp for each scheduler
    if (!writes() || piece < 0 || piece > 1) return;
    write_piece<DType::e4m3>(to, room + piece * kPieceBytes, first_row + own_tile * kTile + piece * kPieceRows,
                             head * kTile);
  }
};

class Chosen {
 public:
  __device__ Chosen(const sparse::Choice* choices, int64_t tile_index)
      : bits_{chosen_tiles(choices, tile_index * kTile + tile_row(0)),
              chosen_tiles(choices, tile_index * kTile + tile_row(1))} {}

  __device__ bool has(int half, int tile) const { return (bits_[half] >> (tile & 31) & 1) != 0; }

 private:
  uint32_t bits_[2];
};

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
  const uint32_t own = shared_start() + Turns::kBytes;
  const Turns first{shared_start(), own + kOwnBytes};
  const bool feeds = uniform_warp() == 0;
  if (feeds && elected()) {
    first.init(1, kTeams * kWarpsAGroup);
    block.fetch_first(first, own, map);
  }
  __syncthreads();
  const Chosen chosen(choices, block.tile_index(shape));

  Sums mixed = {};
  Softmax softmax;
#pragma unroll 1
  for (int turn = 0; turn <= block.own_tile; ++turn) {
    Sums scores;
    const Turns now = first + turn;
    now.await_filled();
    start_comparing(scores, own + block.team * kTileBytes, now.slot());
    // A slot is refilled one turn after its use, so that the feeder seldom waits.
    if (const int ahead = turn + Turns::kSlots - 1; feeds && turn > 0 && ahead < block.turns && elected()) {
      (first + ahead).await_emptied();
      block.fetch(first + ahead, map, 0);
    }
    __syncwarp();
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
    start_mixing(mixed, weights, now.slot() + kTileBytes);
    await_products<0>();
    pin(mixed);
    if (lane() == 0) now.emptied().arrive();
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    softmax.sum[half] = warp_reduce(softmax.sum[half], 4);
    if (!block.writes() || lane() % 4 != 0) continue;
    log_sum[block.tile_index(shape) * kTile + tile_row(half)] =
        softmax.top[half] * kScoreScale + __logf(softmax.sum[half]);
  }
  block.write(out, first.slot(), mixed, 1 / softmax.sum[0], 1 / softmax.sum[1]);
}

}  // namespace

void attend(const Attention& op, Context& context, const sparse::Choice* choices) {
  ScratchPieces scratch(context);
  const Destination out = Destination::of(op.out, op.also, scratch);
  const auto shape = AttentionShape::of(op);
  const dim3 blocks(shape.sequences * shape.queries * shape.tile_pairs());
  launch_tiles(context, forward_kernel,
               {blocks, kTeams * kWarpgroup, 1024 + Turns::kBytes + kOwnBytes + Turns::kBarrierBytes},
               tensor_map(op.qkv, kTile), shape, choices, op.log_sum.data<float>(), out);
  out.finish(context, op.also);
}

}  // namespace lmsmith::cuda::hopper
