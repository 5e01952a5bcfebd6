// Embeddings. The backward pass sorts the rows by token, so that each table row has one writer and a fixed order.
#include <cub/device/device_radix_sort.cuh>

#include "backends/cuda/capture.h"
#include "backends/cuda/kernels/device.cuh"
#include "ops/embed.h"

namespace lmsmith::cuda {
namespace {

// Calls body(row, col, count) for this thread's share of the packs of a matrix.
template <class Body>
__device__ void for_each_row_pack(int64_t rows, int64_t cols, Body body) {
  const int64_t packs = ceil_div(cols, kPack);
  for (int64_t i = thread_index(); i < rows * packs; i += thread_count()) {
    body(i / packs, i % packs * kPack, count_from(i % packs * kPack, cols));
  }
}

__device__ void add_to(Floats& sum, const Floats& term) {
#pragma unroll
  for (int j = 0; j < kPack; ++j) sum[j] += term[j];
}

__device__ void add_to_memory(float* to, Floats sum, int count) {
  add_to(sum, load(to, count));
  store(to, sum, count);
}

template <class T>
__global__ void embed_kernel(const int32_t* tokens, const T* table, const int32_t* positions, const T* position_table,
                             T* out, int64_t rows, int64_t cols) {
  for_each_row_pack(rows, cols, [&](int64_t row, int64_t col, int count) {
    Floats x = widen(load(table + tokens[row] * cols + col, count));
    add_to(x, load_optional(position_table, positions[row] * cols + col, count, 0));
    store(out + row * cols + col, cast<T>(x), count);
  });
}

template <class T>
__global__ void gather_rows_kernel(const T* in, const int32_t* sources, T* out, int64_t rows, int64_t cols) {
  for_each_row_pack(rows, cols, [&](int64_t row, int64_t col, int count) {
    const int32_t source = sources[row];
    const Floats x = load_optional(source < 0 ? nullptr : in, source * cols + col, count, 0);
    store(out + row * cols + col, cast<T>(x), count);
  });
}

__global__ void count_kernel(int32_t* indices, int64_t size) {
  for (int64_t i = thread_index(); i < size; i += thread_count()) indices[i] = static_cast<int32_t>(i);
}

// The rows in order of token, cut into chunks. A run of one token is added to the table by the chunk where it starts;
// the chunks that it runs on into leave their share in `carries`.
struct SortedRows {
  const int32_t* tokens;
  const int32_t* rows;
  int64_t size, cols;
  float* carries;  // [chunks, cols]
  float* d_table;

  LMSMITH_HOST_DEVICE int64_t chunks() const { return ceil_div(size, kEmbedChunk); }
  __device__ bool carries_on(int64_t chunk, int32_t token) const {
    return chunk > 0 && chunk < chunks() && tokens[chunk * kEmbedChunk - 1] == token &&
           tokens[chunk * kEmbedChunk] == token;
  }
};

template <class T>
__global__ void add_runs_kernel(SortedRows sorted, const T* d_out) {
  for_each_row_pack(sorted.chunks(), sorted.cols, [&](int64_t chunk, int64_t col, int count) {
    const int64_t end = min((chunk + 1) * kEmbedChunk, sorted.size);
    Floats sum{};
    for (int64_t i = chunk * kEmbedChunk; i < end; ++i) {
      const int32_t token = sorted.tokens[i];
      add_to(sum, widen(load(d_out + sorted.rows[i] * sorted.cols + col, count)));
      if (i + 1 < end && sorted.tokens[i + 1] == token) continue;
      if (sorted.carries_on(chunk, token)) {
        store(sorted.carries + chunk * sorted.cols + col, sum, count);
      } else {
        add_to_memory(sorted.d_table + token * sorted.cols + col, sum, count);
      }
      sum = {};
    }
  });
}

__global__ void add_carries_kernel(SortedRows sorted) {
  for_each_row_pack(sorted.chunks(), sorted.cols, [&](int64_t chunk, int64_t col, int count) {
    const int32_t token = sorted.tokens[chunk * kEmbedChunk];
    if (!sorted.carries_on(chunk, token) || sorted.carries_on(chunk - 1, token)) return;
    int64_t last = chunk;  // found first, so that the loads below do not wait for each other
    for (int64_t stride = int64_t{1} << (63 - __clzll(sorted.chunks())); stride > 0; stride /= 2) {
      if (sorted.carries_on(last + stride, token)) last += stride;
    }
    Floats sum{};
#pragma unroll 8
    for (int64_t c = chunk; c <= last; ++c) add_to(sum, load(sorted.carries + c * sorted.cols + col, count));
    add_to_memory(sorted.d_table + token * sorted.cols + col, sum, count);
  });
}

SortedRows sort_rows(const EmbedBackward& op, const Context& context) {
  const int64_t size = op.d_out.rows;
  ScratchArena arena(context.scratch);
  const EmbedScratch scratch{arena, op.d_out};
  launch_over(context, count_kernel, size, scratch.indices, size);
  int bits = 1;
  while ((int64_t{1} << bits) < op.d_table.rows) ++bits;
  size_t bytes = scratch.for_sorting.bytes();
  check(cub::DeviceRadixSort::SortPairs(scratch.for_sorting.data(), bytes, op.ids.data<uint32_t>(),
                                        reinterpret_cast<uint32_t*>(scratch.tokens), scratch.indices, scratch.rows,
                                        static_cast<int>(size), 0, bits, context.stream),
        "sorting tokens");
  return {scratch.tokens, scratch.rows, size, op.d_out.cols, scratch.carries, op.d_table.data<float>()};
}

void forward(const Embed& op, Context& context) {
  with_type(op.out.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_over(context, embed_kernel<T>, op.out.rows * ceil_div(op.out.cols, kPack), op.tokens.data<int32_t>(),
                op.table.data<T>(), op.positions.data<int32_t>(), op.position_table.data<T>(), op.out.data<T>(),
                op.out.rows, op.out.cols);
  });
}

void add_rows(const EmbedBackward& op, const Context& context) {
  const SortedRows sorted = sort_rows(op, context);
  const int64_t packs = sorted.chunks() * ceil_div(sorted.cols, kPack);
  with_type(op.d_out.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_over(context, add_runs_kernel<T>, packs, sorted, op.d_out.data<T>());
  });
  launch_over(context, add_carries_kernel, packs, sorted);
}

void backward(const EmbedBackward& op, Context& context) {
  Capture::aside(context, {{op.d_table}, {op.ids, op.d_out}}, [&](const Context& where) { add_rows(op, where); });
}

void gather_rows(const GatherRows& op, Context& context) {
  with_type(op.out.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_over(context, gather_rows_kernel<T>, op.out.rows * ceil_div(op.out.cols, kPack), op.in.data<T>(),
                op.rows.data<int32_t>(), op.out.data<T>(), op.out.rows, op.out.cols);
  });
}

}  // namespace

void add_embed_kernels(Kernels& kernels) {
  kernels.add(forward);
  kernels.add(backward);
  kernels.add(gather_rows);
}

}  // namespace lmsmith::cuda
