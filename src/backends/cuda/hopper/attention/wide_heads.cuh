// The backward pass for heads of 128 and 256. Each of two consumer warpgroups holds 64 x 128 of dK and of dV, which
// leaves no registers for a third, so each also makes half the channels of dQ.
//
// With heads of 128 each owns a tile of keys. With 256 they own half the channels of the same tile, and both make dS.
#pragma once

#include "backends/cuda/hopper/attention/key_jobs.cuh"

namespace lmsmith::cuda::hopper::wide {

constexpr int kOwnChannels = 128;
constexpr int kBothConsumers = 1 + kConsumers;  // a named barrier

template <class T, int kSize>
__device__ void own_keys(BackwardShared<kSize> shared, int consumer, const BackwardArguments& args) {
  using Shared = BackwardShared<kSize>;
  constexpr int kRounds = Shared::kRounds;
  const HeadShape& heads = args.heads;
  const int own_tile = Shared::kKeyTiles == kConsumers ? consumer : 0;
  const int own_channel = Shared::kKeyTiles == kConsumers ? 0 : consumer * kOwnChannels;
  const uint32_t own_boxes = own_channel / kTile * kTileBytes;
  const int warp = uniform_warp() % kWarpsAGroup;
  auto& now = shared.queries;

  for (KeyJob job; (job = shared.await_job()).end_tile > 0; ++shared.jobs) {
    const Audience audience(args.mask, job.first_tile + own_tile);
    Step step = job.first_step(args);
    Sums<kOwnChannels> d_keys = {};
    Sums<kOwnChannels> d_values = {};
    Rounded weights;

    const auto start_scores = [&](Sums<>& scores) {
      shared.start_with(scores, Stat::shift, shared.stats(now));
      start_qk_gemm<T, kSize, 1>(scores, shared.keys(own_tile), now.stage());
    };
    const auto weigh = [&](Sums<>& scores, int tile) {
      audience.weigh<T>(weights, scores, heads.exponent_scale, tile);
    };
    const auto start_dq = [&](Sums<>& sums, uint32_t count, int round) {
      const uint32_t box = (consumer * kRounds + round) * kTileBytes;
      start_dq_gemm<T, 0>(sums, shared.scores(0, count).stage(), shared.keys(0) + box);
      if constexpr (Shared::kKeyTiles == 2)
        start_dq_gemm<T, 1>(sums, shared.scores(1, count).stage(), shared.keys(1) + box);
      wgmma_commit();
    };
    const auto finish_dq = [&](Sums<>& sums, const DqShare& share, int round) {
      const auto& dq = shared.dq;
      dq.finish(sums, consumer, share);
      stage_result<T>(dq.box(consumer), sums, heads.scale, heads.scale);
      sync_warpgroup();
      if (warp / 2 == consumer) {  // a warp for each scheduler
        ResultWriter<DType::e5m2>(args.d_qkv, heads)
            .write(dq.box(consumer), warp % 2,
                   {step.tile * kTile, job.query_head(step, args), (consumer * kRounds + round) * kTile});
      }
    };
    const auto hand_over_dq = [&] {
      shared.dq.hand_over();
      ++shared.dq;
    };
    const auto deliver_dq = [&](Sums<>& sums, int round) {
      pin(sums);
      const DqShare share = Shared::share_of(job, step, round, args);
      if (share.last) {
        finish_dq(sums, share, round);
      } else {
        shared.dq.contribute(sums, consumer);
      }
      hand_over_dq();
    };

    // From a step's weights to dV, dS and dK. `meanwhile` runs under the first two products. A stage of dS needs no
    // release: the other consumer has read it by the time that it fills the next.
    const auto meet_queries = [&](bool more, auto meanwhile) {
      const auto d_outs = Shared::d_outs(now);
      Sums<> d_weights;
      d_outs.wait_full();
      shared.start_with(d_weights, Stat::delta, shared.stats(now));
      start_qk_gemm<T, kSize, 1>(d_weights, shared.values(own_tile), d_outs.stage());
      start_pv_gemm<T>(d_values, weights, d_outs.stage() + own_boxes);
      meanwhile();
      wgmma_wait<1>();
      Rounded d_scores;
      pin(d_weights);
      differentiate<T>(d_scores, weights, d_weights);
      start_pv_gemm<T>(d_keys, d_scores, now.stage() + own_boxes);
      stage_tile(shared.scores(consumer, now.count).stage(), d_scores);
      publish_stores();
      arrive_once(shared.scores(0, now.count).full());
      wgmma_wait<1>();
      pin(weights);
      release(d_outs);
      if (more) (now + 1).wait_full();
      wgmma_wait<0>();
      pin(d_scores);
      release(now);
      ++now;
    };

    // Each piece of arithmetic runs under a product: the next weights under dQ, and dQ's delivery under the next dV.
    const auto iterate = [&](auto more, int left) {
      const uint32_t count = now.count - 1;
      Sums<> scores;
      Sums<> d_queries;
      if constexpr (more) start_scores(scores);
      shared.scores(0, count).wait_full();
      start_dq(d_queries, count, 0);
      const Step next = KeyJob::after(step, args);
      if constexpr (more) wgmma_wait<1>(), weigh(scores, next.tile);

      if constexpr (more && kRounds == 1) {
        const DqShare share = Shared::share_of(job, step, 0, args);
        if (share.last) {
          wgmma_wait<0>();
          pin(d_queries);
          finish_dq(d_queries, share, 0);
          clear(d_queries);  // or the compiler would keep the old values in registers all the while
        }
        const auto contribute = [&] {
          wgmma_wait<2>();
          pin(d_queries);
          if (!share.last) shared.dq.contribute(d_queries, consumer);
          hand_over_dq();
        };
        meet_queries(left > 1, contribute);
      } else {
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          if (round > 0) start_dq(d_queries, count, round);
          wgmma_wait<0>();
          if (!more && round == kRounds - 1) release(shared.job_keys());
          deliver_dq(d_queries, round);
        }
        if constexpr (more) meet_queries(left > 1, [] {});
      }
      step = next;
    };

    pin(d_keys);
    pin(d_values);
    Sums<> scores;
    shared.job_keys().wait_full();
    now.wait_full();
    start_scores(scores);
    wgmma_wait<0>();
    weigh(scores, step.tile);
    meet_queries(job.steps(args) > 1, [] {});
#pragma unroll 1
    for (int left = job.steps(args) - 1; left > 0; --left) iterate(std::true_type{}, left);
    iterate(std::false_type{}, 0);
    pin(d_keys);
    pin(d_values);

    // The results pass through the consumer's stages for dS, while the next job's keys arrive.
    const auto write = [&](const Sums<kOwnChannels>& sums, float factor, int head) {
      const uint32_t staging = shared.scores(consumer).stage();
      stage_result<T>(staging, sums, factor, factor);
      sync_warpgroup();
      ResultWriter<DType::e5m2>(args.d_qkv, heads)
          .write(staging, warp, {(job.first_tile + own_tile) * kTile, head, own_channel});
      sync_warpgroup();
    };
    named_barrier_sync(kBothConsumers);
    write(d_keys, heads.scale, heads.key_head(job.head));
    write(d_values, 1, heads.value_head(job.head));
  }
}

}  // namespace lmsmith::cuda::hopper::wide
