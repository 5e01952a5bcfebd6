// The backward pass for heads of 64. Two consumer warpgroups own 64 keys each, and make dK, dV and dS. A third makes
// the job's part of dQ from dS.
//
// A product this narrow takes all of shared memory's bandwidth if it reads both its sides from there, and every load,
// store and barrier then waits for it. So each warpgroup holds the job's keys and values in registers.
#pragma once

#include "backends/cuda/hopper/attention/key_jobs.cuh"

namespace lmsmith::cuda::hopper::narrow {

using Shared = BackwardShared<kTile>;

// After its tiles have been loaded. Without the fence, TMA could overwrite them while those loads are still queued.
__device__ inline void release_keys(const Shared& shared) {
  publish_stores();
  release(shared.job_keys());
}

template <class T>
__device__ void own_keys(Shared shared, int consumer, const BackwardArguments& args) {
  const HeadShape& heads = args.heads;
  const int warp = uniform_warp() % kWarpsAGroup;
  Shared::Queries& now = shared.queries;
  Shared::Scores handed = shared.scores(consumer);
  ResultWriter<DType::e5m2> writer(args.d_qkv, heads);
  for (KeyJob job; (job = shared.await_job()).end_tile > 0; ++shared.jobs) {
    // The first tile of keys meets more queries than the second, so the consumers take it in turn.
    const int own = static_cast<int>((consumer + shared.jobs.count) % kConsumers);
    const Audience audience(args.mask, job.first_tile + own);
    Rounded keys;
    Rounded values;
    shared.job_keys().wait_full();
    load_tile(keys, shared.keys(own));
    load_tile(values, shared.values(own));
    release_keys(shared);

    const auto skip = [&] {  // the steps whose queries come before all of this consumer's keys
#pragma unroll 1
      for (int left = own * heads.sharing; left > 0; --left, ++now) now.wait_full(), release(now);
    };
    const int steps = job.steps(args) - own * heads.sharing;
    const uint32_t stats_at = args.sparse() ? own * kStatsBytes : 0;
    Step step = job.first_step(args);
    if (args.ascending) skip(), step.tile += own;
    if (steps > 0) {
      Sums<> d_keys = {};
      Sums<> d_values = {};
      Sums<> scores;
      Sums<> d_weights;

      // The last step's weights and dS lie in the scores' registers, until `let_go` frees them.
      const auto meet_queries = [&](auto let_go) {
        now.wait_full();
        shared.start_with(d_weights, Stat::delta, shared.stats(now) + stats_at);
        start_held_gemm<T, 1, 0>(d_weights, values, Shared::d_outs(now).stage());
        wgmma_wait<1>();
        let_go();
        shared.start_with(scores, Stat::shift, shared.stats(now) + stats_at);
        start_held_gemm<T, 1, 0>(scores, keys, now.stage());
      };
      const auto iterate = [&](auto more) {
        Rounded weights;
        Rounded d_scores;
        pin(d_weights);
        audience.weigh<T>(weights, scores, heads.exponent_scale, step.tile);
        differentiate<T>(d_scores, weights, d_weights);
        stage_tile(handed.stage(), d_scores);
        const Shared::Queries done = now;
        ++now;
        start_pv_gemm<T>(d_values, weights, Shared::d_outs(done).stage());
        arrive_once(handed.full());
        ++handed;
        start_pv_gemm<T>(d_keys, d_scores, done.stage());
        const auto let_go = [&] { pin(weights), pin(d_scores); };
        if constexpr (more) {
          meet_queries(let_go);
        } else {
          wgmma_wait<0>(), let_go();
        }
        release(done);
        step = KeyJob::after(step, args);
        handed.wait_empty();
        wgmma_wait<0>();
      };

      pin(d_keys);
      pin(d_values);
      meet_queries([] {});
      handed.wait_empty();
      wgmma_wait<0>();
#pragma unroll 1
      for (int left = steps - 1; left > 0; --left) iterate(std::true_type{});
      iterate(std::false_type{});
      pin(d_keys);
      pin(d_values);

      // The results pass through the next two stages for dS.
      stage_result<T>(handed.stage(), d_keys, heads.scale, heads.scale);
      (handed + 1).wait_empty();
      stage_result<T>((handed + 1).stage(), d_values, 1, 1);
      sync_warpgroup();
      const int head = warp < 2 ? heads.key_head(job.head) : heads.value_head(job.head);
      writer.write((handed + warp / 2).stage(), warp % 2, {(job.first_tile + own) * kTile, head, 0});
      sync_warpgroup();
    }
    if (!args.ascending) skip();
  }
}

// Its sums are transposed, dQ^T = K^T dS^T, since only a product's left side can be in registers.
template <class T>
__device__ void sum_queries(Shared shared, const BackwardArguments& args) {
  const HeadShape& heads = args.heads;
  const int warp = uniform_warp() % kWarpsAGroup;
  Shared::Scores first = shared.scores(0);  // from the consumer that has the first tile of keys
  Shared::Scores second = shared.scores(1);
  ResultWriter<DType::e5m2> writer(args.d_qkv, heads);
  for (KeyJob job; (job = shared.await_job()).end_tile > 0; ++shared.jobs) {
    Rounded first_keys;
    Rounded second_keys;
    shared.job_keys().wait_full();
    load_tile<true>(first_keys, shared.keys(0));
    load_tile<true>(second_keys, shared.keys(1));
    release_keys(shared);
    Shared::Dq held = shared.dq;
    bool holds = false;
    Corner corner{};
    job.for_each_step(args, [&](Step step, int left) {
      const bool both = step.tile > job.first_tile;
      Sums<> sums;
      first.wait_full();
      if (both) second.wait_full();
      publish_stores();  // the consumers', which then need not wait for that
      start_held_gemm<T, 0, 1>(sums, first_keys, first.stage());
      if (both) start_held_gemm<T, 1, 1>(sums, second_keys, second.stage());
      const DqShare share = Shared::share_of(job, step, 0, args);
      wgmma_wait<0>();
      pin(sums);
      release(first);
      ++first;
      if (both) release(second), ++second;

      const Shared::Dq dq = shared.dq;
      ++shared.dq;
      if (!share.last) {
        dq.contribute(sums, 0);
        dq.hand_over();
      } else {
        dq.finish(sums, 0, share);
        stage_result<T, true>(dq.stage(), sums, heads.scale, heads.scale);

        // Two tiles are written at a time, which gives every warp a subtile. It holds that subtile's stage until then.
        const int side = left % 2;
        if (warp / 2 == side) held = dq, holds = true, corner = {step.tile * kTile, job.query_head(step, args), 0};
        if (warp / 2 != side) dq.hand_over();
        if (side == 1) {
          sync_warpgroup();
          if (holds) {
            writer.write(held.stage(), warp % 2, corner);
            held.hand_over();
          }
        }
      }
    });
    const Shared::Scores was_first = first;
    first = second, second = was_first;
  }
}

}  // namespace lmsmith::cuda::hopper::narrow
