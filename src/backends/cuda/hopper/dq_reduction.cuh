// The deterministic reduction of dQ across blocks, ordered by a semaphore for each tile as in FlashAttention-3.
//
// The first block stores its part, the next ones add theirs, and the last takes the sum away. Waiting on the semaphore
// and for TMA each take as long as making a part, so the dQ warpgroup sees only a pipeline in shared memory. Each stage
// has a writer, a thread that does the waiting and drives TMA.
#pragma once

#include "backends/cuda/hopper/attention.cuh"

namespace lmsmith::cuda::hopper {

// One block's share in one sum.
struct DqShare {
  float* sum;   // laid out as the warpgroup's registers hold it
  int* landed;  // the parts that it holds so far, from 0
  int place;
  bool last;
};

class DqReduction : public Pipeline<3, kTile * kTile * sizeof(float)> {
 public:
  __device__ void init() const { Pipeline::init(1, kWarpgroup); }

  // By the stage's writer.
  __device__ void write_back(const DqShare& share) const {
    const bool fetches = share.last && share.place > 0;
    if (!fetches) full().arrive();
    if (share.place > 0) await_count(share.landed, share.place);
    if (fetches) {
      full().arrive_expecting(kStageBytes);
      load_bytes(stage(), share.sum, kStageBytes, full());
    }
    (*this + kStages).wait_empty();
    if (share.last) return;
    if (share.place == 0) store_bytes(share.sum, stage(), kStageBytes);
    if (share.place > 0) add_floats(share.sum, stage(), kStageBytes);
    await_stores();
    publish_count(share.landed, share.place + 1);
  }

  // The rest is by the warpgroup, which must `release` the stage after either. This is for every part but the last.
  __device__ void contribute(const Sums& part) const {
    wait_full();
#pragma unroll
    for (int i = 0; i < 32; i += 4) store_shared(quad(i), float4{part[i], part[i + 1], part[i + 2], part[i + 3]});
  }

  // Makes the last part into the whole sum. The stage is then free for any use.
  __device__ void finish(Sums& part, const DqShare& share) const {
    wait_full();
    if (share.place == 0) return;
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const auto before = load_shared<float4>(quad(i));
      part[i] += before.x, part[i + 1] += before.y, part[i + 2] += before.z, part[i + 3] += before.w;
    }
    discard_line(share.sum + threadIdx.x % kWarpgroup * 32);
    sync_warpgroup();
  }

  __device__ void release() const {
    publish_stores();
    empty().arrive();
  }

 private:
  __device__ uint32_t quad(int i) const { return stage() + (i * kWarpgroup + threadIdx.x % kWarpgroup * 4) * 4; }
};

}  // namespace lmsmith::cuda::hopper
