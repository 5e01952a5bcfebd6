// Norms, forward and backward, in the epilogue of the product before them.
//
// A norm needs two sums along each whole row, and a tile has only part of one. So the tiles of the same rows are
// computed at the same time, by neighbouring clusters, and each warp holds its 32 rows in registers while it exchanges
// sums with its peers. While TMA feeds the other consumer a load takes microseconds, so few of them are waited for.
#include "backends/cuda/hopper/gemm.cuh"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/kernels/norm.cuh"
#include "backends/cuda_target/matmul_norm.h"

namespace lmsmith::cuda::hopper {
namespace {

// Two sums for each row of each tile. They start as zero bits, which are never stored, and so need no flag.
struct RowSums {
  uint64_t* of_tiles;

  // Lane i has row i of its warp.
  __device__ float2 total(const WarpPlace& place, float2 own) const {
    constexpr int kAtOnce = 4;
    uint64_t* first = of_tiles + place.row + lane();
    const uint64_t bits = uint64_t{__float_as_uint(own.y)} << 32 | __float_as_uint(own.x == 0 ? -0.0F : own.x);
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(first + place.across * place.shape.m), "l"(bits));
    const int across = place.shape.tiles_across();
    float2 sum{};
#pragma unroll 1
    for (int tile = 0; tile < across;) {
      uint64_t found[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint64_t* from = first + min(tile + i, across - 1) * place.shape.m;
        asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(found[i]) : "l"(from));
      }
      if (__any_sync(kAllLanes, found[0] == 0 || found[1] == 0 || found[2] == 0 || found[3] == 0)) continue;
#pragma unroll
      for (const uint64_t pair : found) {
        if (tile++ < across) sum = {sum.x + __uint_as_float(pair), sum.y + __uint_as_float(pair >> 32)};
      }
    }
    return sum;
  }
};

// In the cache, without waiting. One thread's additions to one place keep their order.
__device__ void add_pair(float* to, float2 pair) {
#if CUDART_VERSION >= 12010
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(pair.x), "f"(pair.y) : "memory");
#else
  atomicAdd(to, pair.x);
  atomicAdd(to + 1, pair.y);
#endif
}

__device__ void order_memory() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

__device__ float2 from_lane(float2 pair, int from) {
  return {__shfl_sync(kAllLanes, pair.x, from), __shfl_sync(kAllLanes, pair.y, from)};
}

// This lane's eight rows of the subtile from `col`, in a matrix that may be absent. Unlike LaneShare's, they are all
// there, so they take one test and one address.
template <class Element, class Body>
__device__ void for_each_row(Element* matrix, const WarpPlace& place, int col, Body body) {
  if (matrix == nullptr || col >= place.end_col) return;
  Element* row = matrix + int64_t{place.row + lane() / 8 * 8} * place.shape.n + (col + lane() % 8 * kPack);
#pragma unroll
  for (int i = 0; i < 8; ++i, row += place.shape.n) body(i, row);
}

__device__ void write_rows(Bf16* matrix, const WarpPlace& place, int col, const LaneRows& rows) {
  for_each_row(matrix, place, col, [&](int i, Bf16* row) { write_pack(row, rows[i]); });
}

// A warp's two subtiles of shared memory, which take turns. Rows and columns come in whole subtiles.
class Subtiles {
 public:
  __device__ explicit Subtiles(uint32_t staging)
      : by_group_(subtile_address(staging + warp() % kWarpsAGroup * 2 * kSubtileBytes, lane(), 0)),
        by_row_(lane_address(staging + warp() % kWarpsAGroup * 2 * kSubtileBytes, 0)) {}

  // Changes nothing, but keeps the compiler from holding every address in a register from one tile to the next.
  __device__ void forget() {
    by_group_ = __shfl_sync(kAllLanes, by_group_, lane());
    by_row_ = __shfl_sync(kAllLanes, by_row_, lane());
  }

  // Zeros, if there is no matrix or no such part of it.
  __device__ void fetch(int turn, const Bf16* matrix, const WarpPlace& place, int subtile) const {
    const int col = place.col + subtile * kSubtileCols;
    __syncwarp();
    if (matrix == nullptr || col >= place.end_col) {
#pragma unroll
      for (int i = 0; i < 8; ++i) store_shared(row_at(turn, i), uint4{});
    }
    for_each_row(matrix, place, col, [&](int i, const Bf16* row) { copy_async(row_at(turn, i), row, true); });
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  template <int kLaterFetches>
  __device__ static void await() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kLaterFetches) : "memory");
    __syncwarp();
  }

  // Eight columns, as the accumulators hold them: a pair of each quarter of the rows.
  __device__ void get(uint32_t (&pairs)[4], int turn, int group) const { load_matrices(pairs, group_at(turn, group)); }
  __device__ void put(const uint32_t (&pairs)[4], int turn, int group) const {
    store_matrices(group_at(turn, group), pairs);
  }
  __device__ void get(LaneRows& rows, int turn) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) rows[i] = load_shared(row_at(turn, i));
  }

 private:
  __device__ uint32_t group_at(int turn, int group) const {
    return (by_group_ ^ group * 16) + turn % 2 * kSubtileBytes;
  }
  __device__ uint32_t row_at(int turn, int i) const {
    return (by_row_ ^ i * 16) + i * kSwizzleBytes + turn % 2 * kSubtileBytes;
  }

  uint32_t by_group_, by_row_;  // this lane's first addresses, in its two views
};

// Into the cache, from where it will be fetched later.
__device__ void prefetch_subtile(const Bf16* matrix, const WarpPlace& place, int subtile) {
  const int col = place.col + subtile * kSubtileCols;
  if (matrix != nullptr && col < place.end_col) prefetch(matrix + int64_t{place.row + lane()} * place.shape.n + col);
}

__device__ float2 pair_of(const Accumulators& sums, int group, int quarter) {
  const float* pair = sums.sums[quarter % 2] + 4 * group + quarter / 2 * 2;
  return {pair[0], pair[1]};
}

struct ForwardArguments {
  ProductScale scale;
  const Bf16 *bias, *residual;
  Bf16* result;
  RowSums sums;
  const Bf16 *gain, *norm_bias;
  float2* statistics;
  Destination to;
  bool centred;
  float share, epsilon;
};

class ForwardEpilogue {
 public:
  using Arguments = ForwardArguments;
  static constexpr bool kDealt = false;
  static constexpr bool kGated = false;

  __device__ ForwardEpilogue(const Arguments& arguments, uint32_t staging)
      : args_(arguments), subtiles_(staging), scale_(arguments.scale.value()), quantiser_(arguments.to.fp8) {}

  __device__ void begin(const WarpPlace& place) {
    if (place.row >= place.shape.m) return;
    biases_.load(args_.bias, place);
    subtiles_.fetch(0, args_.residual, place, 0);
    subtiles_.fetch(1, args_.residual, place, 1);
  }

  __device__ void finish(const WarpPlace& place, const Accumulators& sums) {
    if (place.row >= place.shape.m) return;
    const auto col_of = [&](int subtile) { return place.col + subtile * kSubtileCols; };
    prefetch_subtile(args_.residual, place, 2);
    LaneRows x[kSubtiles];
    Pack<Bf16> gains[kSubtiles];
    Pack<Bf16> biases[kSubtiles];
    Moments moments[8];
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      if (subtile != 1) Subtiles::await<0>();
      add_residual(sums, subtile);
      subtiles_.get(x[subtile], subtile);
      if (subtile == 0) subtiles_.fetch(2, args_.residual, place, 2);
      const int col = min(col_of(subtile), place.shape.n - kSubtileCols) + lane() % 8 * kPack;
      gains[subtile] = read_optional(args_.gain, col, 1.0F);
      biases[subtile] = read_optional(args_.norm_bias, col, 0.0F);
      write_rows(args_.result, place, col_of(subtile), x[subtile]);
#pragma unroll
      for (int i = 0; i < 8; ++i) moments[i].add(widen(x[subtile][i]));
    }
    const float2 own = statistics_of(place, moments);
    if (place.col == 0) args_.statistics[place.row + lane()] = own;
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float2 row = from_lane(own, lane() / 8 * 8 + i);
        x[subtile][i] =
            cast<Bf16>(normalised(widen(afresh(x[subtile][i])), row, widen(gains[subtile]), widen(biases[subtile])));
      }
      if (col_of(subtile) >= place.end_col) return;
      write_rows(args_.to.values, place, col_of(subtile), x[subtile]);
      LaneShare(args_.to, place.row, col_of(subtile)).quantise<DType::e4m3>(x[subtile], quantiser_);
    }
  }

  __device__ void end() const { quantiser_.report_maximum(); }

 private:
  __device__ void add_residual(const Accumulators& sums, int subtile) const {
#pragma unroll
    for (int group = 0; group < 8; ++group) {
      const float2 bias = biases_.pair<kDealt>(8 * subtile + group);
      uint32_t pairs[4];
      subtiles_.get(pairs, subtile, group);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const float2 sum = pair_of(sums, 8 * subtile + group, quarter);
        const float2 residual = widen_pair(pairs[quarter]);
        pairs[quarter] = round_pair(fmaf(sum.x, scale_, bias.x) + residual.x, fmaf(sum.y, scale_, bias.y) + residual.y);
      }
      subtiles_.put(pairs, subtile, group);
    }
  }

  // Of this lane's own row.
  __device__ float2 statistics_of(const WarpPlace& place, const Moments (&moments)[8]) const {
    float sums[8];
    float squares[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums[i] = moments[i].sum;
      squares[i] = moments[i].squares;
    }
    const float2 total = args_.sums.total(place, {scattered_sum<1>(sums), scattered_sum<1>(squares)});
    return Moments{total.x, total.y}.statistics(args_.centred, args_.share, args_.epsilon);
  }

  const Arguments& args_;
  Subtiles subtiles_;
  float scale_;
  Quantiser quantiser_;
  Biases biases_;
};

struct BackwardArguments {
  ProductScale scale;
  const Bf16 *in, *gain, *residual;
  const float2* statistics;
  RowSums sums;
  Destination to;
  bool centred;
  float share;
  // Partial column sums, or null. A row of each belongs to one set of peers, which add to it tile after tile.
  float *of_result, *of_gain, *of_bias;
};

// Two bf16 values to an instruction.
struct PairSum {
  __device__ uint32_t operator()(uint32_t a, uint32_t b) const {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};
__device__ uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
__device__ uint32_t both(float value) { return round_pair(value, value); }
__device__ float sum_of_both(uint32_t pair) { return widen_pair(pair).x + widen_pair(pair).y; }

// With v = dy / deviation, w = v * gain and c = x - mean: dx = w - mean(w) - c mean(w c) / deviation^2.
//
// Each instruction here takes about a cycle from the other consumer's WGMMA, so it works on pairs of bf16. No sum
// runs over more than 32 values before it goes on in fp32.
class BackwardEpilogue {
 public:
  using Arguments = BackwardArguments;
  static constexpr bool kDealt = false;
  static constexpr bool kGated = false;

  __device__ BackwardEpilogue(const Arguments& arguments, uint32_t staging)
      : args_(arguments), subtiles_(staging), scale_(arguments.scale.value()), quantiser_(arguments.to.fp8) {}

  __device__ void begin(const WarpPlace& place) {
    if (place.row >= place.shape.m) return;
    subtiles_.forget();
    gains_.load(args_.gain, place, both(1));
    own_ = args_.statistics[place.row + lane()];
    subtiles_.fetch(0, args_.in, place, 0);
    subtiles_.fetch(1, args_.in, place, 1);
  }

  // The loops over subtiles stay rolled, which keeps the code in its cache and the values in their registers.
  __device__ void finish(const WarpPlace& place, const Accumulators& sums) {
    if (place.row >= place.shape.m) return;
    prefetch_subtile(args_.in, place, 2);
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) prefetch_subtile(args_.residual, place, subtile);
    const ByQuarter<float> factors(scale_ * own_.y);
    Held held;
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      held.of[subtile].gains = gains_.of_subtile(subtile);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float2 sum = pair_of(sums, 8 * subtile + i / 4, i % 4);
        held.of[subtile].v[i / 4][i % 4] = round_pair(sum.x * factors.of[i % 4], sum.y * factors.of[i % 4]);
      }
    }
    const GemmShape& shape = place.shape;
    const int peers = static_cast<int>(blockIdx.x / 2) / shape.tiles_across();
    const int slot =
        uniform(((2 * peers + static_cast<int>(blockIdx.x % 2)) * 2 * kWarpsAGroup + warp() - kWarpsAGroup) * shape.n);
    subtiles_.forget();
    const float2 own_sums = sum_up(place, held, slot);
    // Peers that take the columns in turn need the exchange to order their additions too.
    const bool orders =
        place.in_turn && (args_.of_result != nullptr || args_.of_gain != nullptr || args_.of_bias != nullptr);
    if (orders) order_memory();
    uint4 carried[8] = {};
    read_residual(carried, place, 1);
    const float2 along = args_.sums.total(place, own_sums);
    if (orders) order_memory();
    // With these, dx = w + x * slope + offset.
    const float slope = widen_pair(both(-along.y * args_.share * own_.y * own_.y)).x;
    const ByQuarter<uint32_t> slopes(both(slope));
    const ByQuarter<uint32_t> offsets(both(-slope * own_.x - (args_.centred ? along.x * args_.share : 0)));
    // The last two subtiles of x are still in shared memory, and the first is fetched again.
#pragma unroll 1
    for (int turn = 1; turn <= kSubtiles; ++turn) {
      held.advance();
      if (turn == kSubtiles) Subtiles::await<0>();
      replace_with_gradient(held.of[0], turn, slopes, offsets);
      LaneRows dx;
      subtiles_.get(dx, turn);
      if (turn == 1) subtiles_.fetch(kSubtiles, args_.in, place, 0);
      auto* pairs = reinterpret_cast<uint32_t*>(dx);
#pragma unroll
      for (int i = 0; i < 32; ++i) pairs[i] = PairSum{}(pairs[i], reinterpret_cast<const uint32_t*>(carried)[i]);
      if (turn < kSubtiles) read_residual(carried, place, (turn + 1) % kSubtiles);
      const int col = place.col + turn % kSubtiles * kSubtileCols;
      if (col >= place.end_col) continue;
      write_rows(args_.to.values, place, col, dx);
      LaneShare(args_.to, place.row, col).quantise<DType::e5m2>(dx, quantiser_);
      if (args_.of_result != nullptr) add_columns(args_.of_result + slot + col, pairs);
    }
  }

  __device__ void end() const { quantiser_.report_maximum(); }

 private:
  struct HeldSubtile {
    uint32_t v[8][4];  // by group and quarter
    uint32_t gains;    // spread over the warp

    __device__ uint32_t gain(int group) const { return __shfl_sync(kAllLanes, gains, 4 * group + lane() % 4); }
  };

  // Registers cannot be indexed, so the subtiles take turns at the front.
  struct Held {
    HeldSubtile of[kSubtiles];

    __device__ void advance() { *this = {of[1], of[2], of[0]}; }
  };

  // For each of this lane's rows, the value of the lane that owns it.
  template <class T>
  struct ByQuarter {
    T of[4];

    __device__ explicit ByQuarter(T own) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter)
        of[quarter] = __shfl_sync(kAllLanes, own, Fragments<kDealt>::row(quarter));
    }
  };

  __device__ void read_residual(uint4 (&rows)[8], const WarpPlace& place, int subtile) const {
    for_each_row(args_.residual, place, place.col + subtile * kSubtileCols,
                 [&](int i, const Bf16* row) { rows[i] = __ldcs(reinterpret_cast<const uint4*>(row)); });
  }

  // Adds to the gradients of the gain and the bias, and returns the tile's sums of w and w c along this lane's own row.
  __device__ float2 sum_up(const WarpPlace& place, Held& held, int slot) const {
    const ByQuarter<uint32_t> minus_means(both(-own_.x));
    const ByQuarter<uint32_t> deviations(both(__fdividef(1, own_.y)));
    float of_w[4] = {};
    float of_wc[4] = {};
#pragma unroll 1
    for (int subtile = 0; subtile < kSubtiles; ++subtile, held.advance()) {
      if (subtile != 1) Subtiles::await<0>();
      uint32_t x[8][4];
#pragma unroll
      for (int group = 0; group < 8; ++group) subtiles_.get(x[group], subtile, group);
      if (subtile == 0) subtiles_.fetch(2, args_.in, place, 2);
      uint32_t down[2][8] = {};  // of the gain and the bias, by group
      uint32_t along[2][4] = {};
#pragma unroll
      for (int group = 0; group < 8; ++group) {
        const uint32_t gain = held.of[0].gain(group);
#pragma unroll
        for (int q = 0; q < 4; ++q) {
          const uint32_t v = held.of[0].v[group][q];
          const uint32_t term = pair_fma(v, PairSum{}(x[group][q], minus_means.of[q]), 0);
          down[0][group] = q == 0 ? term : PairSum{}(down[0][group], term);
          down[1][group] = pair_fma(v, deviations.of[q], down[1][group]);
          along[0][q] = pair_fma(v, gain, along[0][q]);
          along[1][q] = pair_fma(term, gain, along[1][q]);
        }
      }
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        of_w[q] += sum_of_both(along[0][q]);
        of_wc[q] += sum_of_both(along[1][q]);
      }
      const int col = place.col + subtile * kSubtileCols;
      const auto report = [&](float* partials, uint32_t(&sums)[8]) {
        if (partials != nullptr && col < place.end_col)
          add_pair(partials + slot + col + 2 * lane(), widen_pair(scattered_sum<4, PairSum>(sums)));
      };
      report(args_.of_gain, down[0]);
      report(args_.of_bias, down[1]);
    }
    return from_lane({scattered_sum<1>(of_w), scattered_sum<1>(of_wc)}, lane() % 8 * 4 + lane() / 8);
  }

  // In shared memory, where x is.
  __device__ void replace_with_gradient(const HeldSubtile& held, int turn, const ByQuarter<uint32_t>& slopes,
                                        const ByQuarter<uint32_t>& offsets) const {
    uint32_t pairs[8][4];
#pragma unroll
    for (int group = 0; group < 8; ++group) subtiles_.get(pairs[group], turn, group);
#pragma unroll
    for (int group = 0; group < 8; ++group) {
      const uint32_t gain = held.gain(group);
#pragma unroll
      for (int q = 0; q < 4; ++q)
        pairs[group][q] = pair_fma(held.v[group][q], gain, pair_fma(pairs[group][q], slopes.of[q], offsets.of[q]));
      subtiles_.put(pairs[group], turn, group);
    }
  }

  // `rows` has four pairs of each of eight.
  __device__ static void add_columns(float* to, const uint32_t* rows) {
    uint32_t sums[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto two = [&](int i) { return PairSum{}(rows[4 * i + j], rows[4 * i + 4 + j]); };
      sums[j] = PairSum{}(PairSum{}(two(0), two(2)), PairSum{}(two(4), two(6)));
    }
    add_pair(to + lane() % 8 * kPack + lane() / 8 * 2, widen_pair(scattered_sum<8, PairSum>(sums)));
  }

  const Arguments& args_;
  Subtiles subtiles_;
  float scale_;
  Quantiser quantiser_;
  Biases gains_;
  float2 own_{};  // the statistics of row `lane()`
};

template <Inputs kBf16, Inputs kFp8, class Epilogue>
void launch_with(const Matmul& op, const typename Epilogue::Arguments& arguments, const NormScratch& scratch,
                 const Context& context) {
  check(cudaMemsetAsync(scratch.row_sums, 0, scratch.bytes, context.stream), "zeroing memory");
  auto* launcher = is_fp8(op.a.dtype) ? launch_fitted_gemm<kFp8, Epilogue, TileOrder::by_rows>
                                      : launch_fitted_gemm<kBf16, Epilogue, TileOrder::by_rows>;
  launcher(context, op.a, op.b, op.thin, arguments);
}

Destination destination_of(const Tensor& matrix, const Byproducts& also) {
  return {static_cast<int>(matrix.rows), static_cast<int>(matrix.cols), matrix.data<Bf16>(), nullptr,
          Fp8Output::of(also)};
}

}  // namespace

void multiply_and_normalise(const MatmulNorm& op, Context& context) {
  const auto& [product, norm] = op;
  ScratchArena arena(context.scratch);
  const NormScratch scratch{arena, context.abilities, norm.in, 0};
  launch_with<Inputs::bf16, Inputs::e4m3, ForwardEpilogue>(product,
                                                           {ProductScale::of(product),
                                                            product.bias.data<Bf16>(),
                                                            product.residual.data<Bf16>(),
                                                            product.out.data<Bf16>(),
                                                            {scratch.row_sums},
                                                            norm.gain.data<Bf16>(),
                                                            norm.bias.data<Bf16>(),
                                                            norm.statistics.data<float2>(),
                                                            destination_of(norm.out, norm.also),
                                                            norm.centred,
                                                            1 / static_cast<float>(norm.in.cols),
                                                            norm.epsilon},
                                                           scratch, context);
}

void multiply_through_norm(const MatmulNormBackward& op, Context& context) {
  const NormBackward& norm = op.norm;
  ScratchArena arena(context.scratch);
  const NormScratch scratch{arena, context.abilities, norm.in, 3};
  const Total totals[] = {norm.also.column_sums, norm.d_gain, norm.d_bias};
  const auto partials = [&](int i) {
    return totals[i] ? scratch.partials + i * scratch.slots * norm.in.cols : nullptr;
  };
  launch_with<Inputs::bf16_by_row, Inputs::e5m2, BackwardEpilogue>(op.product,
                                                                   {ProductScale::of(op.product),
                                                                    norm.in.data<Bf16>(),
                                                                    norm.gain.data<Bf16>(),
                                                                    norm.residual.data<Bf16>(),
                                                                    norm.statistics.data<float2>(),
                                                                    {scratch.row_sums},
                                                                    destination_of(norm.d_in, norm.also),
                                                                    norm.centred,
                                                                    1 / static_cast<float>(norm.in.cols),
                                                                    partials(0),
                                                                    partials(1),
                                                                    partials(2)},
                                                                   scratch, context);
  if (totals[0] || totals[1] || totals[2])
    sum_partials(context, scratch.partials, scratch.slots, norm.in.cols, totals, 3);
}

}  // namespace lmsmith::cuda::hopper
