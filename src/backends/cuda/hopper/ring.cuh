// A ring of slots in shared memory, which some warps fill and others empty. Each side keeps its own place in it.
#pragma once

#include "backends/cuda/hopper/ptx.cuh"

namespace lmsmith::cuda::hopper {

template <int kSlotCount, int kBytesASlot>
struct Ring {
  static constexpr int kSlots = kSlotCount;
  static constexpr int kSlotBytes = kBytesASlot;
  static constexpr int kBytes = kSlots * kSlotBytes;
  static constexpr int kBarrierBytes = 2 * kSlots * 8;

  uint32_t slots, barriers;
  uint32_t count = 0;  // of the slots passed so far

  // By one thread, with the arrivals that fill a slot and those that empty it.
  __device__ void init(int fillers, int emptiers) const {
    for (int i = 0; i < kSlots; ++i) {
      (*this + i).filled().init(fillers);
      (*this + i).emptied().init(emptiers);
    }
    publish_barriers();
  }

  __device__ Ring operator+(int steps) const { return {slots, barriers, count + steps}; }
  __device__ Ring operator-(int steps) const { return *this + -steps; }
  __device__ void operator++() { ++count; }

  __device__ uint32_t slot() const { return slots + count % kSlots * kSlotBytes; }
  __device__ Barrier filled() const { return {barriers + count % kSlots * 8}; }
  __device__ Barrier emptied() const { return {filled().address + kSlots * 8}; }
  __device__ void await_filled() const { filled().wait(count / kSlots % 2); }
  __device__ void await_emptied() const { emptied().wait(count / kSlots % 2 ^ 1); }
};

}  // namespace lmsmith::cuda::hopper
