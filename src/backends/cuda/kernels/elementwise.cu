// Sums, copies, dropout and byproducts. All are bound by memory, and read each input once.
#include "backends/cuda/capture.h"
#include "backends/cuda/kernels/row_tiles.cuh"
#include "core/random.h"
#include "ir/step_state.h"
#include "ops/columns.h"
#include "ops/elementwise.h"

namespace lmsmith::cuda {
namespace {

// `b` may be null.
template <class From, class To>
__global__ void add_kernel(const From* a, const To* b, To* out, int64_t size) {
  for_each_pack(size, [&](int64_t first, int count) {
    const Pack<From> loaded = load(a + first, count);
    const Floats other = load_optional(b, first, count, -0.0F);
    Floats sum = widen(loaded);
#pragma unroll
    for (int j = 0; j < kPack; ++j) sum[j] += other[j];
    store(out + first, cast<To>(sum), count);
  });
}

void add_into(const Context& context, const Tensor& a, const Tensor& b, const Tensor& out) {
  with_type(a.dtype, [&](auto from) {
    with_type(out.dtype, [&](auto to) {
      using From = decltype(from);
      using To = decltype(to);
      launch_over(context, add_kernel<From, To>, ceil_div(a.size(), kPack), a.data<From>(), b.data<To>(),
                  out.data<To>(), a.size());
    });
  });
}

void add(const Add& op, Context& context) { add_into(context, op.a, op.b, op.out); }

template <class T>
__global__ void scale_kernel(const T* in, T* out, int64_t size, float factor) {
  for_each_pack(size, [&](int64_t first, int count) {
    const Pack<T> loaded = load(in + first, count);
    Floats x = widen(loaded);
#pragma unroll
    for (int j = 0; j < kPack; ++j) x[j] *= factor;
    store(out + first, cast<T>(x), count);
  });
}

void multiply_by_factor(const Scale& op, Context& context) {
  with_type(op.in.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_over(context, scale_kernel<T>, ceil_div(op.in.size(), kPack), op.in.data<T>(), op.out.data<T>(),
                op.in.size(), op.factor);
  });
}

template <class T>
__global__ void copy_columns_kernel(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
                                    int64_t cols) {
  const int64_t packs = ceil_div(cols, kPack);
  for (int64_t i = thread_index(); i < rows * packs; i += thread_count()) {
    const int64_t col = i % packs * kPack;
    const int count = count_from(col, cols);
    const Pack<T> pack = load(from + i / packs * from_stride + col, count);
    store(to + i / packs * to_stride + col, pack, count);
  }
}

void copy_columns(const Context& context, const Tensor& whole, const ColumnParts& parts, bool to_parts) {
  with_type(whole.dtype, [&](auto zero) {
    using T = decltype(zero);
    T* columns = whole.data<T>();
    for (const Tensor& part : parts) {
      const int64_t packs = part.rows * ceil_div(part.cols, kPack);
      launch_over(context, copy_columns_kernel<T>, packs, to_parts ? columns : part.data<T>(),
                  to_parts ? whole.cols : part.cols, to_parts ? part.data<T>() : columns,
                  to_parts ? part.cols : whole.cols, part.rows, part.cols);
      columns += part.cols;
    }
  });
}

void split_columns(const SplitColumns& op, Context& context) { copy_columns(context, op.whole, op.parts, true); }
void concat_columns(const ConcatColumns& op, Context& context) { copy_columns(context, op.whole, op.parts, false); }

void convert(const Convert& op, Context& context) {
  add_into(context, op.in, op.out.accumulate ? op.out.tensor : Tensor{}, op.out.tensor);
}

void zero(const Zero& op, Context& context) {
  check(cudaMemsetAsync(op.out.data(), 0, op.out.bytes(), context.stream), "zeroing memory");
}

// A thread takes a pack of a sequence's elements, which has two sets of draws, or the part of it that is in its row.
template <class T>
__global__ void dropout_kernel(Dropout op, const T* in, T* out, const StepInput* step, const int32_t* numbers,
                               const int32_t* positions, int64_t packs_a_row, float gain) {
  const int64_t cols = op.in.cols, row = thread_index() / packs_a_row;
  if (row >= op.in.rows) return;
  const int64_t start = positions[row] * cols;
  const int64_t pack = start / kPack + thread_index() - row * packs_a_row;
  const int64_t col = kPack * pack - start, first = row * cols + col;
  const bool whole = col >= 0 && col + kPack <= cols;
  const Pack<T> loaded = load(in + first, whole ? kPack : 0);
  const RandomBits bits[] = {philox(op.seed, 2 * pack, numbers[row], step->step, op.site),
                             philox(op.seed, 2 * pack + 1, numbers[row], step->step, op.site)};
  const auto dropped = [&](float x, int j) { return uniform(bits[j / 4].word[j % 4]) < op.rate ? 0 : gain * x; };
  if (whole) {
    Floats x = widen(loaded);
#pragma unroll
    for (int j = 0; j < kPack; ++j) x[j] = dropped(x[j], j);
    return store(out + first, cast<T>(x), kPack);
  }
#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    if (col + j >= 0 && col + j < cols) out[first + j] = static_cast<T>(dropped(static_cast<float>(in[first + j]), j));
  }
}

void dropout(const Dropout& op, Context& context) {
  const int64_t packs_a_row = op.in.cols / kPack + (op.in.cols % kPack == 0 ? 0 : 2);
  with_type(op.in.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_each(context, dropout_kernel<T>, op.in.rows * packs_a_row, op, op.in.data<T>(), op.out.data<T>(),
                op.step.data<StepInput>(), op.numbers.data<int32_t>(), op.positions.data<int32_t>(), packs_a_row,
                1 / (1 - op.rate));
  });
}

template <class T>
struct Unchanged {
  static constexpr int kSums = 0;
  const T* in;

  __device__ void operator()(const ThreadTile& tile, Floats (&result)[kThreadRows], Floats* /*sums*/) const {
    Pack<T> x[kThreadRows];
    tile.load_rows(x, in);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) result[i] = widen(x[i]);
  }
};

void derive(const Derive& op, Context& context) {
  with_type(op.in.dtype, [&](auto zero) {
    using T = decltype(zero);
    RowTiles<T, Unchanged<T>>(context, op.in.discarded(), op.also).run({op.in.data<T>()});
  });
}

struct Destinations {
  float* sums[kMostColumnSums];
  bool accumulate[kMostColumnSums];
};

// A block takes 32 columns of one total, and its warps share the rows. Its time is that of the loads that it waits for.
__global__ void sum_partials_kernel(const float* partials, int64_t rows, int64_t cols, Destinations to) {
  constexpr int kAtOnce = 20;
  __shared__ float of_warp[kWarp][kWarp];
  float* sums = to.sums[blockIdx.y];
  if (sums == nullptr) return;
  const int64_t col = int64_t{blockIdx.x} * kWarp + lane();
  const float before = to.accumulate[blockIdx.y] && warp() == 0 && col < cols ? sums[col] : 0;
  const int warps = warps_per_block();
  const float* from = partials + (blockIdx.y * rows + warp()) * cols + col;
  float sum = 0;
  for (int left = col < cols ? static_cast<int>(rows) - warp() : 0; left > 0; left -= kAtOnce * warps) {
    float loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, from += warps * cols) loaded[i] = i * warps < left ? *from : 0;
#pragma unroll
    for (const float value : loaded) sum += value;
  }
  of_warp[warp()][lane()] = sum;
  __syncthreads();
  if (warp() > 0 || col >= cols) return;
  for (int w = 1; w < warps_per_block(); ++w) sum += of_warp[w][lane()];
  sums[col] = before + sum;
}

}  // namespace

// Totals outside the scratch are the op's results. It must launch nothing more that touches them or the partial sums.
void sum_partials(const Context& context, const float* partials, int64_t rows, int64_t cols, const Total* totals,
                  int count) {
  Destinations to{};
  Footprint results;
  for (int i = 0; i < count; ++i) {
    to.sums[i] = totals[i].tensor.data<float>();
    to.accumulate[i] = totals[i].accumulate;
    results.written.push_back(totals[i].tensor);
  }
  const Fit size = fit(context, sum_partials_kernel, kWarp * std::min<int64_t>(ceil_div(rows, 8), 16));
  const auto add_up = [&](const Context& where) {
    launch(where, sum_partials_kernel, {dim3(ceil_div(cols, kWarp), count), size.threads}, partials, rows, cols, to);
  };
  totals->tensor.overlaps(context.scratch) ? add_up(context) : Capture::aside(context, results, add_up);
}

void add_elementwise_kernels(Kernels& kernels) {
  kernels.add(add);
  kernels.add(multiply_by_factor);
  kernels.add(split_columns);
  kernels.add(concat_columns);
  kernels.add(convert);
  kernels.add(zero);
  kernels.add(dropout);
  kernels.add(derive);
}

}  // namespace lmsmith::cuda
