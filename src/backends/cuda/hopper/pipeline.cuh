// A pipeline of stages in shared memory, which producers fill and consumers empty. Each keeps its own position in it.
#pragma once

#include "backends/cuda/hopper/ptx.cuh"

namespace lmsmith::cuda::hopper {

template <int kStageCount, int kBytesAStage>
struct Pipeline {
  static constexpr int kStages = kStageCount;
  static constexpr int kStageBytes = kBytesAStage;
  static constexpr int kBytes = kStages * kStageBytes;
  static constexpr int kBarrierBytes = 2 * kStages * 8;

  uint32_t stages, barriers;
  uint32_t count = 0;  // of the stages passed so far

  // By one thread, with the arrivals that fill a stage and those that empty it.
  __device__ void init(int producers, int consumers) const {
    for (int i = 0; i < kStages; ++i) {
      (*this + i).full().init(producers);
      (*this + i).empty().init(consumers);
    }
    publish_barriers();
  }

  __device__ Pipeline operator+(int steps) const { return {stages, barriers, count + steps}; }
  __device__ Pipeline operator-(int steps) const { return *this + -steps; }
  __device__ void operator++() { ++count; }

  __device__ uint32_t stage() const { return stages + count % kStages * kStageBytes; }
  __device__ Barrier full() const { return {barriers + count % kStages * 8}; }
  __device__ Barrier empty() const { return {full().address + kStages * 8}; }
  __device__ void wait_full() const { full().wait(count / kStages % 2); }
  __device__ void wait_empty() const { empty().wait(count / kStages % 2 ^ 1); }
};

}  // namespace lmsmith::cuda::hopper
