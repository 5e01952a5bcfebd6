// What the three attention kernels share: 64 x 64 tiles, their products, and the stream that brings them.
//
// A warpgroup owns 64 rows of one head and meets the other side 64 rows at a time. It simply alternates between
// products and softmax arithmetic: several warpgroups are resident, and one's products fill another's gaps.
#pragma once

#include "backends/cuda/hopper/piece.cuh"

namespace lmsmith::cuda::hopper {

constexpr int kTile = kHopperHeadSize;
constexpr int kTileBytes = kTile * kSwizzleBytes;
constexpr float kScoreScale = 0.125F;  // 1 / sqrt(64)
constexpr float kExponentScale = kScoreScale * kLog2E;

// A lane's share of a tile: element i is in row `tile_row(i / 2 % 2)` and column `tile_col(i)`.
using Sums = float[32];
using Rounded = uint32_t[16];  // the same in pairs of bf16, as the left side of a product

__device__ inline int tile_row(int half) { return warp() % 4 * 16 + lane() / 4 + 8 * half; }
__device__ inline int tile_col(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

__device__ inline void round_tile(Rounded& rounded, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < 16; ++i) rounded[i] = round_pair(sums[2 * i], sums[2 * i + 1]);
}

__device__ inline void load_tile(Rounded& tile, const Bf16* corner, int64_t stride) {
#pragma unroll
  for (int i = 0; i < 16; ++i)
    tile[i] = *reinterpret_cast<const uint32_t*>(corner + tile_row(i % 2) * stride + tile_col(2 * i));
}

#define LMSMITH_PRODUCT_64 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" LMSMITH_NAMES_32 "}, "

__device__ inline void product_step(Sums& sums, const uint32_t* a, uint64_t b) {
  asm volatile(LMSMITH_PRODUCT_64 "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : LMSMITH_SUMS_32(sums, 0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

template <int kAdd>
__device__ void product_step(Sums& sums, uint64_t a, uint64_t b) {
  asm volatile(LMSMITH_PRODUCT_64 "%32, %33, %34, 1, 1, 0, 0;" : LMSMITH_SUMS_32(sums, 0) : "l"(a), "l"(b), "n"(kAdd));
}

// Each starts one product, as a group to wait for. This one is sums = own other^T. `own` comes from shared memory
// although it never changes: held in registers across a loop, CUDA 13.0's assembler reuses them for other values.
__device__ inline void start_comparing(Sums& sums, uint32_t own, uint32_t other) {
  begin_products();
  product_step<0>(sums, describe_tile(own), describe_tile(other));
#pragma unroll
  for (int step = 1; step < 4; ++step)
    product_step<1>(sums, describe_tile(own) + 2 * step, describe_tile(other) + 2 * step);
  commit_products();
}

// sums += weights other
__device__ inline void start_mixing(Sums& sums, Rounded& weights, uint32_t other) {
  pin(weights);
  begin_products();
#pragma unroll
  for (int step = 0; step < 4; ++step) product_step(sums, weights + 4 * step, describe_tile(other) + 128 * step);
  commit_products();
}

// A ring of stages of two tiles each. Thread 0 refills a stage one turn after its use, so that it seldom waits.
template <int kStages>
class TileStream {
 public:
  static constexpr int kBytes = kStages * 2 * kTileBytes;
  static constexpr int kBarrierBytes = 2 * kStages * 8;

  __device__ TileStream(uint32_t tiles, uint32_t barriers, int turns)
      : tiles_(tiles), barriers_(barriers), turns_(turns) {}

  __device__ static int stage(int turn) { return static_cast<unsigned>(turn) % kStages; }
  __device__ uint32_t tile(int turn, int which) const { return tiles_ + (2 * stage(turn) + which) * kTileBytes; }
  __device__ Barrier filled(int turn) const { return {barriers_ + stage(turn) * 8}; }

  // `fetch(turn)` starts that turn's copies.
  template <class Fetch>
  __device__ void start(Fetch fetch) const {
    if (threadIdx.x == 0) {
      for (int turn = 0; turn < kStages; ++turn) {
        filled(turn).init(1);
        emptied(turn).init(warps_per_block());
      }
      publish_barriers();
      for (int turn = 0; turn < min(kStages, turns_); ++turn) fetch(turn);
    }
    __syncthreads();
  }

  __device__ void await(int turn) const { filled(turn).wait(parity(turn)); }

  template <class Fetch>
  __device__ void refill(int turn, Fetch fetch) const {
    if (threadIdx.x == 0 && turn > 0 && turn - 1 + kStages < turns_) {
      emptied(turn - 1).wait(parity(turn - 1));
      fetch(turn - 1 + kStages);
    }
    __syncwarp();
  }

  __device__ void release(int turn) const {
    if (lane() == 0) emptied(turn).arrive();
  }

 private:
  __device__ static uint32_t parity(int turn) { return static_cast<unsigned>(turn) / kStages % 2; }
  __device__ Barrier emptied(int turn) const { return {filled(turn).address + kStages * 8}; }

  uint32_t tiles_, barriers_;
  int turns_;
};

struct AttentionShape {
  int sequences, length, queries, keys;

  template <class AttentionOp>
  static AttentionShape of(const AttentionOp& op) {
    return {static_cast<int>(op.sequences()), static_cast<int>(op.length), static_cast<int>(op.heads.queries),
            static_cast<int>(op.heads.keys)};
  }

  __device__ int key_col(int query_head) const { return (queries + query_head / (queries / keys)) * kTile; }
};

// A block's head, and its `rank` among that head's blocks, where the lowest must have the most work. Heads go in
// groups that fit the cache, and within a group the long blocks go first.
struct Assignment {
  int sequence, head, rank, ranks;

  __device__ Assignment(int sequences, int heads) : ranks(static_cast<int>(gridDim.x) / (sequences * heads)) {
    constexpr int kGroup = 48;
    const int first = static_cast<int>(blockIdx.x) / (kGroup * ranks) * kGroup;
    const int within = static_cast<int>(blockIdx.x) - first * ranks;
    const int size = min(kGroup, sequences * heads - first);
    rank = within / size;
    sequence = (first + within % size) / heads;
    head = (first + within % size) % heads;
  }
};

// By a warpgroup, into room that no product reads any longer. Each of a lane's two rows has its own factor.
__device__ inline void stage_result(uint32_t room, const Sums& sums, float upper_factor, float lower_factor) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float factor = i % 2 == 0 ? upper_factor : lower_factor;
      words[i] = round_pair(sums[8 * step + 2 * i] * factor, sums[8 * step + 2 * i + 1] * factor);
    }
    store_matrices(piece_address(room, warp() % 4 * 16 + lane() % 16, 2 * step + lane() / 16), words);
  }
}

// By a warp.
template <DType kFp8Type>
__device__ void write_piece(const Destination& to, uint32_t piece, int row, int col) {
  LaneRows rows;
  read_piece(rows, piece);
  const LaneShare share(to, row, col);
  share.store(to.values, rows);
  share.sum_columns(rows);
  Quantiser quantiser(to.fp8);
  share.quantise<kFp8Type>(rows, quantiser);
  quantiser.report_maximum();
}

template <class... Parameters, class... Arguments>
void launch_tiles(const Context& context, void (*kernel)(Parameters...), const Grid& grid, Arguments... arguments) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes),
        "reserving shared memory");
  launch(context, kernel, grid, arguments...);
}

}  // namespace lmsmith::cuda::hopper
