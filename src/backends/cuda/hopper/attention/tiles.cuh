// What attention's two passes share: tiles, their products, and the order of the work.
//
// In shared memory a head is cut into boxes of 64 channels. TMA fills what a head lacks of its last boxes with zeros.
#pragma once

#include "backends/cuda/hopper/attention/mask.cuh"
#include "backends/cuda/hopper/pipeline.cuh"
#include "backends/cuda/hopper/subtile.cuh"

namespace lmsmith::cuda::hopper {

constexpr int kTile = kHopperAttentionTile;
constexpr int kTileBytes = kTile * kSwizzleBytes;

// A lane's share of 64 rows: element i is in row `tile_row(i / 2 % 2)` and column `lane_col() + col_step(i)`.
template <int kCols = kTile>
using Sums = float[kCols / 2];
using Rounded = uint32_t[kTile / 4];  // the same in pairs of 16 bits, as the left side of a product

__device__ inline int tile_row(int half) { return warp() % 4 * 16 + lane() / 4 + 8 * half; }
__device__ inline int lane_col() { return lane() % 4 * 2; }
__device__ constexpr int col_step(int i) { return i / 4 * 8 + i % 2; }

template <int N>
__device__ void clear(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = 0;
}

// One lane arrives for its warp.
__device__ inline void arrive_once(Barrier barrier) {
  __syncwarp();
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; @one mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                   barrier.address)
               : "memory");
}

template <class Stages>
__device__ void release(const Stages& stage) {
  arrive_once(stage.empty());
}

template <class T>
constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;

template <class T>
__device__ uint32_t round_to(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return kIsBf16<T> ? round_pair(low, high) : reinterpret_cast<const uint32_t&>(pair);
}

template <class T>
__device__ void round_tile(Rounded& rounded, const Sums<>& sums) {
#pragma unroll
  for (int i = 0; i < 16; ++i) rounded[i] = round_to<T>(sums[2 * i], sums[2 * i + 1]);
}

// The half of a WGMMA descriptor that varies. Adding to that half alone spares each instruction a carry and a mask.
struct Operand {
  uint32_t low;

  __device__ static Operand at(uint32_t address, uint32_t box_bytes = 16) {
    return {(box_bytes << 12) + (address >> 4)};
  }
  __device__ uint64_t operator+(int steps) const {
    uint64_t descriptor = 0;
    asm("mov.b64 %0, {%1, %2};"
        : "=l"(descriptor)
        : "r"(low + steps), "r"(static_cast<uint32_t>(wgmma_descriptor(0) >> 32)));
    return descriptor;
  }
};

// NOLINTBEGIN(bugprone-branch-clone): it cannot read PTX
#define LMSMITH_WGMMA(shape, ...)                                                      \
  if constexpr (kIsBf16<T>) {                                                          \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " __VA_ARGS__); \
  } else {                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " __VA_ARGS__);   \
  }

// Sums over the columns of `a`, and those of `b` or `kDown` its rows.
template <class T, int kCols, int kAdd = 1, int kDown = 1>
__device__ void wgmma_step(float* sums, const uint32_t* a, uint64_t b) {
  if constexpr (kCols == 64) {
    LMSMITH_WGMMA("m64n64k16", "{" LMSMITH_NAMES_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;"
                  : LMSMITH_SUMS_32(sums, 0)
                  : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdd), "n"(kDown))
  } else {
    LMSMITH_WGMMA("m64n128k16", "{" LMSMITH_NAMES_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                  : LMSMITH_SUMS_32(sums, 0), LMSMITH_SUMS_32(sums, 32)
                  : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  }
}

// Sums over the columns of both, or `kDown` their rows.
template <class T, int kAdd, int kDown>
__device__ void wgmma_step(Sums<>& sums, uint64_t a, uint64_t b) {
  LMSMITH_WGMMA("m64n64k16", "{" LMSMITH_NAMES_32 "}, %32, %33, %34, 1, 1, %35, %35;"
                : LMSMITH_SUMS_32(sums, 0)
                : "l"(a), "l"(b), "n"(kAdd), "n"(kDown))
}
// NOLINTEND(bugprone-branch-clone)

// Descriptors count 16 bytes. These are the 16 columns or rows that one instruction sums over, and a tile.
constexpr int kColumnStep = 2;
constexpr int kRowStep = 128;
constexpr int kTileStep = kTileBytes / 16;

// Each starts one product, as a group to wait for. This one is sums = own other^T, or with `kAdd` it goes on
// with a product that has been started.
template <class T, int kSize, int kAdd = 0>
__device__ void start_qk_gemm(Sums<>& sums, uint32_t own, uint32_t other) {
  const auto a = Operand::at(own);
  const auto b = Operand::at(other);
  if constexpr (kAdd == 0) wgmma_fence();
  wgmma_step<T, kAdd, 0>(sums, a + 0, b + 0);
#pragma unroll
  for (int step = 1; step < kSize / 16; ++step) {
    const int offset = step / 4 * kTileStep + step % 4 * kColumnStep;
    wgmma_step<T, 1, 0>(sums, a + offset, b + offset);
  }
  wgmma_commit();
}

// With `own` held in registers: sums = own other^T, or `kDown` own other, and with `kAdd` +=.
template <class T, int kAdd, int kDown>
__device__ void start_held_gemm(Sums<>& sums, const Rounded& own, uint32_t other) {
  const auto b = Operand::at(other);
  wgmma_fence();
  wgmma_step<T, kTile, kAdd, kDown>(sums, own, b + 0);
#pragma unroll
  for (int step = 1; step < 4; ++step)
    wgmma_step<T, kTile, 1, kDown>(sums, own + 4 * step, b + step * (kDown == 1 ? kRowStep : kColumnStep));
  wgmma_commit();
}

// sums += weights other
template <class T, int N>
__device__ void start_pv_gemm(float (&sums)[N], Rounded& weights, uint32_t other) {
  constexpr int kCols = N == 32 ? 64 : 128;
  const auto b = Operand::at(other, kTileBytes);
  pin(weights);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int col = 0; col < 2 * N; col += kCols)
      wgmma_step<T, kCols>(sums + col / 2, weights + 4 * step, b + (step * kRowStep + col / kTile * kTileStep));
  }
  wgmma_commit();
}

// sums = scores^T keys, or with `kAdd` +=. It is left to the caller to commit.
template <class T, int kAdd>
__device__ void start_dq_gemm(Sums<>& sums, uint32_t scores, uint32_t keys) {
  const auto a = Operand::at(scores);
  const auto b = Operand::at(keys);
  if constexpr (kAdd == 0) wgmma_fence();
  wgmma_step<T, kAdd, 1>(sums, a + 0, b + 0);
#pragma unroll
  for (int step = 1; step < 4; ++step) wgmma_step<T, 1, 1>(sums, a + step * kRowStep, b + step * kRowStep);
}

// By one thread: a tile's rows of a head, box after box. `kOnce` if no other job reads them.
template <int kSize, bool kOnce = false>
__device__ void load_head(uint32_t to, const CUtensorMap& map, int head, int row, Barrier arrived) {
#pragma unroll
  for (int channel = 0; channel < kSize; channel += kTile, to += kTileBytes)
    (kOnce ? tma_stream_head : tma_load_head)(to, map, channel, head, row, arrived);
}

// Heads are numbered as they lie in a row of `qkv`.
struct HeadShape {
  int queries, keys, size, sharing;
  float scale;           // of the scores
  float exponent_scale;  // the same for powers of 2

  static HeadShape of(const Heads& heads) {
    const float scale = 1 / std::sqrt(static_cast<float>(heads.size));
    return {static_cast<int>(heads.queries),
            static_cast<int>(heads.keys),
            static_cast<int>(heads.size),
            static_cast<int>(heads.queries / heads.keys),
            scale,
            scale * kLog2E};
  }

  __device__ int key_head(int index) const { return queries + index; }
  __device__ int value_head(int index) const { return queries + keys + index; }
};

// Jobs form lines of equally many, such as a head's. Lines go in groups, and a group goes rank by rank.
struct JobOrder {
  int lines, ranks, group;

  struct Place {
    int line, rank;
  };

  LMSMITH_HOST_DEVICE int jobs() const { return lines * ranks; }
  __device__ Place operator[](int index) const {
    const int first = index / (group * ranks) * group;
    const int within = index - first * ranks;
    const int size = min(group, lines - first);
    return {first + within % size, within / size};
  }
};

// Where a lane points for the matrices of 16 columns of its warp's rows, in a tile that may lie transposed.
template <bool kTransposed>
__device__ uint32_t matrices_address(uint32_t tile, int step) {
  return kTransposed ? subtile_address(tile, 16 * step + lane() / 16 * 8 + lane() % 8, warp() % 4 * 2 + lane() / 8 % 2)
                     : subtile_address(tile, warp() % 4 * 16 + lane() % 16, 2 * step + lane() / 16);
}

template <bool kTransposed = false>
__device__ void load_tile(Rounded& tile, uint32_t from) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    auto& words = reinterpret_cast<uint32_t(&)[4]>(tile[4 * step]);
    (kTransposed ? load_transposed_matrices : load_matrices)(words, matrices_address<kTransposed>(from, step));
  }
}

// By a warpgroup, into shared memory that no product reads any longer.
template <bool kTransposed = false>
__device__ void stage_tile(uint32_t staging, const Rounded& tile) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const auto& words = reinterpret_cast<const uint32_t(&)[4]>(tile[4 * step]);
    (kTransposed ? store_transposed_matrices : store_matrices)(matrices_address<kTransposed>(staging, step), words);
  }
}

// Box after box. Each of a lane's two rows has its own factor.
template <class T, bool kTransposed = false, int N>
__device__ void stage_result(uint32_t staging, const float (&sums)[N], float upper_factor, float lower_factor) {
#pragma unroll
  for (int box = 0; box < N / 32; ++box) {
    Rounded tile;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float factor = i % 2 == 0 ? upper_factor : lower_factor;
      tile[i] = round_to<T>(sums[32 * box + 2 * i] * factor, sums[32 * box + 2 * i + 1] * factor);
    }
    stage_tile<kTransposed>(staging + box * kTileBytes, tile);
  }
}

// Where staged boxes belong in a result.
struct Corner {
  int row, head, channel;
};

// Writes staged boxes, a warp at a time, and reports their FP8 maximum when it ends. Only bf16 has byproducts.
template <DType kFp8Type>
class ResultWriter {
 public:
  __device__ ResultWriter(const Destination& to, const HeadShape& heads) : to_(to), heads_(heads), quantiser_(to.fp8) {}

  // Each box has two subtiles.
  __device__ void write(uint32_t staging, int subtile, Corner corner) {
    LaneRows rows;
    read_subtile(rows, staging + subtile * kSubtileBytes);
    const int channel = corner.channel + subtile / 2 * kTile;
    const bool pads = channel + lane() % 8 * kPack >= heads_.size;
    const LaneShare share(to_, corner.row + subtile % 2 * kSubtileRows,
                          pads ? to_.cols : corner.head * heads_.size + channel);
    if (to_.values != nullptr) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        store_streaming(to_.values + share.element(i), reinterpret_cast<const uint32_t*>(&rows[i]), share.has(i));
    }
    share.sum_columns(rows);
    share.quantise<kFp8Type>(rows, quantiser_);
    __syncwarp();
  }

  __device__ ~ResultWriter() { quantiser_.report_maximum(); }

 private:
  const Destination& to_;
  const HeadShape& heads_;
  Quantiser quantiser_;
};

// Calls body(T{}, the size that the heads are padded to as a constant).
template <class AttentionOp, class Body>
void with_type_and_size(const AttentionOp& op, Body body) {
  const auto with_size = [&](auto zero) {
    if (hopper_head_size(op.heads) == 64) return body(zero, std::integral_constant<int, 64>{});
    if (hopper_head_size(op.heads) == 128) return body(zero, std::integral_constant<int, 128>{});
    body(zero, std::integral_constant<int, 256>{});
  };
  op.qkv.dtype == DType::bf16 ? with_size(Bf16{}) : with_size(__half{});
}

template <class... Parameters, class... Arguments>
void launch_tiles(const Context& context, void (*kernel)(Parameters...), const Grid& grid, Arguments... arguments) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes),
        "reserving shared memory");
  launch(context, kernel, grid, arguments...);
}

}  // namespace lmsmith::cuda::hopper
