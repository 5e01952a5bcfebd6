// FlashAttention-3's backward pass (Shah et al., 2024), deterministic, for heads of 64 in bf16.
//
// A persistent block takes one job after another: 128 keys of one head, which meet the tiles of queries from the last
// one back to their own. Two consumer warpgroups own 64 keys each, and make dK, dV and dS. A third makes this job's
// part of dQ from dS, which a head's jobs add up in order. A fourth has the TMA producer and the dQ writers. Jobs are
// drawn in order, so whichever one is waited for has been drawn by a block that is running.
// Floor   64 x 1,024 tokens, 12 heads: 0.39 ms for the five at 700 TFLOP/s.
#include "backends/cuda/hopper/dq_reduction.cuh"
#include "backends/cuda/hopper/kernels.h"

namespace lmsmith::cuda::hopper {
namespace {

constexpr int kConsumers = 2;

// For each tile of queries; with choices, for each tile of keys too. They are in the order that lets a lane load four
// at once.
struct RowStats {
  float shift[kTile];  // the log sum, in base 2; infinite for a query that has not chosen these keys
  float delta[kTile];  // FlashAttention's D: d_out . out
};
constexpr int kStatsBytes = sizeof(RowStats);

struct Arguments {
  AttentionShape shape;
  int stats_per_tile, heads_a_group;
  RowStats* stats;
  float* d_queries;  // partial sums
  int* counters;     // of the jobs that have been drawn, and then of each partial sum's parts
  Destination d_qkv;

  LMSMITH_HOST_DEVICE int jobs() const { return shape.sequences * shape.keys * shape.tile_pairs(); }
  LMSMITH_HOST_DEVICE int counter_count() const { return 1 + shape.sequences * shape.queries * shape.tiles(); }
  __device__ bool masked() const { return stats_per_tile > 1; }
};

// Eight threads take a query.
__global__ void preprocess_kernel(const __grid_constant__ Arguments args, const Bf16* out, const Bf16* d_out,
                                  const float* log_sum, const sparse::Choice* choices) {
  constexpr int kSharers = kTile / kPack;
  const AttentionShape& shape = args.shape;
  if (thread_index() < args.counter_count()) args.counters[thread_index()] = 0;
  const auto index = static_cast<uint32_t>(thread_index() / kSharers);
  const uint32_t row = index / shape.queries;
  if (row >= static_cast<uint32_t>(shape.sequences * shape.length)) return;
  const uint32_t position = row % shape.length;
  const uint32_t query = (row / shape.length * shape.queries + index % shape.queries) * shape.length + position;

  const float shift = log_sum[query] * kLog2E;
  const uint32_t chosen = chosen_tiles(choices, query);
  const Floats a = widen(read_pack(out + thread_index() * kPack));
  const Floats b = widen(read_pack(d_out + thread_index() * kPack));
  float delta = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) delta += a[i] * b[i];
  delta = warp_reduce(delta, kSharers);
  for (int tile = lane() % kSharers; tile < min(args.stats_per_tile, position / kTile + 1); tile += kSharers) {
    RowStats& stats = args.stats[int64_t{query / kTile} * args.stats_per_tile + tile];
    const uint32_t place = position % kTile / 16 * 16 + position % 8 / 2 * 4 + position / 8 % 2 * 2 + position % 2;
    stats.shift[place] = (chosen >> tile & 1) != 0 ? shift : INFINITY;
    stats.delta[place] = delta;
  }
}

// An iteration is one tile of one of the query heads that share the keys.
struct alignas(16) Job {
  int sequence, head;
  int first_tile;  // of keys
  int iterations;  // none when all jobs have been drawn

  // Calls body(iteration, tile, query head).
  template <class Body>
  __device__ void for_each_iteration(const AttentionShape& shape, int sharing, Body body) const {
    int tile = shape.tiles() - 1;
    int sharer = 0;
#pragma unroll 1
    for (int iteration = 0; iteration < iterations; ++iteration) {
      body(iteration, tile, head * sharing + sharer);
      if (++sharer == sharing) sharer = 0, --tile;
    }
  }

  __device__ int row_of(const AttentionShape& shape, int tile) const { return sequence * shape.length + tile * kTile; }
  __device__ int index_of(const AttentionShape& shape, int tile, int query_head) const {
    return (sequence * shape.queries + query_head) * shape.tiles() + tile;
  }
  __device__ DqShare share_of(const Arguments& args, int tile, int query_head) const {
    const int index = index_of(args.shape, tile, query_head);
    return {args.d_queries + int64_t{index} * kTile * kTile, args.counters + 1 + index, first_tile / kConsumers,
            tile < first_tile + kConsumers};
  }
};

// Shared memory, and a warp's places in it.
struct Shared {
  using Jobs = Pipeline<2, 2 * kConsumers * kTileBytes>;  // each consumer's keys, then each consumer's values
  using TileStages = Pipeline<4, 2 * kTileBytes + kConsumers * kStatsBytes>;  // queries, d_out and the consumers' stats
  using Scores = Pipeline<2, kTileBytes>;                                     // their gradients, from one consumer

  static constexpr int kTilesAt = Jobs::kBytes;
  static constexpr int kScoresAt = kTilesAt + TileStages::kBytes;
  static constexpr int kDqAt = kScoresAt + kConsumers * Scores::kBytes;
  static constexpr int kJobInfoAt = kDqAt + DqReduction::kBytes;
  static constexpr int kBarriersAt = kJobInfoAt + Jobs::kStages * sizeof(Job);
  static constexpr int kScoreBarriersAt = kBarriersAt + Jobs::kBarrierBytes + TileStages::kBarrierBytes;
  static constexpr int kDqBarriersAt = kScoreBarriersAt + kConsumers * Scores::kBarrierBytes;
  static constexpr int kBytes = 1024 + kDqBarriersAt + DqReduction::kBarrierBytes;

  uint32_t start = shared_start();
  Jobs jobs{start, start + kBarriersAt};
  TileStages tiles{start + kTilesAt, start + kBarriersAt + Jobs::kBarrierBytes};
  DqReduction dq{{start + kDqAt, start + kDqBarriersAt}};

  __device__ Scores scores(int consumer) const {
    return {start + kScoresAt + consumer * Scores::kBytes, start + kScoreBarriersAt + consumer * Scores::kBarrierBytes};
  }
  __device__ uint32_t keys(int consumer) const { return jobs.stage() + consumer * kTileBytes; }
  __device__ uint32_t values(int consumer) const { return keys(kConsumers + consumer); }
  __device__ uint32_t job_info() const { return start + kJobInfoAt + jobs.count % Jobs::kStages * sizeof(Job); }

  __device__ Job await_job() const {
    jobs.wait_full();
    const Job job = load_shared<Job>(job_info());
    return {uniform(job.sequence), uniform(job.head), uniform(job.first_tile), uniform(job.iterations)};
  }
};

__device__ void produce(Shared shared, const CUtensorMap& map, const CUtensorMap& d_out_map, const Arguments& args) {
  const AttentionShape& shape = args.shape;
  const int sharing = shape.sharing();
  for (;; ++shared.jobs) {
    shared.jobs.wait_empty();
    const int drawn = atomicAdd(args.counters, 1);
    if (drawn >= args.jobs()) break;
    const Assignment place(drawn, shape.sequences, shape.keys, shape.tile_pairs(), args.heads_a_group);
    const Job job{place.sequence, place.head, kConsumers * place.rank,
                  (shape.tiles() - kConsumers * place.rank) * sharing};
    store_shared(shared.job_info(), job);
    shared.jobs.full().arrive_expecting(Shared::Jobs::kStageBytes);
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const int row = job.row_of(shape, job.first_tile + consumer);
      tma_load(shared.keys(consumer), map, (shape.queries + job.head) * kTile, row, shared.jobs.full());
      tma_load(shared.values(consumer), map, (shape.queries + shape.keys + job.head) * kTile, row, shared.jobs.full());
    }
    const int stats_bytes = (args.masked() ? kConsumers : 1) * kStatsBytes;
    const RowStats* stats = args.stats + (args.masked() ? job.first_tile : 0);
    job.for_each_iteration(shape, sharing, [&](int, int tile, int head) {
      const Barrier full = shared.tiles.full();
      const uint32_t stage = shared.tiles.stage();
      shared.tiles.wait_empty();
      full.arrive_expecting(2 * kTileBytes + stats_bytes);
      tma_load(stage, map, head * kTile, job.row_of(shape, tile), full);
      tma_load(stage + kTileBytes, d_out_map, head * kTile, job.row_of(shape, tile), full);
      load_bytes(stage + 2 * kTileBytes, stats + int64_t{job.index_of(shape, tile, head)} * args.stats_per_tile,
                 stats_bytes, full);
      ++shared.tiles;
    });
  }
  store_shared(shared.job_info(), Job{});
  shared.jobs.full().arrive();
}

// Here a tile's rows are keys and its columns queries. A lane has 16 of the columns.
using Columns = float2[8];

__device__ void load_columns(Columns& columns, uint32_t from) {
#pragma unroll
  for (int i = 0; i < 4; ++i) reinterpret_cast<float4*>(columns)[i] = load_shared<float4>(from + i * 64);
}

__device__ void weigh(Sums& scores, const Columns& shift, bool diagonal) {
  pin(scores);
#pragma unroll
  for (int i = 0; i < 32; ++i)
    scores[i] = fast_exp2(fmaf(scores[i], kExponentScale, i % 2 == 0 ? -shift[i / 4].x : -shift[i / 4].y));
  if (diagonal) {
#pragma unroll
    for (int i = 0; i < 32; ++i)
      scores[i] = tile_row(0) - tile_col(0) <= i / 4 * 8 + i % 2 - i / 2 % 2 * 8 ? scores[i] : 0;
  }
  pin(scores);
}

// The gradients of the scores, short of the scale, from those of their weights.
__device__ void differentiate(Rounded& d_scores, const Rounded& weights, Sums& d_weights, const Columns& delta) {
  pin(d_weights);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    reinterpret_cast<__nv_bfloat162&>(d_scores[i]) =
        reinterpret_cast<const __nv_bfloat162&>(weights[i]) *
        __floats2bfloat162_rn(d_weights[2 * i] - delta[i / 2].x, d_weights[2 * i + 1] - delta[i / 2].y);
  }
}

__device__ void own_keys(Shared shared, int consumer, const Arguments& args) {
  const AttentionShape& shape = args.shape;
  const int sharing = uniform(shape.sharing());
  const uint32_t stats_at = 2 * kTileBytes + (args.masked() ? consumer * kStatsBytes : 0) + lane() % 4 * 16;
  Shared::TileStages& now = shared.tiles;
  Shared::Scores handed = shared.scores(consumer);
  for (Job job; (job = shared.await_job()).iterations > 0; ++shared.jobs) {
    const int iterations = job.iterations - consumer * sharing;
    Sums d_keys = {};
    Sums d_values = {};
    Sums scores;
    Sums d_weights;
    Rounded weights;
    alignas(16) Columns stats;

    // The next iteration's products run under this one's arithmetic, and this one's under the next one's exponentials.
    const auto iterate = [&](auto more, bool next_is_diagonal) {
      const Shared::TileStages next = now + 1;
      if constexpr (more) {
        next.wait_full();
        start_qk_gemm(scores, shared.keys(consumer), next.stage());
      }
      start_pv_gemm(d_values, weights, now.stage() + kTileBytes);
      Rounded d_scores;
      differentiate(d_scores, weights, d_weights, stats);
      if constexpr (more) load_columns(stats, next.stage() + stats_at);
      handed.wait_empty();
      stage_tile(handed.stage(), d_scores);
      publish_stores();
      handed.full().arrive();
      start_pv_gemm(d_keys, d_scores, now.stage());
      if constexpr (more) {
        start_qk_gemm(d_weights, shared.values(consumer), next.stage() + kTileBytes);
        wgmma_wait<3>();
        weigh(scores, stats, next_is_diagonal);
      }
      wgmma_wait<0>();
      if constexpr (more) load_columns(stats, next.stage() + stats_at + offsetof(RowStats, delta));
      pin(weights);
      pin(d_scores);
      now.empty().arrive();
      if constexpr (more) round_tile(weights, scores);
      ++now;
      ++handed;
    };

    pin(d_keys);
    pin(d_values);
    if (iterations > 0) {
      now.wait_full();
      load_columns(stats, now.stage() + stats_at);
      start_qk_gemm(scores, shared.keys(consumer), now.stage());
      start_qk_gemm(d_weights, shared.values(consumer), now.stage() + kTileBytes);
      wgmma_wait<1>();
      weigh(scores, stats, iterations == sharing);
      load_columns(stats, now.stage() + stats_at + offsetof(RowStats, delta));
      round_tile(weights, scores);
      wgmma_wait<0>();
#pragma unroll 1
      for (int left = iterations - 1; left > 0; --left) iterate(std::true_type{}, left <= sharing);
      iterate(std::false_type{}, false);
    }
    pin(d_keys);
    pin(d_values);
#pragma unroll 1
    for (int iteration = iterations; iteration < job.iterations;
         ++iteration, ++now) {  // whose queries come before all of this consumer's keys
      now.wait_full();
      now.empty().arrive();
    }
    if (iterations > 0) {  // the results pass through the consumer's values and its next stage for scores
      handed.wait_empty();
      sync_warpgroup();
      stage_result(handed.stage(), d_keys, kScoreScale, kScoreScale);
      stage_result(shared.values(consumer), d_values, 1, 1);
      publish_stores();
      sync_warpgroup();
      const int subtile = uniform_warp() % 2;
      const bool of_values = uniform_warp() % kWarpsAGroup >= 2;
      write_subtile<DType::e5m2>(args.d_qkv,
                                 (of_values ? shared.values(consumer) : handed.stage()) + subtile * kSubtileBytes,
                                 job.row_of(shape, job.first_tile + consumer) + subtile * kSubtileRows,
                                 (shape.queries + (of_values ? shape.keys : 0) + job.head) * kTile);
      sync_warpgroup();
    }
    shared.jobs.empty().arrive();
  }
}

__device__ void sum_queries(Shared shared, const Arguments& args) {
  const AttentionShape& shape = args.shape;
  const int sharing = uniform(shape.sharing());
  const int warp = uniform_warp() % kWarpsAGroup;
  Shared::Scores handed[kConsumers] = {shared.scores(0), shared.scores(1)};
  for (Job job; (job = shared.await_job()).iterations > 0; ++shared.jobs) {
    DqReduction held = shared.dq;
    int2 corner{};
    job.for_each_iteration(shape, sharing, [&](int iteration, int tile, int head) {
      const bool both = tile > job.first_tile;
      Sums sums;
      handed[0].wait_full();
      if (both) handed[1].wait_full();
      start_gemm<0, 1>(sums, handed[0].stage(), shared.keys(0));
      if (both) start_gemm<1, 1>(sums, handed[1].stage(), shared.keys(1));
      wgmma_wait<0>();
      pin(sums);
      handed[0].empty().arrive();
      ++handed[0];
      if (both) handed[1].empty().arrive(), ++handed[1];

      const DqReduction dq = shared.dq;
      ++shared.dq;
      const DqShare share = job.share_of(args, tile, head);
      if (!share.last) return dq.contribute(sums), dq.release();
      dq.finish(sums, share);
      stage_result(dq.stage(), sums, kScoreScale, kScoreScale);

      // Two tiles are written at a time, which gives every warp a subtile. It holds that subtile's stage until then.
      const int side = (job.iterations - iteration) % 2;
      const bool mine = warp / 2 == side;
      if (mine) held = dq, corner = {job.row_of(shape, tile) + warp % 2 * kSubtileRows, head * kTile};
      if (!mine) dq.release();
      if (side == 0) return;
      sync_warpgroup();
      if (iteration == 0 && !mine) return;
      write_subtile<DType::e5m2>(args.d_qkv, held.stage() + warp % 2 * kSubtileBytes, corner.x, corner.y);
      held.release();
    });
    shared.jobs.empty().arrive();
  }
}

__device__ void write_back(Shared shared, uint32_t stage, const Arguments& args) {
  const int sharing = args.shape.sharing();
  for (;; ++shared.jobs) {
    shared.jobs.wait_full();
    const Job job = load_shared<Job>(shared.job_info());
    if (job.iterations == 0) return;
    shared.jobs.empty().arrive();
    job.for_each_iteration(args.shape, sharing, [&](int, int tile, int head) {
      if (shared.dq.count % DqReduction::kStages == stage) shared.dq.write_back(job.share_of(args, tile, head));
      ++shared.dq;
    });
  }
}

__global__ void __launch_bounds__((kConsumers + 2) * kWarpgroup, 1)
    backward_kernel(const __grid_constant__ CUtensorMap map, const __grid_constant__ CUtensorMap d_out_map,
                    const __grid_constant__ Arguments args) {
  const Shared shared;
  if (threadIdx.x == 0) {
    shared.dq.init();
    shared.jobs.init(1, (kConsumers + 1) * kWarpgroup + DqReduction::kStages);
    shared.tiles.init(1, kConsumers * kWarpgroup);
    for (int consumer = 0; consumer < kConsumers; ++consumer) shared.scores(consumer).init(kWarpgroup, kWarpgroup);
  }
  __syncthreads();
  if (const int warpgroup = uniform_warp() / kWarpsAGroup; warpgroup < kConsumers) {
    claim_registers<192>();
    own_keys(shared, warpgroup, args);
  } else if (warpgroup == kConsumers) {
    give_up_registers<96>();
    sum_queries(shared, args);
  } else {
    give_up_registers<32>();
    const int warp = uniform_warp() % kWarpsAGroup;
    if (warp < DqReduction::kStages && elected()) write_back(shared, warp, args);
    if (warp == DqReduction::kStages && elected()) produce(shared, map, d_out_map, args);
  }
}

// A head's jobs are drawn a group apart, and so each runs some iterations behind the one that it waits for. Too few,
// and it stalls; too many, and the partial sums have left the cache.
int heads_a_group(const AttentionShape& shape, int blocks) {
  const double iterations_behind = 3 + shape.tiles() / 24.0;  // long jobs drift further
  const int iterations_a_job = (shape.tile_pairs() + 1) * shape.sharing();
  return std::max(1, static_cast<int>(std::lround(iterations_behind * blocks / iterations_a_job)));
}

}  // namespace

void attend_backward(const AttentionBackward& op, Context& context, const sparse::Choice* choices) {
  ScratchArena arena(context.scratch);
  const AttentionScratch scratch{arena, op.out, choices == nullptr ? 0 : op.length};
  Arguments args{AttentionShape::of(op)};
  const dim3 blocks(std::min(context.abilities.multiprocessors, args.jobs()));
  args.heads_a_group = heads_a_group(args.shape, context.abilities.multiprocessors);
  args.stats_per_tile = static_cast<int>(scratch.sets);
  args.stats = scratch.statistics.data<RowStats>();
  args.d_queries = scratch.d_queries;
  args.counters = scratch.counters;
  args.d_qkv = Destination::of(op.d_qkv, op.also, arena);
  launch_each(context, preprocess_kernel, op.out.size() / kPack, args, op.out.data<Bf16>(), op.d_out.data<Bf16>(),
              op.log_sum.data<float>(), choices);
  launch_tiles(context, backward_kernel, {blocks, (kConsumers + 2) * kWarpgroup, Shared::kBytes},
               tensor_map(op.qkv, kTile), tensor_map(op.d_out, kTile), args);
  args.d_qkv.finish(context, op.also);
}

}  // namespace lmsmith::cuda::hopper
