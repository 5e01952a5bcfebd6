// What the three attention kernels share: 64 x 64 tiles, their products, and the stream that brings them.
//
// A warpgroup owns 64 rows of one head and meets the other side 64 rows at a time. It simply alternates between
// products and softmax arithmetic: several warpgroups are resident, and one's products fill another's gaps.
#pragma once

#include "backends/cuda/hopper/piece.cuh"
#include "ops/sparse_attention.h"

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

// A ring of stages of two tiles each. One thread refills a stage one turn after its use, so that it seldom waits.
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
    if (feeds_ && elected()) {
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
    if (feeds_ && turn > 0 && turn - 1 + kStages < turns_ && elected()) {
      emptied(turn - 1).wait(parity(turn - 1));
      fetch(turn - 1 + kStages);
    }
    __syncwarp();
  }

  // In place of `refill` and `release`, where every thread reads a stage itself and so must be waited for.
  template <class Fetch>
  __device__ void refill_together(int turn, Fetch fetch) const {
    __syncthreads();
    if (feeds_ && turn > 0 && turn - 1 + kStages < turns_ && elected()) fetch(turn - 1 + kStages);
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
  bool feeds_ = uniform_warp() == 0;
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

// A block of two warpgroups that own neighbouring tiles of queries and share each tile of keys and values. Where a
// sequence has an odd number of tiles, the last warpgroup works on whatever lies there and writes nothing.
struct QueryBlock : Assignment {
  static constexpr int kTeams = 2;
  int team, first_tile, turns, own_tile, first_row, key_col, value_col;

  __device__ explicit QueryBlock(const AttentionShape& shape)
      : Assignment(shape.sequences, shape.queries),
        team(uniform_warp() / 4),
        first_tile((ranks - 1 - rank) * kTeams),
        turns(min(first_tile + kTeams, shape.length / kTile)),
        own_tile(min(first_tile + team, turns - 1)),
        first_row(sequence * shape.length),
        key_col(shape.key_col(head)),
        value_col(key_col + shape.keys * kTile) {}

  template <class AttentionOp>
  static dim3 count_for(const AttentionOp& op) {
    return dim3(op.sequences() * op.heads.queries * ceil_div(op.length, kTeams * kTile));
  }

  __device__ bool writes() const { return first_tile + team < turns; }
  __device__ int own_row() const { return first_row + own_tile * kTile; }
  __device__ int64_t tile_index(const AttentionShape& shape) const {
    return (int64_t{sequence} * shape.queries + head) * (shape.length / kTile) + own_tile;
  }

  __device__ void fetch_own(uint32_t to, const CUtensorMap& map, Barrier arrived) const {
    for (int i = 0; i < kTeams; ++i)
      load_box(to + i * kTileBytes, map, head * kTile, first_row + (first_tile + i) * kTile, arrived);
  }

  // Turn 0 also waits for `own_bytes`.
  template <class Stream>
  __device__ void fetch_turn(const Stream& stream, const CUtensorMap& map, int turn, int own_bytes) const {
    stream.filled(turn).arrive_expecting(2 * kTileBytes + (turn == 0 ? own_bytes : 0));
    load_box(stream.tile(turn, 0), map, key_col, first_row + turn * kTile, stream.filled(turn));
    load_box(stream.tile(turn, 1), map, value_col, first_row + turn * kTile, stream.filled(turn));
  }
};

// The tiles of keys that each of a lane's two queries attends to: all, if there are no choices.
class Chosen {
 public:
  __device__ Chosen(const sparse::Choice* choices, int64_t tile_index) {
    static_assert(sparse::kChunk == kTile && kHopperMostMaskedTiles == 32);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bits_[half] = choices == nullptr ? ~0U : 0;
      if (choices == nullptr) continue;
      const sparse::Choice choice = choices[tile_index * kTile + tile_row(half)];
#pragma unroll
      for (const int32_t chunk : choice.chunk) bits_[half] |= chunk < 0 ? 0 : 1U << chunk;
    }
  }

  __device__ bool has(int half, int tile) const { return (bits_[half] >> (tile & 31) & 1) != 0; }

 private:
  uint32_t bits_[2];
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

// By a whole QueryBlock, once its products have ended; `room` has two tiles.
template <DType kFp8Type>
__device__ void write_queries(const Destination& to, const QueryBlock& block, uint32_t room, const Sums& sums,
                              float upper_factor, float lower_factor) {
  room += block.team * kTileBytes;
  __syncthreads();
  stage_result(room, sums, upper_factor, lower_factor);
  __syncthreads();
  const int piece = warp() % 4 - 2 * block.team;  // a warp for each scheduler
  if (!block.writes() || piece < 0 || piece > 1) return;
  write_piece<kFp8Type>(to, room + piece * kPieceBytes, block.own_row() + piece * kPieceRows, block.head * kTile);
}

template <class... Parameters, class... Arguments>
void launch_tiles(const Context& context, void (*kernel)(Parameters...), const Grid& grid, Arguments... arguments) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes),
        "reserving shared memory");
  launch(context, kernel, grid, arguments...);
}

}  // namespace lmsmith::cuda::hopper
