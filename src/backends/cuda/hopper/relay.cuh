// Sums of tiles that several blocks add to in a fixed order, so that their bits never vary.
//
// The first block stores its part, the next ones add theirs, and the last takes the sum away. Waiting for one's place
// and hearing that a part has landed each take as long as making it, so the warpgroup that makes them sees only a ring
// in shared memory. Each slot has a carrier, a thread that does the waiting and drives the copy engine.
#pragma once

#include "backends/cuda/hopper/attention.cuh"

namespace lmsmith::cuda::hopper {

// One block's share in one sum.
struct Leg {
  float* sum;   // laid out as the warpgroup's registers hold it
  int* landed;  // the parts that it holds so far, from 0
  int place;
  bool last;
};

class Relay : public Ring<3, kTile * kTile * sizeof(float)> {
 public:
  __device__ void init() const { Ring::init(1, kWarpgroup); }

  // By the slot's carrier.
  __device__ void carry(const Leg& leg) const {
    const bool fetches = leg.last && leg.place > 0;
    if (!fetches) filled().arrive();
    if (leg.place > 0) await_count(leg.landed, leg.place);
    if (fetches) {
      filled().arrive_expecting(kSlotBytes);
      load_bytes(slot(), leg.sum, kSlotBytes, filled());
    }
    (*this + kSlots).await_emptied();
    if (leg.last) return;
    if (leg.place == 0) store_bytes(leg.sum, slot(), kSlotBytes);
    if (leg.place > 0) add_floats(leg.sum, slot(), kSlotBytes);
    await_stores();
    publish_count(leg.landed, leg.place + 1);
  }

  // The rest is by the warpgroup, which must `release` the slot after either. This is for every leg but the last.
  __device__ void pass_on(const Sums& part) const {
    await_filled();
#pragma unroll
    for (int i = 0; i < 32; i += 4) store_shared(quad(i), float4{part[i], part[i + 1], part[i + 2], part[i + 3]});
  }

  // Turns the last part into the whole sum. The slot is then free for any use.
  __device__ void finish(Sums& part, const Leg& leg) const {
    await_filled();
    if (leg.place == 0) return;
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const auto before = load_shared<float4>(quad(i));
      part[i] += before.x, part[i + 1] += before.y, part[i + 2] += before.z, part[i + 3] += before.w;
    }
    discard_line(leg.sum + threadIdx.x % kWarpgroup * 32);
    sync_warpgroup();
  }

  __device__ void release() const {
    publish_stores();
    emptied().arrive();
  }

 private:
  __device__ uint32_t quad(int i) const { return slot() + (i * kWarpgroup + threadIdx.x % kWarpgroup * 4) * 4; }
};

}  // namespace lmsmith::cuda::hopper
