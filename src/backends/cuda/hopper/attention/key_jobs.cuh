// What the warpgroups of the backward pass share: its jobs, its shared memory, and the arithmetic between its products.
#pragma once

#include "backends/cuda/hopper/attention/dq_reduction.cuh"

namespace lmsmith::cuda::hopper {

constexpr int kConsumers = 2;

// What is added to a query's products with the keys, and to those of its d_out with the values. Each is the sum of
// three numbers in bf16, so that the tensor cores can add it: that takes less of shared memory's bandwidth than loads.
struct alignas(16) QueryStats {
  uint2 shift;  // the log sum, negated and short of the scale; `kUnseen` for a query that has not chosen these keys
  uint2 delta;  // FlashAttention's D, negated: -d_out . out
};
constexpr float kUnseen = -0x1p100F;

__device__ inline uint2 in_pieces(float value) {
  const uint32_t high = round_pair(value, 0);
  value -= widen_pair(high).x;
  const uint32_t middle = round_pair(value, 0);
  return {high | middle << 16, round_pair(value - widen_pair(middle).x, 0)};
}

// For each tile of queries; with choices, for each tile of keys too.
struct RowStats {
  QueryStats of[kTile];
};
constexpr int kStatsBytes = sizeof(RowStats);
constexpr int kEightStatsBytes = 8 * sizeof(QueryStats);  // what the tensor cores read as one unswizzled matrix

enum class Stat { shift, delta };

struct BackwardArguments {
  Mask mask;
  HeadShape heads;
  JobOrder order;
  int tiles, stats_per_tile, counter_count;
  bool ascending;  // jobs are drawn from the last keys, and meet the queries from their own on
  RowStats* stats;
  float* d_queries;  // partial sums
  int* counters;     // of the jobs that have been drawn, and then each partial sum's turn
  Destination d_qkv;

  __device__ bool sparse() const { return stats_per_tile > 1; }
};

// A tile of one of the query heads that share a job's keys.
struct Step {
  int tile, sharer;
};

// Some tiles of keys of one head, which meet the tiles of queries that see them.
struct alignas(16) KeyJob {
  int head, first_tile;
  int end_tile;    // 0 when all jobs have been drawn
  int end_before;  // the `end_tile` of the keys before

  __device__ int steps(const BackwardArguments& args) const { return (end_tile - first_tile) * args.heads.sharing; }
  __device__ Step first_step(const BackwardArguments& args) const {
    return {args.ascending ? first_tile : end_tile - 1, 0};
  }
  __device__ static Step after(Step step, const BackwardArguments& args) {
    return step.sharer + 1 == args.heads.sharing ? Step{step.tile + (args.ascending ? 1 : -1), 0}
                                                 : Step{step.tile, step.sharer + 1};
  }
  __device__ int query_head(Step step, const BackwardArguments& args) const {
    return head * args.heads.sharing + step.sharer;
  }
  __device__ int index_of(Step step, const BackwardArguments& args) const {
    return query_head(step, args) * args.tiles + step.tile;
  }

  // Calls body(step, how many are left with it).
  template <class Body>
  __device__ void for_each_step(const BackwardArguments& args, Body body) const {
    Step step = first_step(args);
#pragma unroll 1
    for (int left = steps(args); left > 0; --left, step = after(step, args)) body(step, left);
  }
};

// Shared memory, and a warp's places in it.
template <int kSize>
struct BackwardShared {
  static constexpr bool kNarrow = kSize == 64;
  static constexpr int kKeyTiles = kSize == 256 ? 1 : 2;  // in a job
  static constexpr int kRounds = kSize == 256 ? 2 : 1;    // the stages of `Dq` that a step fills
  static constexpr int kHeadBytes = kTile * kSize * sizeof(Bf16);
  using Jobs = Pipeline<4, sizeof(KeyJob)>;
  using Keys = Pipeline<1, 2 * kKeyTiles * kHeadBytes>;   // a job's tiles of keys, and then those of values
  using Queries = Pipeline<kNarrow ? 4 : 2, kHeadBytes>;  // with their stats and, if narrow, their d_out
  using DOuts = Pipeline<256 / kSize, kHeadBytes>;
  using Scores = Pipeline<kNarrow ? 4 : 2, kTileBytes>;  // their gradients, from one consumer
  using Dq = DqReduction<kNarrow ? 3 : 2 / kRounds, kNarrow ? 1 : kConsumers>;

  static constexpr int kStatsAStage = (kNarrow ? kConsumers : 1) * kStatsBytes;
  static constexpr int kScoresAt = Keys::kBytes + Queries::kBytes + DOuts::kBytes;
  static constexpr int kStatsAt = kScoresAt + kConsumers * Scores::kBytes;
  static constexpr int kPickersAt = kStatsAt + Queries::kStages * kStatsAStage;
  static constexpr int kDqAt = kPickersAt + 2 * kEightStatsBytes;
  static constexpr int kJobsAt = kDqAt + Dq::kBytes;
  static constexpr int kBarriersAt = kJobsAt + Jobs::kBytes;
  static constexpr int kBytes = kBarriersAt + Jobs::kBarrierBytes + Keys::kBarrierBytes + Queries::kBarrierBytes +
                                DOuts::kBarrierBytes + Dq::kBarrierBytes + kConsumers * Scores::kBarrierBytes;

  uint32_t start = shared_start();  // aligned already, as it follows the system's 1 KiB; there is no room to pad it
  Jobs jobs{start + kJobsAt, start + kBarriersAt};
  Queries queries{start + Keys::kBytes, start + kBarriersAt + Jobs::kBarrierBytes + Keys::kBarrierBytes};
  Dq dq{{start + kDqAt, queries.barriers + Queries::kBarrierBytes + DOuts::kBarrierBytes}};

  __device__ Keys job_keys() const { return {start, jobs.barriers + Jobs::kBarrierBytes, jobs.count}; }

  // Those of a stage of queries.
  __device__ static DOuts d_outs(const Queries& of) {
    return {of.stages + Queries::kBytes, of.barriers + Queries::kBarrierBytes, of.count};
  }
  __device__ uint32_t stats(const Queries& of) const {
    return start + kStatsAt + of.count % Queries::kStages * kStatsAStage;
  }

  __device__ Scores scores(int consumer, uint32_t count = 0) const {
    return {start + kScoresAt + consumer * Scores::kBytes,
            dq.barriers + Dq::kBarrierBytes + consumer * Scores::kBarrierBytes, count};
  }
  __device__ uint32_t keys(int tile) const { return job_keys().stage() + tile * kHeadBytes; }
  __device__ uint32_t values(int tile) const { return keys(kKeyTiles + tile); }

  __device__ KeyJob await_job() const {
    jobs.wait_full();
    const auto job = load_shared<KeyJob>(jobs.stage());
    release(jobs);
    return {uniform(job.head), uniform(job.first_tile), uniform(job.end_tile), uniform(job.end_before)};
  }

  // By all threads. A stat's picker has halves where that stat has pieces, since a product reads both sides twice.
  __device__ void set_up_pickers() const {
    if (threadIdx.x >= 16) return;
    const uint2 halves{round_pair(0.5, 0.5), round_pair(0.5, 0)};
    store_shared(start + kPickersAt + threadIdx.x * sizeof(QueryStats),
                 threadIdx.x < 8 ? QueryStats{halves, {}} : QueryStats{{}, halves});
    publish_stores();
  }

  // Starts a product with a stat of each column's query, and leaves it to the caller to go on and commit.
  __device__ void start_with(Sums<>& sums, Stat stat, uint32_t stats) const {
    const uint32_t picker = start + kPickersAt + static_cast<int>(stat) * kEightStatsBytes;
    wgmma_fence();
    wgmma_step<Bf16, 0, 0>(sums, picker >> 4, uint64_t{kEightStatsBytes >> 4} << 32 | stats >> 4);
  }

  // A tile's dQ is added up in the order in which the jobs are drawn.
  __device__ static DqShare share_of(const KeyJob& job, Step step, int round, const BackwardArguments& args) {
    const int index = job.index_of(step, args) * kRounds + round;
    const bool opens = step.tile >= job.end_before;
    const bool own = step.tile < job.first_tile + kKeyTiles;
    return {args.d_queries + int64_t{index} * Dq::kFloats, args.counters + 1 + index,
            args.ascending ? args.tiles - job.first_tile / kKeyTiles : job.first_tile / kKeyTiles,
            args.ascending ? own : opens, args.ascending ? opens : own};
  }
};

// From here on, a tile's rows are keys and its columns queries.

// The queries that see a lane's two keys.
class Audience {
 public:
  __device__ Audience(const Mask& mask, int key_tile)
      : key_tile_(key_tile),
        end_{mask.end_of_queries(key_tile * kTile + tile_row(0)), mask.end_of_queries(key_tile * kTile + tile_row(1))},
        whole_tiles_(uniform(end_[0]) / kTile) {}

  // Makes shifted scores into weights.
  template <class T>
  __device__ void weigh(Rounded& weights, Sums<>& scores, float scale, int tile) const {
    const auto hide_unless = [&](auto seen) {
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = seen(i / 2 % 2, col_step(i)) ? scores[i] : -INFINITY;
    };
    pin(scores);
    if (tile <= key_tile_) {
      const int lead = (key_tile_ - tile) * kTile + tile_row(0) - lane_col();
      hide_unless([&](int half, int col) { return col - 8 * half >= lead; });
    }
    if (tile >= whole_tiles_) {
      const int query = tile * kTile + lane_col();
      hide_unless([&](int half, int col) { return col < end_[half] - query; });
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] = fast_exp2(scores[i] * scale);
    round_tile<T>(weights, scores);
  }

 private:
  int key_tile_;
  int end_[2];
  int whole_tiles_;  // those before it end within the audience of all the warp's keys
};

// The gradients of the scores, short of the scale, from those of their weights less D.
template <class T>
__device__ void differentiate(Rounded& d_scores, const Rounded& weights, const Sums<>& d_weights) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float low = d_weights[2 * i];
    const float high = d_weights[2 * i + 1];
    if constexpr (kIsBf16<T>) {
      reinterpret_cast<__nv_bfloat162&>(d_scores[i]) =
          reinterpret_cast<const __nv_bfloat162&>(weights[i]) * __floats2bfloat162_rn(low, high);
    } else {  // the differences alone may be too large for fp16
      const float2 pair = __half22float2(reinterpret_cast<const __half2&>(weights[i]));
      d_scores[i] = round_to<T>(pair.x * low, pair.y * high);
    }
  }
}

}  // namespace lmsmith::cuda::hopper
