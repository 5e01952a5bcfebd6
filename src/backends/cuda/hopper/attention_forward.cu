// FlashAttention-2's forward pass (Dao, 2023) on WGMMA and TMA, for heads of 64 in bf16.
//
// A block has two warpgroups, which own neighbouring tiles of queries and share each tile of keys and values. Each
// simply alternates between products and softmax arithmetic: several are resident, and one's products fill another's
// gaps.
// Floor   64 x 1,024 tokens, 12 heads: 0.15 ms of products at 700 TFLOP/s, and about as much of exponentials.
#include "backends/cuda/hopper/attention.cuh"
#include "backends/cuda/hopper/kernels.h"

namespace lmsmith::cuda::hopper {
namespace {

constexpr int kConsumers = 2;
constexpr int kOwnBytes = kConsumers * kTileBytes;
constexpr int kHeadsAGroup = 48;
using TileStages = Pipeline<4, 2 * kTileBytes>;  // keys, then values

// Where a sequence has an odd number of tiles, the last warpgroup works on whatever lies there and writes nothing.
struct QueryBlock : Assignment {
  int consumer, first_tile, iterations, own_tile, first_row, key_col, value_col;

  __device__ explicit QueryBlock(const AttentionShape& shape)
      : Assignment(static_cast<int>(blockIdx.x), shape.sequences, shape.queries, shape.tile_pairs(), kHeadsAGroup),
        consumer(uniform_warp() / kWarpsAGroup),
        first_tile((shape.tile_pairs() - 1 - rank) * kConsumers),
        iterations(min(first_tile + kConsumers, shape.tiles())),
        own_tile(min(first_tile + consumer, iterations - 1)),
        first_row(sequence * shape.length),
        key_col(shape.key_col(head)),
        value_col(key_col + shape.keys * kTile) {}

  __device__ bool writes() const { return first_tile + consumer < iterations; }
  __device__ int64_t tile_index(const AttentionShape& shape) const {
    return (int64_t{sequence} * shape.queries + head) * shape.tiles() + own_tile;
  }

  // By one thread. The first iteration also waits for `own_bytes`.
  __device__ void fetch(const TileStages& iteration, const CUtensorMap& map, int own_bytes) const {
    const int row = first_row + static_cast<int>(iteration.count) * kTile;
    iteration.full().arrive_expecting(TileStages::kStageBytes + own_bytes);
    tma_load(iteration.stage(), map, key_col, row, iteration.full());
    tma_load(iteration.stage() + kTileBytes, map, value_col, row, iteration.full());
  }

  __device__ void fetch_first(const TileStages& first, uint32_t own, const CUtensorMap& map) const {
    fetch(first, map, kOwnBytes);
    for (int i = 0; i < kConsumers; ++i)
      tma_load(own + i * kTileBytes, map, head * kTile, first_row + (first_tile + i) * kTile, first.full());
    for (int iteration = 1; iteration < min(TileStages::kStages, iterations); ++iteration)
      fetch(first + iteration, map, 0);
  }

  // By the whole block, once its products have ended; `staging` has two tiles.
  __device__ void write(const Destination& to, uint32_t staging, const Sums& sums, float upper_factor,
                        float lower_factor) const {
    staging += consumer * kTileBytes;
    __syncthreads();
    stage_result(staging, sums, upper_factor, lower_factor);
    __syncthreads();
    const int subtile = warp() % kWarpsAGroup - 2 * consumer;  // a warp for each scheduler
    if (!writes() || subtile < 0 || subtile > 1) return;
    write_subtile<DType::e4m3>(to, staging + subtile * kSubtileBytes,
                               first_row + own_tile * kTile + subtile * kSubtileRows, head * kTile);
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

// The online softmax of a lane's two rows. Scores are as the product gives them, unscaled.
struct Softmax {
  float top[2] = {-INFINITY, -INFINITY};
  float sum[2] = {};

  // Makes scores into weights, and rescales what has been mixed so far.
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

__global__ void __launch_bounds__(kConsumers* kWarpgroup, 2)
    forward_kernel(const __grid_constant__ CUtensorMap map, const AttentionShape shape, const sparse::Choice* choices,
                   float* log_sum, const __grid_constant__ Destination out) {
  const QueryBlock block(shape);
  const uint32_t own = shared_start() + TileStages::kBytes;
  const TileStages first{shared_start(), own + kOwnBytes};
  const bool produces = uniform_warp() == 0;
  if (produces && elected()) {
    first.init(1, kConsumers * kWarpsAGroup);
    block.fetch_first(first, own, map);
  }
  __syncthreads();
  const Chosen chosen(choices, block.tile_index(shape));

  Sums mixed = {};
  Softmax softmax;
#pragma unroll 1
  for (int iteration = 0; iteration <= block.own_tile; ++iteration) {
    Sums scores;
    const TileStages now = first + iteration;
    now.wait_full();
    start_qk_gemm(scores, own + block.consumer * kTileBytes, now.stage());
    // A stage is refilled one iteration after its use, so that the producer seldom waits.
    if (const int ahead = iteration + TileStages::kStages - 1;
        produces && iteration > 0 && ahead < block.iterations && elected()) {
      (first + ahead).wait_empty();
      block.fetch(first + ahead, map, 0);
    }
    __syncwarp();
    wgmma_wait<0>();
    pin(scores);
    if (iteration == block.own_tile) {
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = tile_col(i) <= tile_row(i / 2 % 2) ? scores[i] : -INFINITY;
    }
    softmax.take(scores, mixed, chosen, iteration);
    Rounded weights;
    round_tile(weights, scores);
    pin(mixed);
    start_pv_gemm(mixed, weights, now.stage() + kTileBytes);
    wgmma_wait<0>();
    pin(mixed);
    if (lane() == 0) now.empty().arrive();
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    softmax.sum[half] = warp_reduce(softmax.sum[half], 4);
    if (!block.writes() || lane() % 4 != 0) continue;
    log_sum[block.tile_index(shape) * kTile + tile_row(half)] =
        softmax.top[half] * kScoreScale + __logf(softmax.sum[half]);
  }
  block.write(out, first.stage(), mixed, 1 / softmax.sum[0], 1 / softmax.sum[1]);
}

}  // namespace

void attend(const Attention& op, Context& context, const sparse::Choice* choices) {
  ScratchArena scratch(context.scratch);
  const Destination out = Destination::of(op.out, op.also, scratch);
  const auto shape = AttentionShape::of(op);
  const dim3 blocks(shape.sequences * shape.queries * shape.tile_pairs());
  launch_tiles(context, forward_kernel,
               {blocks, kConsumers * kWarpgroup, 1024 + TileStages::kBytes + kOwnBytes + TileStages::kBarrierBytes},
               tensor_map(op.qkv, kTile), shape, choices, op.log_sum.data<float>(), out);
  out.finish(context, op.also);
}

}  // namespace lmsmith::cuda::hopper
