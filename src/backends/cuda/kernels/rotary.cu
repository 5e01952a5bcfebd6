// RoPE, with the norm of each query and key head. Bound by memory.
// Moves   forward: qkv in and out. Backward: the gradient in and out, in bf16 or as both FP8 copies, and with the norm
//         the queries and keys. In place, the values' gradient stays where it is.
// A group of lanes holds one head, eight pairs of channels a lane. A block takes a strip of as many heads as fill a
// warp, and its warps share the rows, so that each lane keeps its gains and its sums down a column in registers.
#include "backends/cuda/kernels/rotary.cuh"
#include "backends/cuda/kernels/staged_rows.cuh"
#include "ops/attention.h"

namespace lmsmith::cuda {
namespace {

constexpr int kWidestStrip = 2 * kWarp * kPack;
constexpr int kRotaryThreads = 256;
constexpr int kForwardRows = 4;   // that a warp loads at once
constexpr int kBackwardRows = 2;  // likewise
constexpr int kStagedRows = 64;

struct Rope {
  Heads heads;
  int64_t rows;
  int group;  // lanes a head
  const float* cos_sin;
  const int32_t* positions;
  bool normalised;
  float epsilon;
  const void* query_gain;
  const void* key_gain;

  constexpr int strip_cols() const { return kWarp / group * static_cast<int>(heads.size); }
};

// This lane's place in each row. With kWhole its packs are whole and aligned, and so loads need no branches.
template <class T, bool kWhole>
struct Lane {
  const Rope& rope;
  int size = static_cast<int>(rope.heads.size);
  int cols = static_cast<int>(rope.heads.columns());
  int first_col = static_cast<int>(blockIdx.x) * rope.strip_cols();
  int channel = lane() % rope.group * kPack;
  int in_strip = lane() / rope.group * size + channel;
  int col = first_col + in_strip;
  int count = col < cols ? count_from(channel, size / 2) : 0;
  bool strip_turns = first_col < rope.heads.value_column();
  bool turns = col < rope.heads.value_column();

  template <int N, class U>
  __device__ static Pack<U, N> read(const U* from, int elements) {
    if constexpr (!kWhole) return load<N>(from, elements);
    Pack<U, N> pack{};
    if (elements > 0) copy_pack(pack, *reinterpret_cast<const Pack<U, N>*>(from));
    return pack;
  }
  __device__ Halves<T> read(const T* matrix, int64_t row, bool wanted = true) const {
    const T* from = matrix + row * cols + col;
    const int elements = wanted && row < rope.rows ? count : 0;
    return {read<kPack>(from, elements), read<kPack>(from + size / 2, elements)};
  }
  __device__ void write(T* matrix, int64_t row, const Halves<T>& x) const {
    T* to = matrix + row * cols + col;
    if constexpr (!kWhole) {
      store(to, x.low, count);
      store(to + size / 2, x.high, count);
    } else if (count > 0) {
      write_pack(to, x.low);
      write_pack(to + size / 2, x.high);
    }
  }

  __device__ Halves<T> gains() const {
    const auto* gain = static_cast<const T*>(col < rope.heads.key_column() ? rope.query_gain : rope.key_gain);
    return {cast<T>(load_optional(gain, channel, count, 1)),
            cast<T>(load_optional(gain, size / 2 + channel, count, 1))};
  }
  __device__ LaneNorm norm() const { return {rope.group, size, rope.epsilon}; }

  __device__ int position(int64_t row) const { return strip_turns && row < rope.rows ? rope.positions[row] : 0; }
  __device__ Angles angles(int position) const {
    return read<2 * kPack>(rope.cos_sin + int64_t{position} * size + 2 * channel, 2 * count);
  }
};

// Calls body(first) for this block's tiles of rows. The last go first, since the kernel before left them in the cache.
template <class Body>
__device__ void for_each_tile(int64_t rows, int height, Body body) {
  for (int tile = static_cast<int>(rows - 1) / height - static_cast<int>(blockIdx.y); tile >= 0;
       tile -= static_cast<int>(gridDim.y)) {
    body(int64_t{tile} * height);
  }
}

template <class T, bool kWhole>
__global__ void __launch_bounds__(kRotaryThreads, kWhole ? 2 : 1)
    rotary_kernel(Rope rope, const float* waves, const T* in, T* out) {
  const Lane<T, kWhole> me{rope};
  const Halves<T> gains = me.gains();
  const auto angles = [&] {
    if constexpr (kWhole && std::is_same_v<T, Bf16>) {  // as hopper/rotary.cu does, whose results this may recompute
      return [own = Waves(waves, me.size, me.count > 0 ? me.channel : 0)](int at) { return own.at(at); };
    } else {
      return [&](int at) { return me.angles(at); };
    }
  }();
  for_each_tile(rope.rows, kForwardRows * warps_per_block(), [&](int64_t tile) {
    const int64_t first = tile + kForwardRows * warp();
    Halves<T> x[kForwardRows];
    int positions[kForwardRows];
#pragma unroll
    for (int i = 0; i < kForwardRows; ++i) {
      positions[i] = me.position(first + i);
      x[i] = me.read(in, first + i);
    }
#pragma unroll
    for (int i = 0; i < kForwardRows; ++i) {
      if (me.strip_turns) {
        Pairs y(x[i]);
        if (rope.normalised) y = LaneNorm::scaled(y, me.norm().inverse_rms(y), Pairs(gains));
        if (me.turns) x[i] = y.rotated(angles(positions[i]), 1).template as<T>();
      }
      if (first + i < rope.rows) me.write(out, first + i, x[i]);
    }
  });
}

template <class T>
struct Gradients {
  const T* in;
  const T* d_out;
  T* d_in;          // null if it is discarded
  float* partials;  // with the norm, of the two gains' gradients; without, of the column sums. It may be null.
  Fp8Output fp8;
};

// Adds up the block's sums, as one row of partial sums for each total.
template <class T, bool kWhole>
__device__ void leave_sums(const Lane<T, kWhole>& me, const Pairs& sums, float* of_warps, float* partials) {
  const Heads& heads = me.rope.heads;
  const int width = min(me.rope.strip_cols(), me.cols - me.first_col);
  store(of_warps + warp() * kWidestStrip + me.in_strip, sums.low, me.count);
  store(of_warps + warp() * kWidestStrip + me.in_strip + me.size / 2, sums.high, me.count);
  __syncthreads();
  const auto column = [&](int col) {
    float sum = 0;
    for (int w = 0; w < warps_per_block(); ++w) sum += of_warps[w * kWidestStrip + col];
    return sum;
  };
  for (unsigned i = threadIdx.x; !me.rope.normalised && i < width; i += blockDim.x)
    partials[int64_t{blockIdx.y} * me.cols + me.first_col + i] = column(static_cast<int>(i));
  for (unsigned i = threadIdx.x; me.rope.normalised && i < 2 * me.size; i += blockDim.x) {
    const bool of_keys = i >= me.size;
    const int channel = static_cast<int>(i) % me.size;
    float sum = 0;
    for (int col = channel; col < width && me.first_col + col < heads.value_column(); col += me.size)
      sum += (me.first_col + col >= heads.key_column()) == of_keys ? column(col) : 0;
    partials[(int64_t{(of_keys ? gridDim.y : 0) + blockIdx.y} * gridDim.x + blockIdx.x) * me.size + channel] = sum;
  }
}

template <class T, bool kWhole, bool kFp8>
__global__ void __launch_bounds__(kRotaryThreads, kWhole ? 2 : 1) rotary_backward_kernel(Rope rope, Gradients<T> g) {
  extern __shared__ uint4 shared[];
  const Lane<T, kWhole> me{rope};
  const Halves<T> gains = me.gains();
  const StagedRows<kStagedRows> staged(shared, min(rope.strip_cols(), me.cols - me.first_col));
  const int height = kFp8 ? kStagedRows : kBackwardRows * warps_per_block();
  Quantiser quantiser(g.fp8);
  Pairs sums{};
  for_each_tile(rope.rows, height, [&](int64_t tile) {
#pragma unroll 1
    for (int top = kBackwardRows * warp(); top < height; top += kBackwardRows * warps_per_block()) {
      Halves<T> x[kBackwardRows];
      Halves<T> d[kBackwardRows];
      int positions[kBackwardRows];
#pragma unroll
      for (int i = 0; i < kBackwardRows; ++i) {
        positions[i] = me.position(tile + top + i);
        x[i] = me.read(g.in, tile + top + i, rope.normalised && me.turns);
        d[i] = me.read(g.d_out, tile + top + i);
      }
#pragma unroll
      for (int i = 0; i < kBackwardRows; ++i) {
        const int64_t row = tile + top + i;
        if (me.strip_turns) {
          Pairs turned = Pairs(d[i]).rotated(me.angles(positions[i]), -1);
          if (rope.normalised) turned = me.norm().backward(Pairs(x[i]), turned, Pairs(gains.afresh()), sums);
          if (me.turns) d[i] = turned.as<T>();
        }
        if (row >= rope.rows || me.count == 0) continue;
        if (!rope.normalised) sums = sums.with(Pairs(d[i]), Sum{});
        if (g.d_in != nullptr) me.write(g.d_in, row, d[i]);
        if constexpr (kFp8) {
#pragma unroll
          for (const int half : {0, 1}) {
            const uint2 bytes = quantiser.as<DType::e5m2>(half == 0 ? d[i].low : d[i].high);
            if (g.fp8.plain != nullptr)
              *reinterpret_cast<uint2*>(g.fp8.plain + row * me.cols + me.col + half * (me.size / 2)) = bytes;
            staged.put(top + i, me.in_strip + half * (me.size / 2), bytes);
          }
        }
      }
    }
    if constexpr (kFp8) {
      staged.write_transposed(g.fp8.transposed, tile, me.first_col, rope.rows);
      __syncthreads();
    }
  });
  if constexpr (kFp8) quantiser.report_maximum();
  if (g.partials != nullptr) leave_sums(me, sums, reinterpret_cast<float*>(shared), g.partials);
}

template <class RotaryOp>
Rope rope_of(const RotaryOp& op, int64_t rows) {
  if (op.heads.size > kWidestStrip) {
    throw InputError("rotary heads of " + std::to_string(op.heads.size) + " channels are more than the " +
                     std::to_string(kWidestStrip) + " that the GPU kernel takes; use more --heads");
  }
  int group = 1;
  while (2 * group * kPack < op.heads.size) group *= 2;
  const HeadNorm& norm = op.norm;
  return {op.heads,
          rows,
          group,
          op.cos_sin.template data<float>(),
          op.positions.template data<int32_t>(),
          norm.enabled,
          norm.epsilon,
          norm.query_gain.data(),
          norm.key_gain.data()};
}

bool has_whole_packs(const Heads& heads) { return heads.size % (2 * kPack) == 0; }

void forward(const Rotary& op, Context& context) {
  constexpr int64_t kMostBlocksDown = 65535;
  with_type(op.in.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Rope rope = rope_of(op, op.in.rows);
    const auto kernel = has_whole_packs(op.heads) ? rotary_kernel<T, sizeof(T) == 2> : rotary_kernel<T, false>;
    const int threads = fit(context, kernel, kRotaryThreads / 2).threads;
    const int64_t tiles = ceil_div(rope.rows, kForwardRows * threads / kWarp);
    launch(context, kernel, {dim3(ceil_div(op.in.cols, rope.strip_cols()), std::min(tiles, kMostBlocksDown)), threads},
           rope, op.waves.data<float>(), op.in.data<T>(), op.out.data<T>());
  });
}

void backward(const RotaryBackward& op, Context& context) {
  with_type(op.d_out.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Rope rope = rope_of(op, op.d_out.rows);
    const bool fp8 = static_cast<bool>(op.also.fp8_scale);
    auto kernel = has_whole_packs(op.heads) ? rotary_backward_kernel<T, sizeof(T) == 2, false>
                                            : rotary_backward_kernel<T, false, false>;
    if constexpr (std::is_same_v<T, Bf16>) {
      if (fp8) kernel = rotary_backward_kernel<T, true, true>;
    }
    const int bytes = fp8 ? StagedRows<kStagedRows>::bytes(kWidestStrip)
                          : kRotaryThreads / kWarp * kWidestStrip * static_cast<int>(sizeof(float));
    const Fit size = fit(context, kernel, kRotaryThreads, bytes);
    const bool skips_values = op.d_in == op.d_out && !op.also.any();
    const int64_t strips = ceil_div(skips_values ? op.heads.value_column() : op.d_out.cols, rope.strip_cols());
    const int64_t tiles = ceil_div(rope.rows, fp8 ? kStagedRows : kBackwardRows * size.threads / kWarp);
    const int64_t height = ceil_div(tiles, ceil_div(tiles, partial_rows(context.abilities, op.d_out)));

    ScratchArena scratch(context.scratch);
    const bool summed = op.d_query_gain || op.d_key_gain || op.also.column_sums;
    float* partials = summed ? take_column_sums(scratch, context.abilities, op.d_out, 2) : nullptr;
    launch(context, kernel, {dim3(strips, height), size.threads, bytes}, rope,
           Gradients<T>{op.in.data<T>(), op.d_out.data<T>(), op.d_in.data<T>(), partials, Fp8Output::of(op.also)});
    const Total gains[] = {op.d_query_gain, op.d_key_gain};
    if (summed && rope.normalised) sum_partials(context, partials, height * strips, op.heads.size, gains, 2);
    if (op.also.column_sums) sum_partials(context, partials, height, op.d_out.cols, &op.also.column_sums, 1);
  });
}

}  // namespace

void add_rotary_kernels(Kernels& kernels) {
  kernels.add(forward);
  kernels.add(backward);
}

}  // namespace lmsmith::cuda
