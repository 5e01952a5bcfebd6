// Both gradients of the products that widen RWKV's low-rank results, in one pass over the wide gradients.
//
// A block takes 64 ranks of one product, and a share of the tiles of 64 rows. Two warpgroups keep the weight's gradient
// in their registers, and a second kernel adds up the blocks'. A third warpgroup makes the narrow gradient, and takes
// it back through the join. Floor   65,536 x 512 with ranks of 288 in all, at 3 TB/s: 0.13 ms.
#include "backends/cuda/hopper/pipeline.cuh"
#include "backends/cuda/hopper/subtile.cuh"
#include "backends/cuda/rwkv/join_gradient.cuh"
#include "backends/cuda/rwkv/rwkv.h"
#include "backends/cuda_target/rwkv.h"

namespace lmsmith::cuda::hopper {
namespace {

constexpr int kSide = LowRankScratch::kSide;
constexpr int kBoxBytes = kSide * kSwizzleBytes;
constexpr int kMostBoxes = LowRankScratch::kMostCols / kSide;
constexpr int kWeightGroups = 2;  // warpgroups, which take alternate boxes

using WideBoxes = Pipeline<16, kBoxBytes>;
using NarrowBoxes = Pipeline<3, kBoxBytes>;

struct SharedMemory {
  static constexpr int kBytes = 1024 + (kMostBoxes + 1) * kBoxBytes + WideBoxes::kBytes + NarrowBoxes::kBytes +
                                WideBoxes::kBarrierBytes + NarrowBoxes::kBarrierBytes + 8;

  uint32_t weight = shared_start();
  uint32_t staging = weight + kMostBoxes * kBoxBytes;
  WideBoxes wide{staging + kBoxBytes, staging + kBoxBytes + WideBoxes::kBytes + NarrowBoxes::kBytes};
  NarrowBoxes narrow{wide.stages + WideBoxes::kBytes, wide.barriers + WideBoxes::kBarrierBytes};
  Barrier weight_arrived{narrow.barriers + NarrowBoxes::kBarrierBytes};
};

struct Product {
  CUtensorMap weight, narrow, d_wide;
  float* d_weight;
  int first_group, first_rank, ranks;  // among those of all products
  Activation activation;
  bool accumulates;
};

struct Arguments {
  Product products[kMostFolded];
  JoinGradient<Bf16> d_in;
  const int32_t* positions;
  float* partials;
  int rows, cols;
};

// What the blocks of one row of the grid work on.
struct Group {
  __device__ explicit Group(const Arguments& arguments) : args(arguments), product(args.products) {
#pragma unroll
    for (const Product& each : args.products) {
      if (each.ranks > 0 && each.first_group <= static_cast<int>(blockIdx.y)) product = &each;
    }
    rank = (static_cast<int>(blockIdx.y) - product->first_group) * kSide;
  }

  __device__ int boxes() const { return args.cols / kSide; }
  __device__ float* partials(int sharer, int sharers) const {
    return args.partials + (int64_t{blockIdx.y} * sharers + sharer) * args.cols * kSide;
  }

  // Calls body(first row) for this block's tiles.
  template <class Body>
  __device__ void for_each_tile(Body body) const {
#pragma unroll 1
    for (int row = static_cast<int>(blockIdx.x) * kSide; row < args.rows; row += static_cast<int>(gridDim.x) * kSide)
      body(row);
  }

  const Arguments& args;
  const Product* product;
  int rank;  // the first, within the product
};

// sums += a b, or a^T b.
template <bool kTransposed>
__device__ void multiply_boxes(float (&sums)[32], uint32_t a, uint32_t b) {
  pin(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSide / 16; ++step) {  // descriptors count 16 bytes
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" LMSMITH_NAMES_32
                 "}, %32, %33, 1, 1, 1, %34, 1;"
                 : LMSMITH_SUMS_32(sums, 0)
                 : "l"(wgmma_descriptor(a) + (kTransposed ? 128 : 2) * step), "l"(wgmma_descriptor(b) + 128 * step),
                   "n"(kTransposed ? 1 : 0));
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
}

template <class Boxes>
__device__ void release(const Boxes& boxes) {
  __syncwarp();
  if (lane() == 0) boxes.empty().arrive();
}

__device__ void load_boxes(const Group& group, SharedMemory shared) {
  const auto load = [](auto& boxes, const CUtensorMap& map, int col, int row) {
    boxes.wait_empty();
    boxes.full().arrive_expecting(kBoxBytes);
    tma_load(boxes.stage(), map, col, row, boxes.full());
    ++boxes;
  };
  shared.weight_arrived.arrive_expecting(group.boxes() * kBoxBytes);
#pragma unroll 1
  for (int box = 0; box < group.boxes(); ++box)
    tma_load(shared.weight + box * kBoxBytes, group.product->weight, group.rank, box * kSide, shared.weight_arrived);
  group.for_each_tile([&](int row) {
    load(shared.narrow, group.product->narrow, group.rank, row);
#pragma unroll 1
    for (int box = 0; box < group.boxes(); ++box) load(shared.wide, group.product->d_wide, box * kSide, row);
  });
}

__device__ void sum_weight_gradient(const Group& group, SharedMemory shared, int first_box) {
  float sums[kMostBoxes / kWeightGroups][32] = {};
  const auto for_each_box = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kMostBoxes / kWeightGroups; ++i) {
      if (const int box = first_box + i * kWeightGroups; box < group.boxes()) body(sums[i], box);
    }
  };
  group.for_each_tile([&](int /*row*/) {
    shared.narrow.wait_full();
    for_each_box([&](float(&of_box)[32], int box) {
      const WideBoxes wide = shared.wide + box;
      wide.wait_full();
      multiply_boxes<true>(of_box, wide.stage(), shared.narrow.stage());
      release(wide);
    });
    release(shared.narrow);
    ++shared.narrow;
    shared.wide.count += group.boxes();
  });
  float* own = group.partials(static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)) +
               (warp() % kWarpsAGroup * 16 + lane() / 4) * kSide + lane() % 4 * 2;
  for_each_box([&](const float(&of_box)[32], int box) {
#pragma unroll
    for (int i = 0; i < 32; i += 2)
      *reinterpret_cast<float2*>(own + (box * kSide + i % 4 * 4) * kSide + i / 4 * 8) = {of_box[i], of_box[i + 1]};
  });
}

// The sums pass through shared memory, which leaves each lane with eight ranks of four rows.
__device__ void hand_back_narrow_gradient(const Group& group, SharedMemory shared) {
  const Arguments& args = group.args;
  const int first_row = warp() % kWarpsAGroup * 16;
  const int rank = group.rank + lane() % 8 * kPack;
  const auto own_row = [&](int i) { return first_row + 4 * i + lane() / 8; };
  shared.weight_arrived.wait(0);
  group.for_each_tile([&](int top) {
    int positions[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) positions[i] = __ldg(args.positions + min(top + own_row(i), args.rows - 1));
    float sums[32] = {};
#pragma unroll 1
    for (int box = 0; box < group.boxes(); ++box, ++shared.wide) {
      shared.wide.wait_full();
      multiply_boxes<false>(sums, shared.wide.stage(), shared.weight + box * kBoxBytes);
      release(shared.wide);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* x = sums + 8 * i;
      store_matrices(subtile_address(shared.staging, first_row + lane() % 16, 2 * i + lane() / 16),
                     {round_pair(x[0], x[1]), round_pair(x[2], x[3]), round_pair(x[4], x[5]), round_pair(x[6], x[7])});
    }
    __syncwarp();
    shared.narrow.wait_full();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = top + own_row(i);
      const auto own_pack = [&](uint32_t box) { return load_shared(subtile_address(box, own_row(i), lane() % 8)); };
      if (row >= args.rows || rank >= group.product->ranks) continue;
      args.d_in.write(row, group.product->first_rank + rank, row == 0 || positions[i] == 0, group.product->activation,
                      own_pack(shared.narrow.stage()), own_pack(shared.staging));
    }
    release(shared.narrow);
    ++shared.narrow;
  });
}

__global__ void __launch_bounds__((kWeightGroups + 2) * kWarpgroup, 1)
    low_rank_kernel(const __grid_constant__ Arguments arguments) {
  const SharedMemory shared;
  if (threadIdx.x == 0) {
    shared.weight_arrived.init(1);
    shared.wide.init(1, 2 * kWarpsAGroup);
    shared.narrow.init(1, (kWeightGroups + 1) * kWarpsAGroup);
  }
  __syncthreads();
  const Group group(arguments);
  if (const int warp = uniform_warp(); warp < kWarpsAGroup) {
    give_up_registers<40>();
    if (warp == 0 && elected()) load_boxes(group, shared);
  } else if (warp < 2 * kWarpsAGroup) {
    give_up_registers<120>();
    hand_back_narrow_gradient(group, shared);
  } else {
    claim_registers<176>();
    sum_weight_gradient(group, shared, warp / kWarpsAGroup - 2);
  }
}

// A thread takes four ranks of one column.
__global__ void add_partials_kernel(const __grid_constant__ Arguments arguments, int sharers) {
  using Four = Pack<float, 4>;
  const Group group(arguments);
  const int first = 4 * static_cast<int>(thread_index());
  const int rank = group.rank + first % kSide;
  if (first >= arguments.cols * kSide || rank >= group.product->ranks) return;
  float* total = group.product->d_weight + first / kSide * group.product->ranks + rank;
  Four sums = load<4>(total, group.product->accumulates ? 4 : 0);
#pragma unroll 13
  for (int sharer = 0; sharer < sharers; ++sharer) {
    const Four more = *reinterpret_cast<const Four*>(group.partials(sharer, sharers) + first);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] += more[j];
  }
  store(total, sums, 4);
}

void low_rank_backward(const LowRankBackward& op, Context& context) {
  ScratchArena arena(context.scratch);
  const LowRankScratch scratch(arena, context.abilities, op);
  Arguments arguments{{},
                      JoinGradient<Bf16>(op.join),
                      op.join.positions.data<int32_t>(),
                      scratch.partials,
                      static_cast<int>(op.d_wide[0].rows),
                      static_cast<int>(op.d_wide[0].cols)};
  for (int i = 0, group = 0, rank = 0; i < kMostFolded && op.weights[i]; ++i) {
    const auto ranks = static_cast<int>(op.weights[i].cols);
    arguments.products[i] = {tensor_map(op.weights[i], kSide),
                             tensor_map(op.join.out[i], kSide),
                             tensor_map(op.d_wide[i], kSide),
                             op.d_weights[i].tensor.data<float>(),
                             group,
                             rank,
                             ranks,
                             op.join.activations[i],
                             op.d_weights[i].accumulate};
    group += static_cast<int>(ceil_div(ranks, kSide));
    rank += ranks;
  }
  static const cudaError_t reserved =
      cudaFuncSetAttribute(low_rank_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SharedMemory::kBytes);
  check(reserved, "reserving shared memory");
  launch(context, low_rank_kernel,
         {dim3(scratch.sharers, scratch.groups), (kWeightGroups + 2) * kWarpgroup, SharedMemory::kBytes}, arguments);
  launch(context, add_partials_kernel, {dim3(arguments.cols * kSide / 4 / kWarpgroup, scratch.groups), kWarpgroup},
         arguments, static_cast<int>(scratch.sharers));
}

}  // namespace

void add_low_rank_kernels(Kernels& kernels) { kernels.add(low_rank_backward); }

}  // namespace lmsmith::cuda::hopper
