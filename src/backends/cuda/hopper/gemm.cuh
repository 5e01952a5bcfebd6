// A persistent, warp-specialised GEMM with CUTLASS's ping-pong schedule, which hides the epilogue.
//
// At k = 768 an activation takes a third as long as the mainloop, and libraries run one after the other. Here two
// consumer warpgroups take 128 x 192 tiles alternately: one runs its WGMMA mainloop while the other runs its epilogue.
// A producer warp fills the pipeline by TMA. A cluster's two blocks share their columns, and each multicasts half of B.
// An adapter's thin product is one more stage of the same sum. Where a row is not whole tiles, its last one or two can
// be short, with 128 columns, which takes 0.7 of the time. One of 64 would take as long, waiting for its loads.
//
// Each consumer thread has an Epilogue:
//   static constexpr bool kDealt;    the accumulators are in the order that FP8 results need: see Fragments
//   static constexpr bool kGated;    each 64 columns are 32 from the first half of B and 32 from its second
//   Epilogue(const Arguments&, uint32_t staging);
//   void begin(const WarpPlace&);    as a tile's mainloop starts
//   void finish(const WarpPlace&, const Accumulators&);
//   void end();                      after the last tile
#pragma once

#include "backends/cuda/hopper/pipeline.cuh"
#include "backends/cuda/hopper/tile_writer.cuh"

namespace lmsmith::cuda::hopper {

enum class Inputs : uint8_t {
  bf16,         // B is stored [n, k]
  bf16_by_row,  // B is stored [k, n]
  e4m3,
  e5m2,  // A; B is e4m3
};

constexpr int kTileCols = kHopperTileCols;
constexpr int kSubtiles = kTileCols / kSubtileCols;
constexpr int kTileBytesA = kTileRows * kSwizzleBytes;
constexpr int kTileBytesB = kTileCols * kSwizzleBytes;
using Stages = Pipeline<4, kTileBytesA + kTileBytesB>;
constexpr int kGemmSharedBytes = 1024 + Stages::kBytes + 2 * kStagingBytes + Stages::kBarrierBytes;

enum class TileOrder : uint8_t {
  in_bands,  // down a band of rows and then across, so that the band stays in the cache
  by_rows,   // the tiles of the same rows are computed at the same time, and so may wait for one another
};

struct Tile {
  int row, col;
  int across;  // its number in the row
};

struct GemmShape {
  int m, n, k;
  int band;    // its height in pairs of tiles
  int thin_k;  // 0 without a thin product

  LMSMITH_HOST_DEVICE int pairs_down() const { return (m + 2 * kTileRows - 1) / (2 * kTileRows); }
  LMSMITH_HOST_DEVICE int tiles_across() const { return (n + kTileCols - 1) / kTileCols; }
  __device__ int depth(int stage) const { return (k + stage - 1) / stage * stage + thin_k; }
  LMSMITH_HOST_DEVICE int jobs() const { return pairs_down() * tiles_across(); }

  __device__ int short_tiles() const { return tiles_across() * kSubtiles - n / kSubtileCols; }
  __device__ bool is_short(int across) const { return across >= tiles_across() - short_tiles(); }

  // This block's tile. By rows, clusters have the short tiles in turn.
  template <bool kFitted>
  __device__ Tile tile(int job) const {
    const int top = job / (band * tiles_across()) * band;
    const int height = min(band, pairs_down() - top);
    const int within = job - top * tiles_across();
    int across = within / height;
    if (kFitted && band == 1)
      across = (across + job / static_cast<int>(gridDim.x / 2) * short_tiles()) % tiles_across();
    const int short_before = kFitted && is_short(across - 1) ? 1 : 0;
    return {(2 * (top + within % height) + static_cast<int>(blockIdx.x % 2)) * kTileRows,
            across * kTileCols - short_before * kSubtileCols, across};
  }
};

struct FactorMaps {
  CUtensorMap a, b;
};

// A warp's 32 rows of a tile.
struct WarpPlace : Tile {
  const GemmShape& shape;
  int end_col;   // the tile has none from here on
  bool in_turn;  // by rows: other clusters have these columns before and after
};

struct Accumulators {
  float sums[2][96] = {};

  // Columns from 16 * `index`.
  __device__ Chunk chunk(int index) const {
    Chunk values;
    values.for_each([&](float& value, int group, int quarter, int e) {
      value = sums[quarter % 2][4 * (2 * index + group) + quarter / 2 * 2 + e];
    });
    return values;
  }
};

// Totals N values over N lanes that lie `kStride` apart, and gives the i-th of those lanes the i-th total. Each
// exchange halves what a lane holds.
template <int kStride, class Add = Sum, class T, int N>
__device__ T scattered_sum(T (&values)[N]) {
#pragma unroll
  for (int half = N / 2; half > 0; half /= 2) {
    const bool upper = (lane() & kStride * half) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const T sent = upper ? values[i] : values[i + half];
      values[i] = Add{}(upper ? values[i + half] : values[i], __shfl_xor_sync(kAllLanes, sent, kStride * half));
    }
  }
  return values[0];
}

// What the sums are multiplied by.
struct ProductScale {
  float scale;
  const Fp8Scale *a, *b;

  static ProductScale of(const Matmul& op) {
    return {op.scale, op.a_scale.data<Fp8Scale>(), op.b_scale.data<Fp8Scale>()};
  }
  __device__ float value() const { return a == nullptr ? scale : scale * a->unit * b->unit; }
};

// A tile's biases, spread over the warp.
class Biases {
 public:
  __device__ void load(const Bf16* bias, const WarpPlace& place, uint32_t otherwise = 0) {
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const int col = place.col + subtile * kSubtileCols + 2 * lane();
      const bool present = bias != nullptr && col < place.end_col && place.row < place.shape.m;
      pairs_[subtile] = present ? *reinterpret_cast<const uint32_t*>(bias + col) : otherwise;
    }
  }

  __device__ uint32_t of_subtile(int subtile) const { return pairs_[subtile]; }

  // This lane's, in a group of eight columns.
  template <bool kDealt>
  __device__ float2 pair(int group) const {
    return widen_pair(__shfl_sync(kAllLanes, pairs_[group / 8], Fragments<kDealt>::col(group % 8) / 2));
  }

  // scale * sums + bias
  template <bool kDealt>
  __device__ Chunk added(const Accumulators& sums, int index, float scale) const {
    const float2 bias[] = {pair<kDealt>(2 * index), pair<kDealt>(2 * index + 1)};
    Chunk values = sums.chunk(index);
    values.for_each([&](float& value, int group, int /*quarter*/, int e) {
      value = fmaf(value, scale, e == 0 ? bias[group].x : bias[group].y);
    });
    return values;
  }

 private:
  uint32_t pairs_[kSubtiles];
};

LMSMITH_HOST_DEVICE constexpr int stage_depth(Inputs inputs) { return inputs >= Inputs::e4m3 ? 128 : 64; }

#define LMSMITH_WGMMA_ROWS(instruction, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64" instruction ";" : __VA_ARGS__ : "l"(a), "l"(b), "n"(kAdds ? 1 : 0))
#define LMSMITH_WGMMA_TILE(inputs, types, flags)                                                                \
  if constexpr (kInputs == Inputs::inputs && kShort)                                                            \
    LMSMITH_WGMMA_ROWS("n128" types " {" LMSMITH_NAMES_64 "}, %64, %65, %66, " flags, LMSMITH_SUMS_32(sums, 0), \
                       LMSMITH_SUMS_32(sums, 32));                                                              \
  if constexpr (kInputs == Inputs::inputs && !kShort)                                                           \
  LMSMITH_WGMMA_ROWS("n192" types " {" LMSMITH_NAMES_96 "}, %96, %97, %98, " flags, LMSMITH_SUMS_32(sums, 0),   \
                     LMSMITH_SUMS_32(sums, 32), LMSMITH_SUMS_32(sums, 64))

template <Inputs kInputs, bool kShort, bool kAdds = true>
__device__ void wgmma(float (&sums)[96], uint64_t a, uint64_t b) {
  LMSMITH_WGMMA_TILE(bf16, "k16.f32.bf16.bf16", "1, 1, 0, 0");
  LMSMITH_WGMMA_TILE(bf16_by_row, "k16.f32.bf16.bf16", "1, 1, 0, 1");
  LMSMITH_WGMMA_TILE(e4m3, "k32.f32.e4m3.e4m3", "1, 1");
  LMSMITH_WGMMA_TILE(e5m2, "k32.f32.e5m2.e4m3", "1, 1");
}

// Each block loads one box of B, or else one for each subtile.
LMSMITH_HOST_DEVICE constexpr bool loads_by_subtile(Inputs inputs, bool gated, bool fitted) {
  return inputs == Inputs::bf16_by_row || gated || fitted;
}

// By a whole warp, which keeps it all in uniform registers: a stage is refilled only just in time.
template <Inputs kInputs, bool kDealt, bool kGated, bool kFitted>
__device__ void produce(Stages pipeline, const FactorMaps& large, const FactorMaps& thin, const GemmShape& shape) {
  constexpr auto kLoad = kDealt ? tma_load_dealt : tma_load;
  constexpr auto kMulticast = kDealt ? tma_multicast_dealt : tma_multicast;
  const int half = static_cast<int>(blockIdx.x % 2);
  for (int job = static_cast<int>(blockIdx.x / 2); job < shape.jobs(); job += static_cast<int>(gridDim.x / 2)) {
    Tile tile = shape.tile<kFitted>(job);
    tile = {uniform(tile.row), uniform(tile.col), uniform(tile.across)};
    const int subtiles = kFitted && shape.is_short(tile.across) ? kSubtiles - 1 : kSubtiles;
#pragma unroll 1
    for (int done = 0; done < shape.depth(stage_depth(kInputs)); done += stage_depth(kInputs), ++pipeline) {
      const auto& [a, b] = done < shape.k ? large : thin;
      const int k = done < shape.k ? done : (done - shape.k) / stage_depth(kInputs) * stage_depth(kInputs);
      const uint32_t b_tile = pipeline.stage() + kTileBytesA;
      pipeline.wait_empty();
      if (!elected()) continue;
      pipeline.full().arrive_expecting(kTileBytesA + subtiles * (kTileBytesB / kSubtiles));
      kLoad(pipeline.stage(), a, k, tile.row, pipeline.full());
      if constexpr (loads_by_subtile(kInputs, kGated, kFitted)) {
#pragma unroll
        for (int box = 0; box < kSubtiles; ++box) {
          if (box == subtiles) break;
          const uint32_t to = b_tile + (2 * box + half) * 32 * kSwizzleBytes;
          const int col = tile.col + box * kSubtileCols;
          if constexpr (kInputs == Inputs::bf16_by_row) {
            kMulticast(to, b, col, k + 32 * half, pipeline.full());
          } else {
            kMulticast(to, b, k, kGated ? (half * shape.n + tile.col) / 2 + 32 * box : col + 32 * half,
                       pipeline.full());
          }
        }
      } else {
        kMulticast(b_tile + half * kTileBytesB / 2, b, k, tile.col + half * kTileCols / 2, pipeline.full());
      }
    }
  }
}

// The two 64-row products take alternate groups of eight rows, which leaves each warp with 32 rows in a run.
template <Inputs kInputs, bool kShort, bool kFirst>
__device__ void mainloop_stage(float (&sums)[2][96], const Stages& pipeline) {
  constexpr bool kByRow = kInputs == Inputs::bf16_by_row;
  const uint64_t a = wgmma_descriptor(pipeline.stage(), 2048);
  const uint64_t b = wgmma_descriptor(pipeline.stage() + kTileBytesA, 1024, kByRow ? 64 * kSwizzleBytes : 16);
  wgmma_fence();
  wgmma<kInputs, kShort, !kFirst>(sums[0], a, b);
  wgmma<kInputs, kShort, !kFirst>(sums[1], a + 64, b);
#pragma unroll
  for (int step = 1; step < 4; ++step) {  // descriptors count 16 bytes
    wgmma<kInputs, kShort>(sums[0], a + 2 * step, b + (kByRow ? 128 : 2) * step);
    wgmma<kInputs, kShort>(sums[1], a + 2 * step + 64, b + (kByRow ? 128 : 2) * step);
  }
  wgmma_commit();
}

template <Inputs kInputs, class Epilogue, bool kFitted>
__device__ void consume(Stages pipeline, int warp, const GemmShape& shape,
                        const typename Epilogue::Arguments& arguments) {
  // In FP8 an epilogue outlasts the other consumer's mainloop, so the tensor cores are waiting already.
  constexpr bool kBeginsLate = kInputs >= Inputs::e4m3;
  const int consumer = warp / 4;
  const int pairs = static_cast<int>(gridDim.x / 2);
  const int k_tiles = (shape.depth(stage_depth(kInputs)) + stage_depth(kInputs) - 1) / stage_depth(kInputs);
  const auto release_previous = [&] {
    if (lane() < 2) (pipeline - 1).empty().arrive_in(lane());
  };
  Epilogue epilogue(arguments, pipeline.stages + Stages::kBytes + consumer * kStagingBytes);
  // Each width has an epilogue of its own, since ptxas serialises WGMMAs whose sums later meet.
  const auto make_tile = [&](auto is_short, int job, const Tile& tile) {
    const int end_col = !kFitted ? shape.n : tile.col + (is_short ? kTileCols - kSubtileCols : kTileCols);
    const WarpPlace place{{tile.row + warp % 4 * kSubtileRows, tile.col, tile.across}, shape, end_col, kFitted};
    if constexpr (!kBeginsLate) epilogue.begin(place);
    Accumulators accumulators;
    auto& sums = accumulators.sums;
    if (job >= pairs) named_barrier_sync(1 + consumer);
    pipeline.wait_full();
    mainloop_stage<kInputs, is_short, true>(sums, pipeline);
    ++pipeline;
    if constexpr (kBeginsLate) epilogue.begin(place);
#pragma unroll 1
    for (int k = 1; k < k_tiles; ++k, ++pipeline) {
      pipeline.wait_full();
      mainloop_stage<kInputs, is_short, false>(sums, pipeline);
      wgmma_wait<1>();
      release_previous();
    }
    if (job + pairs < shape.jobs()) named_barrier_arrive(2 - consumer);
    wgmma_wait<0>();
    pin(sums[0]);
    pin(sums[1]);
    release_previous();
    pipeline.count += k_tiles;  // the other consumer's
    epilogue.finish(place, accumulators);
  };
  pipeline.count = consumer * k_tiles;
  for (int job = static_cast<int>(blockIdx.x / 2) + consumer * pairs; job < shape.jobs(); job += 2 * pairs) {
    const Tile tile = shape.tile<kFitted>(job);
    if constexpr (kFitted) {
      if (shape.is_short(tile.across)) {
        make_tile(std::true_type{}, job, tile);
        continue;
      }
    }
    make_tile(std::false_type{}, job, tile);
  }
  epilogue.end();
}

template <Inputs kInputs, class Epilogue, bool kFitted>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(3 * kWarpgroup, 1)
    gemm_kernel(const __grid_constant__ FactorMaps large, const __grid_constant__ FactorMaps thin,
                const __grid_constant__ GemmShape shape,
                const __grid_constant__ typename Epilogue::Arguments arguments) {
  const Stages pipeline{shared_start(), shared_start() + Stages::kBytes + 2 * kStagingBytes};
  if (threadIdx.x == 0) pipeline.init(1, 2 * kWarpsAGroup);  // a consumer's warps, in both blocks
  sync_cluster();
  if (const int warp = uniform_warp(); warp < 4) {
    give_up_registers<24>();
    if (warp == 0) produce<kInputs, Epilogue::kDealt, Epilogue::kGated, kFitted>(pipeline, large, thin, shape);
  } else {
    claim_registers<240>();
    consume<kInputs, Epilogue, kFitted>(pipeline, warp - 4, shape, arguments);
  }
  sync_cluster();  // the other block may still arrive at this one's barriers
}

// B is read from memory once a band, and the cache holds about this much of A meanwhile.
inline int band_for(const Tensor& a) { return 16 * 2 * kTileRows * a.cols * size_of(a.dtype) <= 13 * kMiB ? 16 : 8; }

// `kFitted` is with short tiles.
template <Inputs kInputs, class Epilogue, TileOrder kOrder = TileOrder::in_bands, bool kFitted = false>
void launch_gemm(const Context& context, const Tensor& a, const Tensor& b, const ThinProduct& thin,
                 const typename Epilogue::Arguments& arguments) {
  constexpr bool kByRow = kInputs == Inputs::bf16_by_row;
  static constexpr auto kKernel = gemm_kernel<kInputs, Epilogue, kFitted>;
  static const int resident_pairs = [] {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kGemmSharedBytes),
          "reserving shared memory");
    const cudaLaunchConfig_t config{2, 3 * kWarpgroup, kGemmSharedBytes};
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, kKernel, &config), "sizing a launch");
    return std::max(clusters, 1);
  }();
  const GemmShape shape{static_cast<int>(a.rows), static_cast<int>(kByRow ? b.cols : b.rows), static_cast<int>(a.cols),
                        kOrder == TileOrder::in_bands ? band_for(a) : 1, static_cast<int>(thin.a.cols)};
  const int pairs = resident_pairs - (kOrder == TileOrder::in_bands ? 0 : resident_pairs % shape.tiles_across());
  const int b_rows = loads_by_subtile(kInputs, Epilogue::kGated, kFitted) ? 32 : kTileCols / 2;
  const auto maps_of = [&](const Tensor& left, const Tensor& right) {
    return Epilogue::kDealt ? FactorMaps{dealing_tensor_map(left, kTileRows, 1), dealing_tensor_map(right, b_rows, 2)}
                            : FactorMaps{tensor_map(left, kTileRows), tensor_map(right, b_rows)};
  };
  launch(context, kKernel, {dim3(2 * std::min(pairs, shape.jobs())), 3 * kWarpgroup, kGemmSharedBytes}, maps_of(a, b),
         thin ? maps_of(thin.a, thin.b) : FactorMaps{}, shape, arguments);
}

// With short tiles, if they fit the width. The epilogue must keep within `end_col`, and is compiled three times.
template <Inputs kInputs, class Epilogue, TileOrder kOrder = TileOrder::in_bands>
void launch_fitted_gemm(const Context& context, const Tensor& a, const Tensor& b, const ThinProduct& thin,
                        const typename Epilogue::Arguments& arguments) {
  const bool fitted = takes_short_tiles(kInputs == Inputs::bf16_by_row ? b.cols : b.rows);
  (fitted ? launch_gemm<kInputs, Epilogue, kOrder, true> : launch_gemm<kInputs, Epilogue, kOrder>)(context, a, b, thin,
                                                                                                   arguments);
}

}  // namespace lmsmith::cuda::hopper
