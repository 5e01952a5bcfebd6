// Rotary positions, with the norm of each query and key head. Bound by memory.
// A group of lanes holds one head, eight pairs of channels a lane. blockIdx.y picks queries, keys or values.
#include "backends/cuda/kernels/device.cuh"
#include "ops/attention.h"

namespace lmsmith::cuda {
namespace {

constexpr int64_t kWidestHead = int64_t{2} * kWarp * kPack;

// Channels j and j + size / 2, for eight j.
struct Pairs {
  Floats low, high;

  template <class Body>
  __device__ void update(const Pairs& other, Body body) {
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      low[j] = body(low[j], other.low[j]);
      high[j] = body(high[j], other.high[j]);
    }
  }

  __device__ float dot(const Pairs& other, int group) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kPack; ++j) sum += low[j] * other.low[j] + high[j] * other.high[j];
    return warp_reduce(sum, group);
  }

  // `direction` is 1 to rotate and -1 to rotate back.
  __device__ void rotate(const float* cos_sin, int count, float direction) {
    const Pack<float, 2 * kPack> angles = load<2 * kPack>(cos_sin, 2 * count);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const float x = low[j];
      const float sine = direction * angles[2 * j + 1];
      low[j] = x * angles[2 * j] - high[j] * sine;
      high[j] = high[j] * angles[2 * j] + x * sine;
    }
  }
};

template <class T>
struct Layout {
  Heads heads;
  int64_t rows;
  int group;  // lanes a head
  const float* cos_sin;
  const int32_t* positions;
  float epsilon;
  const T* query_gain;
  const T* key_gain;

  __device__ int half() const { return static_cast<int>(heads.size / 2); }
  __device__ int channel() const { return lane() % group * kPack; }
  __device__ bool is_value() const { return blockIdx.y == 2; }

  __device__ Pairs read(const T* at, int count) const {
    const Pack<T> low = load(at, count);
    const Pack<T> high = load(at + half(), count);
    return {widen(low), widen(high)};
  }
  template <class U>
  __device__ void write(U* at, const Pairs& pairs, int count) const {
    store(at, cast<U>(pairs.low), count);
    store(at + half(), cast<U>(pairs.high), count);
  }
  __device__ Pairs gains() const {
    const T* gain = blockIdx.y == 0 ? query_gain : key_gain;
    const int count = count_from(channel(), half());
    return {load_optional(gain, channel(), count, 1), load_optional(gain, half() + channel(), count, 1)};
  }
  __device__ float inverse_rms(const Pairs& x) const {
    return rsqrtf(x.dot(x, group) / static_cast<float>(heads.size) + epsilon);
  }

  // Calls body(element, cos_sin, count) in whole warps, with a count of 0 for lanes past the end.
  template <class Body>
  __device__ void for_each_head(Body body) const {
    const auto per_row = static_cast<uint32_t>(blockIdx.y == 0 ? heads.queries : heads.keys);
    const int64_t first_col = blockIdx.y == 0 ? 0 : (is_value() ? heads.value_column() : heads.key_column());
    for (int64_t i = thread_index(); (i - lane()) / group < rows * per_row; i += thread_count()) {
      const auto head = static_cast<uint32_t>(i >> (__ffs(group) - 1));
      const uint32_t row = head / per_row;
      body(row * heads.columns() + first_col + head % per_row * heads.size + channel(),
           cos_sin + (row < rows ? positions[row] : 0) * heads.size + 2 * channel(),
           row < rows ? count_from(channel(), half()) : 0);
    }
  }
};

template <class T, bool kNormalised>
__global__ void rotary_kernel(Layout<T> layout, const T* in, T* out) {
  layout.for_each_head([&](int64_t at, const float* cos_sin, int count) {
    Pairs x = layout.read(in + at, count);
    if (kNormalised && !layout.is_value()) {
      const float scale = layout.inverse_rms(x);
      x.update(layout.gains(), [=](float value, float gain) { return value * scale * gain; });
    }
    if (!layout.is_value()) x.rotate(cos_sin, count, 1);
    layout.write(out + at, x, count);
  });
}

// Each warp leaves a row of partial sums for a gain's gradient.
template <class T, bool kNormalised>
__global__ void rotary_backward_kernel(Layout<T> layout, const T* in, const T* d_out, T* d_in, float* partials) {
  const Pairs gains = layout.gains();
  Pairs d_gains{};
  layout.for_each_head([&](int64_t at, const float* cos_sin, int count) {
    const bool normalised = kNormalised && !layout.is_value();
    Pairs normal = layout.read(in + at, normalised ? count : 0);
    Pairs d = layout.read(d_out + at, count);
    if (!layout.is_value()) d.rotate(cos_sin, count, -1);
    if (normalised) {
      const float scale = layout.inverse_rms(normal);
      normal.update(normal, [=](float value, float) { return value * scale; });
      Pairs product = d;
      product.update(normal, [](float a, float b) { return a * b; });
      d_gains.update(product, Sum{});
      d.update(gains, [](float a, float b) { return a * b; });
      const float along = d.dot(normal, layout.group) / static_cast<float>(layout.heads.size);
      d.update(normal, [=](float u, float n) { return (u - n * along) * scale; });
    }
    layout.write(d_in + at, d, count);
  });
  if (!kNormalised || partials == nullptr || layout.is_value()) return;
  d_gains.update(d_gains, [&](float value, float) { return warp_reduce(value, kWarp, layout.group); });
  const int64_t row = (blockIdx.y * thread_count() + thread_index()) / kWarp;
  layout.write(partials + row * layout.heads.size + layout.channel(), d_gains,
               lane() < layout.group ? count_from(layout.channel(), layout.half()) : 0);
}

template <class T, class RotaryOp>
Layout<T> layout_of(const RotaryOp& op, int64_t rows) {
  if (op.heads.size > kWidestHead) {
    throw InputError("rotary heads of " + std::to_string(op.heads.size) + " channels are more than the " +
                     std::to_string(kWidestHead) + " that the GPU kernel takes; use more --heads");
  }
  int group = 1;
  while (2 * group * kPack < op.heads.size) group *= 2;
  const HeadNorm& norm = op.norm;
  return {op.heads,
          rows,
          group,
          op.cos_sin.template data<float>(),
          op.positions.template data<int32_t>(),
          norm.epsilon,
          norm.query_gain.data<T>(),
          norm.key_gain.data<T>()};
}

template <class T, class Kernel>
Grid grid_for(const Context& context, Kernel kernel, const Layout<T>& layout, bool leaves_partials) {
  const int threads = fit(context, kernel).threads;
  const int64_t blocks = ceil_div(layout.rows * layout.heads.queries * layout.group, threads);
  const int64_t most = leaves_partials ? rotary_warps(context.abilities) * kWarp / threads : INT32_MAX;
  return {dim3(std::min(blocks, most), 3), threads};
}

void forward(const Rotary& op, Context& context) {
  with_type(op.in.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Layout<T> layout = layout_of<T>(op, op.in.rows);
    const auto kernel = op.norm.enabled ? rotary_kernel<T, true> : rotary_kernel<T, false>;
    launch(context, kernel, grid_for(context, kernel, layout, false), layout, op.in.data<T>(), op.out.data<T>());
  });
}

void backward(const RotaryBackward& op, Context& context) {
  with_type(op.d_out.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Layout<T> layout = layout_of<T>(op, op.d_out.rows);
    const auto kernel = op.norm.enabled ? rotary_backward_kernel<T, true> : rotary_backward_kernel<T, false>;
    const Grid grid = grid_for(context, kernel, layout, static_cast<bool>(op.d_query_gain));
    const int64_t warps = int64_t{grid.blocks.x} * grid.threads / kWarp;
    ScratchArena scratch(context.scratch);
    float* partials = op.d_query_gain ? take_gain_sums(scratch, context.abilities, op.heads) : nullptr;
    launch(context, kernel, grid, layout, op.in.data<T>(), op.d_out.data<T>(), op.d_in.data<T>(), partials);
    const Total totals[] = {op.d_query_gain, op.d_key_gain};
    if (partials != nullptr) sum_partials(context, partials, warps, op.heads.size, totals, 2);
  });
}

}  // namespace

void add_rotary_kernels(Kernels& kernels) {
  kernels.add(forward);
  kernels.add(backward);
}

}  // namespace lmsmith::cuda
