// FlashAttention-3's forward pass (Shah et al., 2024).
//
// A persistent block takes one job after another: some tiles of queries of one head, one for each consumer warpgroup.
// They share the keys and values, which a producer brings with TMA. A consumer's softmax runs under the other
// consumers' products. Floor   64 x 1,024 tokens, 12 heads of 64: 0.15 ms of products at 700 TFLOP/s, and about as much
// of exponentials.
#include "backends/cuda/hopper/attention/tiles.cuh"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/kernels/overlap.cuh"

namespace lmsmith::cuda::hopper {
namespace {

struct ForwardArguments {
  Mask mask;
  HeadShape heads;
  JobOrder order;
  int* drawn;  // the jobs, after each block's first
  const sparse::Choice* choices;
  float* log_sum;
  Destination out;
};

struct alignas(16) QueryJob {
  int head, row, first_key;
  int steps;  // none when all jobs have been drawn
};

// Shared memory, and a warp's places in it.
template <int kPaddedSize>
struct ForwardShared {
  static constexpr int kSize = kPaddedSize;
  static constexpr int kConsumers = kSize == 64 ? 4 : kSize == 128 ? 3 : 2;  // as many as there are registers for
  static constexpr bool kTurns = kConsumers == 2;
  static constexpr int kQueries = kConsumers * kTile;
  // A job's stage holds its queries, and then in their place the results.
  using Jobs = Pipeline<kSize == 256 ? 1 : 2, kQueries * kSize * sizeof(Bf16)>;
  using Keys = Pipeline<512 / kSize, kTile * kSize * sizeof(Bf16)>;
  using Values = Pipeline<kSize == 256 ? 3 : Keys::kStages, Keys::kStageBytes>;

  static constexpr int kJobInfoAt = Jobs::kBytes + Keys::kBytes + Values::kBytes;
  static constexpr int kBarriersAt = kJobInfoAt + Jobs::kStages * sizeof(QueryJob);
  static constexpr int kBytes = 1024 + kBarriersAt + Jobs::kBarrierBytes + Keys::kBarrierBytes + Values::kBarrierBytes;

  uint32_t start = shared_start();
  Jobs jobs{start, start + kBarriersAt};
  Keys keys{start + Jobs::kBytes, jobs.barriers + Jobs::kBarrierBytes};

  // Those of a stage of keys.
  __device__ static Values values(const Keys& of) {
    return {of.stages + Keys::kBytes, of.barriers + Keys::kBarrierBytes, of.count};
  }
  __device__ uint32_t queries(int consumer) const { return jobs.stage() + consumer * (Jobs::kStageBytes / kConsumers); }
  __device__ uint32_t job_info() const { return start + kJobInfoAt + jobs.count % Jobs::kStages * sizeof(QueryJob); }

  __device__ QueryJob await_job() const {
    jobs.wait_full();
    const auto job = load_shared<QueryJob>(job_info());
    return {uniform(job.head), uniform(job.row), uniform(job.first_key), uniform(job.steps)};
  }
};

__global__ void prepare_kernel(const Mask mask, int* drawn) {
  const auto row = static_cast<int>(thread_index());
  if (row == 0) *drawn = 0;
  if (mask.bounds != nullptr && row < mask.rows) mask.spans[row] = mask.find_span(row);
}

template <class Shared>
__device__ void produce(Shared shared, const CUtensorMap& map, const ForwardArguments& args) {
  const auto blocks = static_cast<int>(gridDim.x);
  const int jobs = args.order.jobs();
  for (auto index = static_cast<int>(blockIdx.x); index < jobs; ++shared.jobs) {
    const auto [head, rank] = args.order[index];
    const int row = (args.order.ranks - 1 - rank) * Shared::kQueries;  // a sequence's long jobs first
    const int first_key = args.mask.first_key(row);
    const int steps = (row + Shared::kQueries - 1 - first_key) / kTile + 1;
    shared.jobs.wait_empty();
    publish_stores();  // of the results that were in this stage, before TMA's
    store_shared(shared.job_info(), QueryJob{head, row, first_key, steps});
    shared.jobs.full().arrive_expecting(Shared::Jobs::kStageBytes);
    for (int consumer = 0; consumer < Shared::kConsumers; ++consumer)
      load_head<Shared::kSize, true>(shared.queries(consumer), map, head, row + consumer * kTile, shared.jobs.full());

    const int shared_head = head / args.heads.sharing;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++shared.keys) {
      const auto load = [&](const auto& to, int from) {
        to.wait_empty();
        to.full().arrive_expecting(Shared::Keys::kStageBytes);
        load_head<Shared::kSize>(to.stage(), map, from, first_key + step * kTile, to.full());
      };
      if (step == steps - 1) index = jobs > blocks ? blocks + atomicAdd(args.drawn, 1) : jobs;
      load(shared.keys, args.heads.key_head(shared_head));
      load(Shared::values(shared.keys), args.heads.value_head(shared_head));
    }
  }
  shared.jobs.wait_empty();
  store_shared(shared.job_info(), QueryJob{});
  shared.jobs.full().arrive();
}

// What a lane's two queries see.
template <bool kSparse>
class Sight {
 public:
  __device__ Sight(const ForwardArguments& args, int first_row, int head) : row_(first_row + tile_row(0)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_ + 8 * half;
      first_key_[half] = args.mask.first_key(row);
      if (!kSparse || row >= args.mask.rows) continue;
      chosen_[half] = chosen_chunks(args.choices[args.mask.span_of(row).index_of(row, head, args.heads.queries)]);
    }
    all_see_from_ = __shfl_sync(kAllLanes, first_key_[1], kWarp - 1);
    all_see_to_ = uniform(row_);
  }

  __device__ void hide(Sums<>& scores, int first_key) const {
    const int key = first_key + lane_col();
    const auto hide_unless = [&](auto seen) {
#pragma unroll
      for (int i = 0; i < 32; ++i) scores[i] = seen(i / 2 % 2, col_step(i)) ? scores[i] : -INFINITY;
    };
    if (first_key + kTile - 1 > all_see_to_)
      hide_unless([&](int half, int col) { return col - 8 * half <= row_ - key; });
    if (first_key < all_see_from_) hide_unless([&](int half, int col) { return col >= first_key_[half] - key; });
    if constexpr (kSparse) {
      hide_unless(
          [&](int half, int) { return (chosen_[half] >> ((first_key - first_key_[half]) / kTile & 31) & 1) != 0; });
    }
  }

 private:
  int row_;
  int first_key_[2];
  int all_see_from_, all_see_to_;  // the first and the last key that all of the warp's queries see
  uint32_t chosen_[2] = {~0U, ~0U};
};

// The online softmax of a lane's two rows, in powers of 2, with the values that it has mixed. The shift follows the
// highest score only when the weights have come out too large, so a step seldom needs a maximum, or to rescale
// anything.
template <class T, int kSize>
struct Softmax {
  static constexpr float kMostWeight = 0x1p15F;  // fp16 still holds it

  float shift[2] = {-1e30F, -1e30F};  // finite, for a row that sees none of the first keys
  float sum[2] = {};
  Sums<kSize> mixed = {};

  __device__ void weigh(Rounded& weights, const Sums<>& scores, float scale, bool first) {
    float added[2];
    if (!first) exponentiate(weights, added, scores, scale);
    if (first || __any_sync(kAllLanes, fmaxf(added[0], added[1]) > kMostWeight)) {
      follow(scores, scale, first);
      exponentiate(weights, added, scores, scale);
    }
    sum[0] += added[0], sum[1] += added[1];
  }

 private:
  __device__ void exponentiate(Rounded& weights, float (&added)[2], const Sums<>& scores, float scale) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float low = fast_exp2(fmaf(scores[2 * i], scale, -shift[i % 2]));
      const float high = fast_exp2(fmaf(scores[2 * i + 1], scale, -shift[i % 2]));
      weights[i] = round_to<T>(low, high);
      added[i % 2] = (i < 2 ? low : added[i % 2] + low) + high;
    }
  }

  __device__ void follow(const Sums<>& scores, float scale, bool first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half];
      float odd = scores[2 * half + 1];
#pragma unroll
      for (int i = 2 * half + 4; i < 32; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      const float next = fmaxf(warp_reduce<Max>(fmaxf(even, odd), 4) * scale, shift[half]);
      const float kept = fast_exp2(shift[half] - next);
      shift[half] = next;
      if (first) continue;
      sum[half] *= kept;
#pragma unroll
      for (int i = 2 * half; i < kSize / 2; i += 4) mixed[i] *= kept, mixed[i + 1] *= kept;
    }
  }
};

template <class T, class Shared, bool kSparse>
__device__ void consume(Shared shared, int consumer, const ForwardArguments& args) {
  constexpr int kSize = Shared::kSize;
  auto& keys = shared.keys;
  ResultWriter<DType::e4m3> writer(args.out, args.heads);
  // Where there are only two, consumers start their products in turn, which keeps their softmaxes apart.
  constexpr int kFirstTurn = 1 + Shared::kConsumers;
  const auto take_turn = [&] {
    if constexpr (Shared::kTurns) named_barrier_sync(kFirstTurn + consumer);
  };
  const auto pass_turn = [&] {
    if constexpr (Shared::kTurns) named_barrier_arrive(kFirstTurn + (consumer + 1) % Shared::kConsumers);
  };
  const auto skip = [&](int steps) {  // whose keys only other consumers see
#pragma unroll 1
    for (; steps > 0; --steps, ++keys) {
      take_turn();
      pass_turn();
      keys.wait_full();
      release(keys);
      Shared::values(keys).wait_full();
      release(Shared::values(keys));
    }
  };
  if (consumer == Shared::kConsumers - 1) pass_turn();

  for (QueryJob job; (job = shared.await_job()).steps > 0; ++shared.jobs) {
    // Later queries see more keys, so every other job deals its tiles out backwards.
    const int tile = shared.jobs.count % 2 == 1 ? Shared::kConsumers - 1 - consumer : consumer;
    const int first_row = job.row + tile * kTile;
    const uint32_t queries = shared.queries(tile);
    const Sight<kSparse> sight(args, first_row, job.head);
    const int first_step = uniform(args.mask.first_key(first_row) - job.first_key) / kTile;
    const int end_step = (first_row + kTile - 1 - job.first_key) / kTile + 1;
    Softmax<T, kSize> softmax;
    Rounded weights;

    const auto step = [&](auto first, int index) {
      Sums<> scores;
      const auto values = Shared::values(keys - 1);
      if constexpr (!first) values.wait_full();
      keys.wait_full();
      take_turn();
      if constexpr (!first) start_pv_gemm<T>(softmax.mixed, weights, values.stage());
      start_qk_gemm<T, kSize>(scores, queries, keys.stage());
      pass_turn();
      wgmma_wait<0>();
      pin(scores);
      if constexpr (!first) pin(softmax.mixed), pin(weights), release(values);
      release(keys);
      sight.hide(scores, job.first_key + index * kTile);
      softmax.weigh(weights, scores, args.heads.exponent_scale, first);
      pin(softmax.mixed);
      ++keys;
    };

    skip(first_step);
    step(std::true_type{}, first_step);
#pragma unroll 1
    for (int index = first_step + 1; index < end_step; ++index) step(std::false_type{}, index);
    const auto values = Shared::values(keys - 1);
    values.wait_full();
    take_turn();
    start_pv_gemm<T>(softmax.mixed, weights, values.stage());
    pass_turn();
    const float sums[2] = {warp_reduce(softmax.sum[0], 4), warp_reduce(softmax.sum[1], 4)};
    const int half = lane() % 4;  // two of the four lanes write a row's log sum each
    if (const int row = first_row + tile_row(half); half < 2 && row < args.mask.rows) {
      const float log_sum = (half == 0 ? softmax.shift[0] : softmax.shift[1]) + __log2f(half == 0 ? sums[0] : sums[1]);
      args.log_sum[args.mask.span_of(row).index_of(row, job.head, args.heads.queries)] = log_sum * (1 / kLog2E);
    }
    __syncwarp();
    wgmma_wait<0>();
    pin(softmax.mixed);
    pin(weights);
    release(values);
    skip(job.steps - end_step);

    // A warp's results replace the rows of queries that only its own products read.
    stage_result<T>(queries, softmax.mixed, __fdividef(1, sums[0]), __fdividef(1, sums[1]));
    sync_warpgroup();
#pragma unroll 1
    for (int subtile = (uniform_warp() + 2 * consumer) % kWarpsAGroup; subtile < kSize / 32; subtile += kWarpsAGroup)
      writer.write(queries, subtile, {first_row, job.head, 0});
    release(shared.jobs);
  }
}

template <class T, class Shared, bool kSparse>
__global__ void __launch_bounds__((Shared::kConsumers + 1) * kWarpgroup, 1)
    forward_kernel(const __grid_constant__ CUtensorMap map, const __grid_constant__ ForwardArguments args) {
  constexpr int kConsumers = Shared::kConsumers;
  let_next_kernel_start();
  const Shared shared;
  if (threadIdx.x == 0) {
    shared.jobs.init(1, kConsumers * kWarpsAGroup);
    shared.keys.init(1, kConsumers * kWarpsAGroup);
    Shared::values(shared.keys).init(1, kConsumers * kWarpsAGroup);
  }
  __syncthreads();
  if (const int warpgroup = uniform_warp() / kWarpsAGroup; warpgroup < kConsumers) {
    claim_registers<kConsumers == 2 ? 232 : kConsumers == 3 ? 160 : 112>();
    consume<T, Shared, kSparse>(shared, warpgroup, args);
  } else {
    give_up_registers<kConsumers == 2 ? 40 : 32>();
    if (uniform_warp() % kWarpsAGroup == 0 && elected()) produce(shared, map, args);
  }
}

// As many as leave the keys and values of a sequence in the cache.
int heads_a_group(const Attention& op) {
  constexpr int64_t kCachedBytes = 16 * kMiB;
  const int64_t bytes_a_head = 2 * std::min(op.length, op.heads.reach()) * op.heads.size * size_of(op.qkv.dtype);
  const int64_t key_heads = std::clamp<int64_t>(kCachedBytes / bytes_a_head, 1, op.heads.keys);
  return static_cast<int>(key_heads * op.heads.queries / op.heads.keys);
}

template <class T, class Shared, bool kSparse = false>
void launch_forward(const Attention& op, Context& context, const sparse::Choice* choices = nullptr) {
  ScratchArena arena(context.scratch);
  const AttentionScratch scratch{arena, op.out, op.bounds};
  const JobOrder order{static_cast<int>(op.heads.queries), static_cast<int>(ceil_div(op.qkv.rows, Shared::kQueries)),
                       heads_a_group(op)};
  const ForwardArguments args{Mask::of(op, scratch.spans),
                              HeadShape::of(op.heads),
                              order,
                              scratch.drawn,
                              choices,
                              op.log_sum.data<float>(),
                              Destination::of(op.out, op.also, arena)};
  const int blocks = std::min(context.abilities.multiprocessors, order.jobs());
  if (op.bounds || order.jobs() > blocks)
    launch_each(context, prepare_kernel, op.bounds ? op.qkv.rows : 1, args.mask, args.drawn);
  launch_tiles(context, forward_kernel<T, Shared, kSparse>,
               {dim3(blocks), (Shared::kConsumers + 1) * kWarpgroup, Shared::kBytes},
               head_tensor_map(op.qkv, op.heads.size, kTile), args);
  args.out.finish(context, op.also);
}

}  // namespace

void attend(const Attention& op, Context& context, const sparse::Choice* choices) {
  if (choices != nullptr) return launch_forward<Bf16, ForwardShared<kTile>, true>(op, context, choices);
  with_type_and_size(op, [&](auto zero, auto size) {
    launch_forward<decltype(zero), ForwardShared<decltype(size)::value>>(op, context);
  });
}

}  // namespace lmsmith::cuda::hopper
