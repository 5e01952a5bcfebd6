// FlashAttention-3's backward pass (Shah et al., 2024), deterministic.
//
// A persistent block takes one job after another, and makes dK and dV of that job's keys and their part of dQ, which a
// head's jobs add up in order. Its last warpgroup has the TMA producer and the dQ writers. Jobs are drawn in order, so
// whichever one is waited for has been drawn by a block that is running.
// Floor   64 x 1,024 tokens, 12 heads of 64: 0.39 ms for the five products at 700 TFLOP/s.
#include "backends/cuda/hopper/attention/narrow_heads.cuh"
#include "backends/cuda/hopper/attention/wide_heads.cuh"
#include "backends/cuda/hopper/kernels.h"

namespace lmsmith::cuda::hopper {
namespace {

constexpr int kThreadsAQuery = kTile / kPack;

// One query's row of the statistics. Those that fill the last tile get weights of zero.
struct Query {
  const BackwardArguments& args;
  int row, head;
  bool exists = row < args.mask.rows;
  Span span = args.mask.find_span(row);
  int64_t index = span.index_of(row, head, args.heads.queries);

  __device__ float shift(const float* log_sum) const { return exists ? -log_sum[index] / args.heads.scale : kUnseen; }
  __device__ void note_span() const {
    if (args.mask.bounds != nullptr && exists && head == 0) args.mask.spans[row] = span;
  }
  __device__ QueryStats& stats(int set = 0) const {
    return args.stats[(int64_t{head} * args.tiles + row / kTile) * args.stats_per_tile + set].of[row % kTile];
  }
};

__device__ void zero_counters(const BackwardArguments& args) {
  if (thread_index() < args.counter_count) args.counters[thread_index()] = 0;
}

__global__ void preprocess_dots_kernel(const __grid_constant__ BackwardArguments args, const float* dots,
                                       const float* log_sum) {
  zero_counters(args);
  const auto at = static_cast<uint32_t>(thread_index());
  const auto head = static_cast<int>(at / (args.tiles * kTile));
  if (head >= args.heads.queries) return;
  const Query query{args, static_cast<int>(at % (args.tiles * kTile)), head};
  const int runs = args.heads.size / static_cast<int>(MatmulDots::kRun);
  const float shift = query.shift(log_sum);
  float delta = 0;
  for (int run = 0; query.exists && run < runs; ++run)
    delta -= dots[int64_t{head * runs + run} * args.mask.rows + query.row];
  query.note_span();
  query.stats() = {in_pieces(shift), in_pieces(delta)};
}

template <class T, int kSize>
__global__ void preprocess_kernel(const __grid_constant__ BackwardArguments args, const T* out, const T* d_out,
                                  const float* log_sum, const sparse::Choice* choices) {
  const HeadShape& heads = args.heads;
  zero_counters(args);
  // From the last row, since the cache holds the end of d_out and the next kernel wants its start.
  const uint32_t at = ((gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x) / kThreadsAQuery;
  const auto row = static_cast<int>(at / heads.queries);
  const auto head = static_cast<int>(at % heads.queries);
  const int part = lane() % kThreadsAQuery;
  if (row >= args.tiles * kTile) return;

  Pack<T> outs[kSize / kTile] = {};
  Pack<T> d_outs[kSize / kTile] = {};
#pragma unroll
  for (int box = 0; box < kSize / kTile; ++box) {
    const int channel = box * kTile + part * kPack;
    if (row >= args.mask.rows || channel >= heads.size) continue;
    copy_pack(outs[box], read_pack(out + int64_t{at} * heads.size + channel));
    copy_pack(d_outs[box], read_pack(d_out + int64_t{at} * heads.size + channel));
  }
  const Query query{args, row, head};
  if (part == 0) query.note_span();
  const float shift = query.shift(log_sum);
  float delta = 0;
#pragma unroll
  for (int box = 0; box < kSize / kTile; ++box) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) delta -= widen(outs[box])[i] * widen(d_outs[box])[i];
  }
  delta = warp_reduce(delta, kThreadsAQuery);

  const QueryStats own{in_pieces(shift), in_pieces(delta)};
  if (choices == nullptr) {
    if (part == 0) query.stats() = own;
    return;
  }
  // A job reads the stats for both its tiles, and the first of them may be the last of the sequence before.
  const uint32_t chosen = chosen_chunks(choices[query.index]);
  const int first_tile = query.span.first / kTile;
  for (int tile = first_tile / 2 * 2 + part; tile <= row / kTile; tile += kThreadsAQuery) {
    const bool sees = tile >= first_tile && (chosen >> (tile - first_tile) & 1) != 0;
    query.stats(tile % args.stats_per_tile) = {sees ? own.shift : in_pieces(kUnseen), own.delta};
  }
}

template <int kKeyTiles>
__device__ KeyJob job_at(int index, const BackwardArguments& args) {
  const auto [line, rank] = args.order[index];
  const int first_tile =
      (line / args.heads.keys * args.order.ranks + (args.ascending ? args.order.ranks - 1 - rank : rank)) * kKeyTiles;
  const auto end_of_keys_before = [&](int tile) {
    return tile == 0 ? 0 : (args.mask.end_of_queries(min(tile * kTile, args.mask.rows) - 1) + kTile - 1) / kTile;
  };
  return {line % args.heads.keys, first_tile, end_of_keys_before(first_tile + kKeyTiles),
          end_of_keys_before(first_tile)};
}

template <int kSize>
__device__ void produce(BackwardShared<kSize> shared, const CUtensorMap& map, const CUtensorMap& d_out_map,
                        const BackwardArguments& args) {
  using Shared = BackwardShared<kSize>;
  for (;; ++shared.jobs) {
    const int drawn = atomicAdd(args.counters, 1);
    const KeyJob job = drawn < args.order.jobs() ? job_at<Shared::kKeyTiles>(drawn, args) : KeyJob{};
    shared.jobs.wait_empty();
    store_shared(shared.jobs.stage(), job);
    shared.jobs.full().arrive();
    if (job.end_tile == 0) return;
    const Barrier arrived = shared.job_keys().full();
    shared.job_keys().wait_empty();
    arrived.arrive_expecting(Shared::Keys::kStageBytes);
    for (int tile = 0; tile < Shared::kKeyTiles; ++tile) {
      const int row = (job.first_tile + tile) * kTile;
      load_head<kSize, true>(shared.keys(tile), map, args.heads.key_head(job.head), row, arrived);
      load_head<kSize, true>(shared.values(tile), map, args.heads.value_head(job.head), row, arrived);
    }
    const int stats_bytes = (args.sparse() ? kConsumers : 1) * kStatsBytes;
    const RowStats* stats = args.stats + job.first_tile % args.stats_per_tile;
    job.for_each_step(args, [&](Step step, int) {
      const auto queries = shared.queries;
      const auto d_outs = Shared::d_outs(queries);
      queries.wait_empty();
      queries.full().arrive_expecting((Shared::kNarrow ? 2 : 1) * Shared::kHeadBytes + stats_bytes);
      load_head<kSize>(queries.stage(), map, job.query_head(step, args), step.tile * kTile, queries.full());
      load_bytes(shared.stats(queries), stats + int64_t{job.index_of(step, args)} * args.stats_per_tile, stats_bytes,
                 queries.full());
      if constexpr (!Shared::kNarrow) {
        d_outs.wait_empty();
        d_outs.full().arrive_expecting(Shared::kHeadBytes);
      }
      load_head<kSize>(d_outs.stage(), d_out_map, job.query_head(step, args), step.tile * kTile,
                       Shared::kNarrow ? queries.full() : d_outs.full());
      ++shared.queries;
    });
  }
}

template <class Shared>
__device__ void write_back(Shared shared, uint32_t stage, const BackwardArguments& args) {
  for (;; ++shared.jobs) {
    shared.jobs.wait_full();
    const auto job = load_shared<KeyJob>(shared.jobs.stage());
    if (job.end_tile == 0) return;
    shared.jobs.empty().arrive();
    job.for_each_step(args, [&](Step step, int) {
#pragma unroll 1
      for (int round = 0; round < Shared::kRounds; ++round, ++shared.dq) {
        if (shared.dq.count % Shared::Dq::kStages == stage)
          shared.dq.write_back(Shared::share_of(job, step, round, args));
      }
    });
  }
}

// Those that multiply.
LMSMITH_HOST_DEVICE constexpr int warpgroups(int size) { return size == kTile ? kConsumers + 1 : kConsumers; }

template <class T, int kSize>
__global__ void __launch_bounds__((warpgroups(kSize) + 1) * kWarpgroup, 1)
    backward_kernel(const __grid_constant__ CUtensorMap map, const __grid_constant__ CUtensorMap d_out_map,
                    const __grid_constant__ BackwardArguments args) {
  using Shared = BackwardShared<kSize>;
  constexpr int kWriters = Shared::Dq::kStages;
  const Shared shared;
  if (threadIdx.x == 0) {
    shared.dq.set_up();
    shared.jobs.init(1, warpgroups(kSize) * kWarpsAGroup + kWriters);
    shared.job_keys().init(1, warpgroups(kSize) * kWarpsAGroup);
    shared.queries.init(1, kConsumers * kWarpsAGroup);
    Shared::d_outs(shared.queries).init(1, kConsumers * kWarpsAGroup);
    for (int consumer = 0; consumer < kConsumers; ++consumer)
      shared.scores(consumer).init(Shared::kNarrow ? kWarpsAGroup : kConsumers * kWarpsAGroup, kWarpsAGroup);
  }
  shared.set_up_pickers();
  __syncthreads();
  if (const int warpgroup = uniform_warp() / kWarpsAGroup; warpgroup == warpgroups(kSize)) {
    give_up_registers<24>();
    const int warp = uniform_warp() % kWarpsAGroup;
    if (warp < kWriters && elected()) write_back(shared, warp, args);
    if (warp == kWriters && elected()) produce(shared, map, d_out_map, args);
  } else if constexpr (!Shared::kNarrow) {
    claim_registers<240>();
    wide::own_keys<T>(shared, warpgroup, args);
  } else if (warpgroup < kConsumers) {
    claim_registers<192>();
    narrow::own_keys<T>(shared, warpgroup, args);
  } else {
    give_up_registers<104>();
    narrow::sum_queries<T>(shared, args);
  }
}

struct Schedule {
  JobOrder order;
  bool ascending;
};

// A line is a head's jobs; or those in one sequence, where no job has keys of two. They are drawn a group apart, and
// so each runs some steps behind the one that it waits for. Too few, and it stalls; too many, and the partial sums
// have left the cache. Where steps are quick and lines too few, jobs ascend, which puts each two tiles further behind.
Schedule schedule_of(const AttentionBackward& op, int keys_a_job, int blocks) {
  const int64_t parts = !op.bounds && op.length % keys_a_job == 0 ? op.sequences() : 1;
  const int64_t lines = parts * op.heads.keys;
  const int64_t sharing = op.heads.queries / op.heads.keys;
  const auto tiles = static_cast<double>(ceil_div(std::min(op.length, op.heads.reach()), kTile));
  const double group_a_step = blocks / ((tiles / 2 + 1) * static_cast<double>(sharing));
  const bool ascending = op.heads.size <= kTile && sharing == 1 && static_cast<double>(lines) < 2 * group_a_step;
  const double steps_behind = ascending ? 1 : std::min(3 + tiles / 24, 12.0);  // long jobs drift further
  // Groups are of even size, since a last one of a line or two would stall all the time.
  const int64_t groups =
      std::clamp<int64_t>(std::llround(static_cast<double>(lines) / (steps_behind * group_a_step)), 1, lines);
  return {{static_cast<int>(lines), static_cast<int>(ceil_div(op.qkv.rows / parts, keys_a_job)),
           static_cast<int>(ceil_div(lines, groups))},
          ascending};
}

}  // namespace

void attend_backward(const AttentionBackward& op, Context& context, const sparse::Choice* choices) {
  ScratchArena arena(context.scratch);
  const AttentionBackwardScratch scratch{arena, op.heads, op.out, op.bounds, choices == nullptr ? 0 : op.length};
  with_type_and_size(op, [&](auto zero, auto size) {
    using T = decltype(zero);
    constexpr int kSize = decltype(size)::value;
    using Shared = BackwardShared<kSize>;
    const Schedule schedule = schedule_of(op, Shared::kKeyTiles * kTile, context.abilities.multiprocessors);
    const BackwardArguments args{Mask::of(op, scratch.spans),
                                 HeadShape::of(op.heads),
                                 schedule.order,
                                 static_cast<int>(ceil_div(op.qkv.rows, kTile)),
                                 static_cast<int>(scratch.sets),
                                 static_cast<int>(1 + scratch.tiles * Shared::kRounds),
                                 schedule.ascending,
                                 scratch.statistics.data<RowStats>(),
                                 scratch.d_queries,
                                 scratch.counters,
                                 Destination::of(op.d_qkv, op.also, arena)};
    if (op.dots) {
      launch_each(context, preprocess_dots_kernel, scratch.tiles * kTile, args, op.dots.data<float>(),
                  op.log_sum.data<float>());
    } else {
      launch_each(context, preprocess_kernel<T, kSize>, scratch.tiles * kTile * kThreadsAQuery, args, op.out.data<T>(),
                  op.d_out.data<T>(), op.log_sum.data<float>(), choices);
    }
    const dim3 blocks(std::min(context.abilities.multiprocessors, args.order.jobs()));
    launch_tiles(context, backward_kernel<T, kSize>, {blocks, (warpgroups(kSize) + 1) * kWarpgroup, Shared::kBytes},
                 head_tensor_map(op.qkv, op.heads.size, kTile), head_tensor_map(op.d_out, op.heads.size, kTile), args);
    args.d_qkv.finish(context, op.also);
  });
}

}  // namespace lmsmith::cuda::hopper
