// The deterministic reduction of dQ across blocks, ordered by a semaphore for each tile as in FlashAttention-3.
//
// The first block stores its part, the next ones add theirs, and the last takes the sum away. Waiting on the semaphore
// and for TMA each take as long as making a part, so the warpgroups that make dQ see only a pipeline in shared memory.
// Each stage has a writer, a thread that does the waiting and drives TMA.
#pragma once

#include "backends/cuda/hopper/attention/tiles.cuh"

namespace lmsmith::cuda::hopper {

// One block's share in one sum.
struct DqShare {
  float* sum;  // laid out as the warpgroups' registers hold it
  int* turn;   // whose share is next; 0 at first
  int own_turn;
  bool first, last;
};

// A stage has a box for each of `kBoxes` warpgroups. They fill it, and its writer empties it.
template <int kStageCount, int kBoxes>
class DqReduction : public Pipeline<kStageCount, kBoxes * kTile * kTile * sizeof(float)> {
 public:
  static constexpr int kBoxFloats = kTile * kTile;
  static constexpr int kFloats = kBoxes * kBoxFloats;
  static constexpr int kBarrierBytes = 3 * kStageCount * 8;

  __device__ void set_up() const {
    for (int i = 0; i < kStageCount; ++i) Barrier{fetched().address + 8 * i}.init(1);
    this->init(kBoxes * kWarpsAGroup, 1);
  }
  __device__ uint32_t box(int index) const { return this->stage() + index * kBoxFloats * sizeof(float); }

  // By the stage's writer. It frees the stage before it passes the turn on, which takes longest.
  __device__ void write_back(const DqShare& share) const {
    constexpr int kBytes = kFloats * sizeof(float);
    if (!share.first) await_count(share.turn, share.own_turn);
    if (share.last && !share.first) {
      fetched().arrive_expecting(kBytes);
      load_bytes(box(0), share.sum, kBytes, fetched());
    } else {
      fetched().arrive();
    }
    this->wait_full();
    publish_stores();  // the warpgroups', which then need not wait for that
    if (share.last) return this->empty().arrive();
    if (share.first) store_bytes(share.sum, box(0), kBytes);
    if (!share.first) add_floats(share.sum, box(0), kBytes);
    await_store_reads();
    this->empty().arrive();
    await_stores();
    publish_count(share.turn, share.own_turn + 1);
  }

  // The rest is by a warpgroup, each of whose warps then hands the stage over.

  // For every part but the last.
  __device__ void contribute(const Sums<>& part, int index) const {
    this->wait_empty();
#pragma unroll
    for (int i = 0; i < 32; i += 4)
      store_shared(quad(index, i), float4{part[i], part[i + 1], part[i + 2], part[i + 3]});
  }

  // Makes the last part into the whole sum. The box is then free for any use.
  __device__ void finish(Sums<>& part, int index, const DqShare& share) const {
    this->wait_empty();
    fetched().wait(this->count / kStageCount % 2);
    if (share.first) return;
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const auto before = load_shared<float4>(quad(index, i));
      part[i] += before.x, part[i + 1] += before.y, part[i + 2] += before.z, part[i + 3] += before.w;
    }
    discard_line(share.sum + index * kBoxFloats + threadIdx.x % kWarpgroup * 32);
    sync_warpgroup();
  }

  __device__ void hand_over() const { arrive_once(this->full()); }

 private:
  __device__ Barrier fetched() const { return {this->empty().address + kStageCount * 8}; }
  __device__ uint32_t quad(int index, int i) const {
    return box(index) + (i * kWarpgroup + threadIdx.x % kWarpgroup * 4) * 4;
  }
};

}  // namespace lmsmith::cuda::hopper
