// Attention backward, for heads of 64 in bf16: five products, no stored scores, and the same bits every time.
//
// A block stays resident and takes one job after another: 128 keys of one head, which meet the tiles of queries from
// the last one back to their own. Two teams own 64 keys each, and make the gradients of the keys, of the values and of
// the scores. A third warpgroup turns those of the scores into this job's part of the queries' gradient, which the
// jobs of a head add up in a relay. A fourth has the feeder and the relay's carriers. Jobs are drawn in order, so
// whichever one is waited for has been drawn by a block that is running.
// Floor   64 x 1,024 tokens, 12 heads: 0.39 ms for the five at 700 TFLOP/s.
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/hopper/relay.cuh"

namespace lmsmith::cuda::hopper {
namespace {

constexpr int kTeams = 2;

// For each tile of queries; with choices, for each tile of keys too. They are in the order that lets a lane load four
// at once.
struct QueryNotes {
  float shift[kTile];     // the log sum, in base 2; infinite for a query that has not chosen these keys
  float expected[kTile];  // d_out . out
};
constexpr int kNotesBytes = sizeof(QueryNotes);

struct Arguments {
  AttentionShape shape;
  int notes_per_tile, heads_a_group;
  QueryNotes* notes;
  float* d_queries;  // partial sums
  int* counters;     // of the jobs that have been drawn, and then of each partial sum's parts
  Destination d_qkv;

  LMSMITH_HOST_DEVICE int jobs() const { return shape.sequences * shape.keys * shape.tile_pairs(); }
  LMSMITH_HOST_DEVICE int counter_count() const { return 1 + shape.sequences * shape.queries * shape.tiles(); }
  __device__ bool masked() const { return notes_per_tile > 1; }
};

// Eight threads take a query.
__global__ void notes_kernel(const __grid_constant__ Arguments args, const Bf16* out, const Bf16* d_out,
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
  float expected = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) expected += a[i] * b[i];
  expected = warp_reduce(expected, kSharers);
  for (int tile = lane() % kSharers; tile < min(args.notes_per_tile, position / kTile + 1); tile += kSharers) {
    QueryNotes& notes = args.notes[int64_t{query / kTile} * args.notes_per_tile + tile];
    const uint32_t place = position % kTile / 16 * 16 + position % 8 / 2 * 4 + position / 8 % 2 * 2 + position % 2;
    notes.shift[place] = (chosen >> tile & 1) != 0 ? shift : INFINITY;
    notes.expected[place] = expected;
  }
}

// A turn is one tile of one of the query heads that share the keys.
struct alignas(16) Job {
  int sequence, head;
  int first_tile;  // of keys
  int turns;       // none when all jobs have been drawn

  // Calls body(turn, tile, query head).
  template <class Body>
  __device__ void for_each_turn(const AttentionShape& shape, int sharing, Body body) const {
    int tile = shape.tiles() - 1;
    int sharer = 0;
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      body(turn, tile, head * sharing + sharer);
      if (++sharer == sharing) sharer = 0, --tile;
    }
  }

  __device__ int row_of(const AttentionShape& shape, int tile) const { return sequence * shape.length + tile * kTile; }
  __device__ int index_of(const AttentionShape& shape, int tile, int query_head) const {
    return (sequence * shape.queries + query_head) * shape.tiles() + tile;
  }
  __device__ Leg leg_of(const Arguments& args, int tile, int query_head) const {
    const int index = index_of(args.shape, tile, query_head);
    return {args.d_queries + int64_t{index} * kTile * kTile, args.counters + 1 + index, first_tile / kTeams,
            tile < first_tile + kTeams};
  }
};

// Shared memory, and a warp's places in it.
struct Shared {
  using Jobs = Ring<2, 2 * kTeams * kTileBytes>;                 // each team's keys, then each team's values
  using Turns = Ring<4, 2 * kTileBytes + kTeams * kNotesBytes>;  // queries, d_out and the teams' notes
  using Scores = Ring<2, kTileBytes>;                            // their gradients, from one team

  static constexpr int kTurnsAt = Jobs::kBytes;
  static constexpr int kScoresAt = kTurnsAt + Turns::kBytes;
  static constexpr int kRelayAt = kScoresAt + kTeams * Scores::kBytes;
  static constexpr int kJobNotesAt = kRelayAt + Relay::kBytes;
  static constexpr int kBarriersAt = kJobNotesAt + Jobs::kSlots * sizeof(Job);
  static constexpr int kScoreBarriersAt = kBarriersAt + Jobs::kBarrierBytes + Turns::kBarrierBytes;
  static constexpr int kRelayBarriersAt = kScoreBarriersAt + kTeams * Scores::kBarrierBytes;
  static constexpr int kBytes = 1024 + kRelayBarriersAt + Relay::kBarrierBytes;

  uint32_t start = shared_start();
  Jobs jobs{start, start + kBarriersAt};
  Turns turns{start + kTurnsAt, start + kBarriersAt + Jobs::kBarrierBytes};
  Relay relay{{start + kRelayAt, start + kRelayBarriersAt}};

  __device__ Scores scores(int team) const {
    return {start + kScoresAt + team * Scores::kBytes, start + kScoreBarriersAt + team * Scores::kBarrierBytes};
  }
  __device__ uint32_t keys(int team) const { return jobs.slot() + team * kTileBytes; }
  __device__ uint32_t values(int team) const { return keys(kTeams + team); }
  __device__ uint32_t job_note() const { return start + kJobNotesAt + jobs.count % Jobs::kSlots * sizeof(Job); }

  __device__ Job await_job() const {
    jobs.await_filled();
    const Job job = load_shared<Job>(job_note());
    return {uniform(job.sequence), uniform(job.head), uniform(job.first_tile), uniform(job.turns)};
  }
};

__device__ void feed(Shared shared, const CUtensorMap& map, const CUtensorMap& d_out_map, const Arguments& args) {
  const AttentionShape& shape = args.shape;
  const int sharing = shape.sharing();
  for (;; ++shared.jobs) {
    shared.jobs.await_emptied();
    const int drawn = atomicAdd(args.counters, 1);
    if (drawn >= args.jobs()) break;
    const Assignment place(drawn, shape.sequences, shape.keys, shape.tile_pairs(), args.heads_a_group);
    const Job job{place.sequence, place.head, kTeams * place.rank, (shape.tiles() - kTeams * place.rank) * sharing};
    store_shared(shared.job_note(), job);
    shared.jobs.filled().arrive_expecting(Shared::Jobs::kSlotBytes);
    for (int team = 0; team < kTeams; ++team) {
      const int row = job.row_of(shape, job.first_tile + team);
      load_box(shared.keys(team), map, (shape.queries + job.head) * kTile, row, shared.jobs.filled());
      load_box(shared.values(team), map, (shape.queries + shape.keys + job.head) * kTile, row, shared.jobs.filled());
    }
    const int notes_bytes = (args.masked() ? kTeams : 1) * kNotesBytes;
    const QueryNotes* notes = args.notes + (args.masked() ? job.first_tile : 0);
    job.for_each_turn(shape, sharing, [&](int, int tile, int head) {
      const Barrier filled = shared.turns.filled();
      const uint32_t slot = shared.turns.slot();
      shared.turns.await_emptied();
      filled.arrive_expecting(2 * kTileBytes + notes_bytes);
      load_box(slot, map, head * kTile, job.row_of(shape, tile), filled);
      load_box(slot + kTileBytes, d_out_map, head * kTile, job.row_of(shape, tile), filled);
      load_bytes(slot + 2 * kTileBytes, notes + int64_t{job.index_of(shape, tile, head)} * args.notes_per_tile,
                 notes_bytes, filled);
      ++shared.turns;
    });
  }
  store_shared(shared.job_note(), Job{});
  shared.jobs.filled().arrive();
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
__device__ void differentiate(Rounded& d_scores, const Rounded& weights, Sums& d_weights, const Columns& expected) {
  pin(d_weights);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    reinterpret_cast<__nv_bfloat162&>(d_scores[i]) =
        reinterpret_cast<const __nv_bfloat162&>(weights[i]) *
        __floats2bfloat162_rn(d_weights[2 * i] - expected[i / 2].x, d_weights[2 * i + 1] - expected[i / 2].y);
  }
}

__device__ void own_keys(Shared shared, int team, const Arguments& args) {
  const AttentionShape& shape = args.shape;
  const int sharing = uniform(shape.sharing());
  const uint32_t notes_at = 2 * kTileBytes + (args.masked() ? team * kNotesBytes : 0) + lane() % 4 * 16;
  Shared::Turns& now = shared.turns;
  Shared::Scores handed = shared.scores(team);
  for (Job job; (job = shared.await_job()).turns > 0; ++shared.jobs) {
    const int turns = job.turns - team * sharing;
    Sums d_keys = {};
    Sums d_values = {};
    Sums scores;
    Sums d_weights;
    Rounded weights;
    alignas(16) Columns notes;

    // The next turn's products run under this one's arithmetic, and this one's under the next one's exponentials.
    const auto take_turn = [&](auto more, bool next_is_diagonal) {
      const Shared::Turns next = now + 1;
      if constexpr (more) {
        next.await_filled();
        start_comparing(scores, shared.keys(team), next.slot());
      }
      start_mixing(d_values, weights, now.slot() + kTileBytes);
      Rounded d_scores;
      differentiate(d_scores, weights, d_weights, notes);
      if constexpr (more) load_columns(notes, next.slot() + notes_at);
      handed.await_emptied();
      stage_tile(handed.slot(), d_scores);
      publish_stores();
      handed.filled().arrive();
      start_mixing(d_keys, d_scores, now.slot());
      if constexpr (more) {
        start_comparing(d_weights, shared.values(team), next.slot() + kTileBytes);
        await_products<3>();
        weigh(scores, notes, next_is_diagonal);
      }
      await_products<0>();
      if constexpr (more) load_columns(notes, next.slot() + notes_at + offsetof(QueryNotes, expected));
      pin(weights);
      pin(d_scores);
      now.emptied().arrive();
      if constexpr (more) round_tile(weights, scores);
      ++now;
      ++handed;
    };

    pin(d_keys);
    pin(d_values);
    if (turns > 0) {
      now.await_filled();
      load_columns(notes, now.slot() + notes_at);
      start_comparing(scores, shared.keys(team), now.slot());
      start_comparing(d_weights, shared.values(team), now.slot() + kTileBytes);
      await_products<1>();
      weigh(scores, notes, turns == sharing);
      load_columns(notes, now.slot() + notes_at + offsetof(QueryNotes, expected));
      round_tile(weights, scores);
      await_products<0>();
#pragma unroll 1
      for (int left = turns - 1; left > 0; --left) take_turn(std::true_type{}, left <= sharing);
      take_turn(std::false_type{}, false);
    }
    pin(d_keys);
    pin(d_values);
#pragma unroll 1
    for (int turn = turns; turn < job.turns; ++turn, ++now) {  // whose queries come before all of this team's keys
      now.await_filled();
      now.emptied().arrive();
    }
    if (turns > 0) {  // the results pass through the team's values and its next slot for scores
      handed.await_emptied();
      sync_warpgroup();
      stage_result(handed.slot(), d_keys, kScoreScale, kScoreScale);
      stage_result(shared.values(team), d_values, 1, 1);
      publish_stores();
      sync_warpgroup();
      const int piece = uniform_warp() % 2;
      const bool of_values = uniform_warp() % kWarpsAGroup >= 2;
      write_piece<DType::e5m2>(args.d_qkv, (of_values ? shared.values(team) : handed.slot()) + piece * kPieceBytes,
                               job.row_of(shape, job.first_tile + team) + piece * kPieceRows,
                               (shape.queries + (of_values ? shape.keys : 0) + job.head) * kTile);
      sync_warpgroup();
    }
    shared.jobs.emptied().arrive();
  }
}

__device__ void sum_queries(Shared shared, const Arguments& args) {
  const AttentionShape& shape = args.shape;
  const int sharing = uniform(shape.sharing());
  const int warp = uniform_warp() % kWarpsAGroup;
  Shared::Scores handed[kTeams] = {shared.scores(0), shared.scores(1)};
  for (Job job; (job = shared.await_job()).turns > 0; ++shared.jobs) {
    Relay held = shared.relay;
    int2 corner{};
    job.for_each_turn(shape, sharing, [&](int turn, int tile, int head) {
      const bool both = tile > job.first_tile;
      Sums sums;
      handed[0].await_filled();
      if (both) handed[1].await_filled();
      start_product<0, 1>(sums, handed[0].slot(), shared.keys(0));
      if (both) start_product<1, 1>(sums, handed[1].slot(), shared.keys(1));
      await_products<0>();
      pin(sums);
      handed[0].emptied().arrive();
      ++handed[0];
      if (both) handed[1].emptied().arrive(), ++handed[1];

      const Relay relay = shared.relay;
      ++shared.relay;
      const Leg leg = job.leg_of(args, tile, head);
      if (!leg.last) return relay.pass_on(sums), relay.release();
      relay.finish(sums, leg);
      stage_result(relay.slot(), sums, kScoreScale, kScoreScale);

      // Two tiles are written at a time, which gives every warp a piece. It holds that piece's slot until then.
      const int side = (job.turns - turn) % 2;
      const bool mine = warp / 2 == side;
      if (mine) held = relay, corner = {job.row_of(shape, tile) + warp % 2 * kPieceRows, head * kTile};
      if (!mine) relay.release();
      if (side == 0) return;
      sync_warpgroup();
      if (turn == 0 && !mine) return;
      write_piece<DType::e5m2>(args.d_qkv, held.slot() + warp % 2 * kPieceBytes, corner.x, corner.y);
      held.release();
    });
    shared.jobs.emptied().arrive();
  }
}

__device__ void carry(Shared shared, uint32_t slot, const Arguments& args) {
  const int sharing = args.shape.sharing();
  for (;; ++shared.jobs) {
    shared.jobs.await_filled();
    const Job job = load_shared<Job>(shared.job_note());
    if (job.turns == 0) return;
    shared.jobs.emptied().arrive();
    job.for_each_turn(args.shape, sharing, [&](int, int tile, int head) {
      if (shared.relay.count % Relay::kSlots == slot) shared.relay.carry(job.leg_of(args, tile, head));
      ++shared.relay;
    });
  }
}

__global__ void __launch_bounds__((kTeams + 2) * kWarpgroup, 1)
    backward_kernel(const __grid_constant__ CUtensorMap map, const __grid_constant__ CUtensorMap d_out_map,
                    const __grid_constant__ Arguments args) {
  const Shared shared;
  if (threadIdx.x == 0) {
    shared.relay.init();
    shared.jobs.init(1, (kTeams + 1) * kWarpgroup + Relay::kSlots);
    shared.turns.init(1, kTeams * kWarpgroup);
    for (int team = 0; team < kTeams; ++team) shared.scores(team).init(kWarpgroup, kWarpgroup);
  }
  __syncthreads();
  if (const int warpgroup = uniform_warp() / kWarpsAGroup; warpgroup < kTeams) {
    claim_registers<192>();
    own_keys(shared, warpgroup, args);
  } else if (warpgroup == kTeams) {
    give_up_registers<96>();
    sum_queries(shared, args);
  } else {
    give_up_registers<32>();
    const int warp = uniform_warp() % kWarpsAGroup;
    if (warp < Relay::kSlots && elected()) carry(shared, warp, args);
    if (warp == Relay::kSlots && elected()) feed(shared, map, d_out_map, args);
  }
}

// A head's jobs are drawn a group apart, and so each runs some turns behind the one that it waits for. Too few, and it
// stalls; too many, and the partial sums have left the cache.
int heads_a_group(const AttentionShape& shape, int blocks) {
  const double turns_behind = 3 + shape.tiles() / 24.0;  // long jobs drift further
  const int turns_a_job = (shape.tile_pairs() + 1) * shape.sharing();
  return std::max(1, static_cast<int>(std::lround(turns_behind * blocks / turns_a_job)));
}

}  // namespace

void attend_backward(const AttentionBackward& op, Context& context, const sparse::Choice* choices) {
  ScratchPieces scratch(context);
  Arguments args{AttentionShape::of(op)};
  const dim3 blocks(std::min(context.abilities.multiprocessors, args.jobs()));
  args.heads_a_group = heads_a_group(args.shape, context.abilities.multiprocessors);
  args.notes_per_tile = choices == nullptr ? 1 : kTeams * args.shape.tile_pairs();
  args.notes = scratch.take<QueryNotes>(op.log_sum.size() / kTile * args.notes_per_tile);
  args.d_queries = scratch.take<float>(op.out.size());
  args.counters = scratch.take<int>(args.counter_count());
  args.d_qkv = Destination::of(op.d_qkv, op.also, scratch);
  launch_each(context, notes_kernel, op.out.size() / kPack, args, op.out.data<Bf16>(), op.d_out.data<Bf16>(),
              op.log_sum.data<float>(), choices);
  launch_tiles(context, backward_kernel, {blocks, (kTeams + 2) * kWarpgroup, Shared::kBytes}, tensor_map(op.qkv, kTile),
               tensor_map(op.d_out, kTile), args);
  args.d_qkv.finish(context, op.also);
}

}  // namespace lmsmith::cuda::hopper
