// Attention over the paged KV cache, on the tensor cores.
// Floor   each sequence's keys and values, once.
//
// A block has 16 queries that share a key head: those of one token when decoding, and of several in a prefill. Its
// warps share out the keys, which go from the cache to registers, and join their results at the end. When decoding,
// each fetches its first keys while earlier kernels still run, and the block then does the token's RoPE and stores its
// key and value.
#include <cfloat>

#include "backends/cuda/decode/decode.h"
#include "backends/cuda/decode/packed_mma.cuh"
#include "backends/cuda/decode/partial_softmax.cuh"
#include "backends/cuda/kernels/overlap.cuh"

namespace lmsmith::cuda {
namespace {

constexpr int kChunk = 64;  // channels

template <class T>
struct Problem {
  Heads heads;
  SlotView slots;
  PagedGrid grid;
  const T* qkv;
  T *out, *cache;
  const float* cos_sin;
  bool normalises;
  float epsilon;
  const T *query_gain, *key_gain;
};

// One block's queries, and its range of tiles of keys.
template <class T>
struct Job {
  __device__ explicit Job(const Problem<T>& problem) : p(problem) {
    const auto block = static_cast<int>(gridDim.x - 1 - blockIdx.x);  // the longest first
    const auto keys = static_cast<int>(p.heads.keys);
    size = static_cast<int>(p.heads.size);
    sharing = static_cast<int>(p.heads.queries) / keys;
    head = block % keys;
    first_query = block / keys % p.grid.query_tiles * kPagedTile;
    sequence = block / keys / p.grid.query_tiles;
    queries = min(kPagedTile, p.slots.length * sharing - first_query);
    start = p.slots.start(sequence);
    last = position(queries - 1);
    const int lowest = static_cast<int>(p.heads.first_key(position(0))) / kPagedTile;
    const int tiles = last / kPagedTile + 1 - lowest;
    splits = min(p.grid.splits, (tiles + p.grid.warps - 1) / p.grid.warps);
    first_tile = lowest + tiles * static_cast<int>(blockIdx.y) / splits;
    end_tile = lowest + tiles * static_cast<int>(blockIdx.y + 1) / splits;
  }

  __device__ int token(int query) const { return (first_query + query) / sharing; }
  __device__ int position(int query) const { return start + token(query); }
  __device__ int64_t row(int query) const { return int64_t{sequence} * p.slots.length + token(query); }
  __device__ int column(int query) const { return (head * sharing + (first_query + query) % sharing) * size; }
  __device__ T* out(int query) const { return p.out + row(query) * p.heads.key_column() + column(query); }

  __device__ int value_offset() const { return static_cast<int>(p.heads.keys) * size; }
  __device__ T* key(int at) const {
    return p.cache + p.slots.cache_row(sequence, at) * 2 * value_offset() + head * size;
  }
  __device__ float* partials() const {
    return p.grid.partials + int64_t{blockIdx.x} * p.grid.splits * p.grid.rows * (size + 2);
  }

  const Problem<T>& p;
  int size, sharing, head, sequence, first_query, queries, start, last, splits, first_tile, end_tile;
};

// One warp copies a head, through the norm and RoPE unless `cos_sin` is null.
template <int kChunks, class T>
__device__ void copy_head(const Problem<T>& p, const T* from, T* to, const T* gain, const float* cos_sin) {
  const auto half = static_cast<int>(p.heads.size / 2);
  float2 pairs[kChunks] = {};
  float2 gains[kChunks], angles[kChunks];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const int j = i * kWarp + lane();
    gains[i] = {1, 1};
    angles[i] = {1, 0};
    if (j < half) pairs[i] = {from[j], from[j + half]};
    if (j < half && gain != nullptr) gains[i] = {gain[j], gain[j + half]};
    if (j < half && cos_sin != nullptr) angles[i] = reinterpret_cast<const float2*>(cos_sin)[j];
    squares += pairs[i].x * pairs[i].x + pairs[i].y * pairs[i].y;
  }
  const bool normalises = p.normalises && cos_sin != nullptr;
  const float scale = normalises ? rsqrtf(warp_reduce(squares) / static_cast<float>(2 * half) + p.epsilon) : 1;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const int j = i * kWarp + lane();
    const float low = pairs[i].x * scale * gains[i].x;
    const float high = pairs[i].y * scale * gains[i].y;
    if (j >= half) break;
    to[j] = static_cast<T>(low * angles[i].x - high * angles[i].y);
    to[j + half] = static_cast<T>(high * angles[i].x + low * angles[i].y);
  }
}

template <class T, int kChunks>
using QueryTile = T[kPagedTile][kChunks * kChunk + kPackedSum];  // the padding spreads rows over the banks

// Of the four keys in a tile whose scores this lane holds.
__device__ int own_key(int i) { return 2 * in_quad() + i % 2 + i / 2 * 8; }

// A lane's part of a tile of keys, and of their values.
template <class T, int kChunks>
struct KeyTile {
  static constexpr int kSteps = kChunks * kChunk / kPackedSum;
  uint4 keys[2][kSteps], values[kChunks][4];

  // The cache's later rows may hold anything, so the last stands in for them.
  __device__ void fetch(const Job<T>& job, int first) {
    *this = {};
    const T* start = job.key(first);
    load(job.size, job.value_offset(), 0,
         [&](int i) { return start + min(i, job.last - first) * 2 * job.value_offset(); });
  }

  // `row(i)` is key i, for those from `lowest` on.
  template <class Row>
  __device__ void load(int size, int value_offset, int lowest, const Row& row) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int key = i / kSteps * 8 + quad();
      const int channel = i % kSteps * kPackedSum + in_quad() * kPack;
      if (key >= lowest && channel < size) keys[i / kSteps][i % kSteps] = words_at(row(key) + channel);
    }
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      const int key = own_key(i % 4);
      const int channel = i / 4 * kChunk + quad() * kPack;
      if (key >= lowest && channel < size) values[i / 4][i % 4] = words_at(row(key) + value_offset + channel);
    }
  }
};

// A warp's running softmax, for the queries quad() and quad() + 8.
template <class T, int kChunks>
struct Accumulator {
  float top[2] = {-FLT_MAX, -FLT_MAX};  // finite, since a query may see nothing of a tile
  float sum[2] = {};
  float out[kChunks][kPack][4] = {};  // column n of product e is channel 8 n + e

  __device__ void add_tile(const Job<T>& job, const QueryTile<T, kChunks>& queries, const int (&positions)[2],
                           const KeyTile<T, kChunks>& tile, int first) {
    float scores[2][4] = {};
#pragma unroll
    for (int step = 0; step < KeyTile<T, kChunks>::kSteps; ++step) {
      const int channel = step * kPackedSum + in_quad() * kPack;
      const uint4 upper = words_or_zeros(&queries[quad()][channel], quad() < job.queries && channel < job.size);
      const uint4 lower = words_or_zeros(&queries[quad() + 8][channel], quad() + 8 < job.queries && channel < job.size);
      multiply_packs<T>(scores[0], upper, lower, tile.keys[0][step]);
      multiply_packs<T>(scores[1], upper, lower, tile.keys[1][step]);
    }
    const uint4 weights = exponentiate(job, scores, positions, first);
#pragma unroll
    for (int i = 0; i < kChunks * kPack; ++i) {
      const auto word = [&](int key) {
        return reinterpret_cast<const uint32_t*>(&tile.values[i / kPack][key])[i % kPack / 2];
      };
      const uint32_t halves = i % 2 == 0 ? 0x5410 : 0x7632;
      mma_16x8x16<T>(out[i / kPack][i % kPack], weights,
                     {__byte_perm(word(0), word(1), halves), __byte_perm(word(2), word(3), halves)});
    }
  }

  __device__ void store(const Job<T>& job, float* partials) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = warp_reduce(sum[half], kQuad);
      if (quad() + 8 * half >= job.queries) continue;
      float* to = partials + (quad() + 8 * half) * (job.size + 2);
      if (in_quad() == 0) end_partial(to, job.size, top[half], total);
#pragma unroll
      for (int i = 0; i < 2 * kChunks * kPack; ++i) {
        const int chunk = i / (2 * kPack);
        const int channel = chunk * kChunk + 2 * in_quad() * kPack + i % (2 * kPack);
        if (channel < job.size) to[channel] = out[chunk][i % kPack][2 * half + i / kPack % 2];
      }
    }
  }

 private:
  // Returns the weights as the left operand of a product.
  __device__ uint4 exponentiate(const Job<T>& job, const float (&scores)[2][4], const int (&positions)[2], int first) {
    const float scale = rsqrtf(static_cast<float>(job.size));
    Floats weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float own[4];
      float highest = top[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int behind = positions[half] - (first + own_key(i));
        own[i] = behind >= 0 && behind < job.p.heads.reach() ? scale * scores[i / 2][2 * half + i % 2] : -INFINITY;
        highest = fmaxf(highest, own[i]);
      }
      highest = warp_reduce<Max>(highest, kQuad);
      const float kept = exp_for<T>(top[half] - highest);
      top[half] = highest;
      sum[half] *= kept;
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[half] += weights[i / 2 * 4 + 2 * half + i % 2] = exp_for<T>(own[i] - highest);
#pragma unroll
      for (int i = 0; i < 2 * kChunks * kPack; ++i) out[i / 2 / kPack][i / 2 % kPack][2 * half + i % 2] *= kept;
    }
    const Pack<T> rounded = cast<T>(weights);
    return reinterpret_cast<const uint4&>(rounded);
  }
};

template <class T, int kChunks>
__global__ void __launch_bounds__(kPagedWarps* kWarp, kChunks <= 2 ? kPagedResident : 1) attend_kernel(Problem<T> p) {
  __shared__ alignas(16) QueryTile<T, kChunks> queries;
  __shared__ alignas(16) T newest[2][kChunks * kChunk];  // the key and the value of a token that is being decoded
  extern __shared__ float of_warps[];
  let_next_kernel_start();
  const Job<T> job(p);
  const bool idle = static_cast<int>(blockIdx.y) >= job.splits;
  const bool decodes = p.slots.length == 1;
  const float* cos_sin = p.cos_sin == nullptr ? nullptr : p.cos_sin + int64_t{job.start} * job.size;
  const int own_first = (job.first_tile + warp()) * kPagedTile;
  const int end = job.end_tile * kPagedTile;
  KeyTile<T, kChunks> tile{};
  if (decodes && !idle) {  // earlier passes wrote these keys, but for the newest, which is replaced below
    if (own_first < end) tile.fetch(job, own_first);
    if (threadIdx.x == 0 && cos_sin != nullptr) prefetch(cos_sin, job.size * sizeof(float));
    if (threadIdx.x < 2 && p.key_gain != nullptr)
      prefetch(threadIdx.x == 0 ? p.query_gain : p.key_gain, job.size * sizeof(T));
  }
  T* newest_in_cache = job.key(job.last);
  await_earlier_kernels();
  if (idle) return;
  if (!decodes && own_first < end) tile.fetch(job, own_first);

  const bool stores = decodes && static_cast<int>(blockIdx.y) == job.splits - 1;
  for (int i = warp(); i < job.queries + (stores ? 2 : 0); i += warps_per_block()) {
    const bool is_query = i < job.queries;
    const bool is_value = i > job.queries;
    const int offset = is_value ? job.value_offset() : 0;
    const int64_t column = is_query ? job.column(i) : p.heads.key_column() + job.head * job.size + offset;
    copy_head<kChunks>(p, p.qkv + job.row(is_query ? i : 0) * p.heads.columns() + column,
                       is_query ? queries[i] : newest[is_value ? 1 : 0],
                       is_value ? nullptr : (is_query ? p.query_gain : p.key_gain), is_value ? nullptr : cos_sin);
  }
  __syncthreads();
  if (stores && warp() < 2 && lane() * kPack < job.size)
    write_pack(newest_in_cache + warp() * job.value_offset() + lane() * kPack,
               read_pack(newest[warp()] + lane() * kPack));

  Accumulator<T, kChunks> accumulator;
  const int positions[2] = {job.position(quad()), job.position(quad() + 8)};
  for (int first = own_first; first < end;) {
    if (decodes && job.last - first < kPagedTile)
      tile.load(job.size, kChunks * kChunk, job.last - first, [&](int) { return newest[0]; });
    accumulator.add_tile(job, queries, positions, tile, first);
    first += warps_per_block() * kPagedTile;
    if (first >= end) break;
    tile.fetch(job, first);
  }
  const int stride = p.grid.rows * (job.size + 2);
  accumulator.store(job, of_warps + warp() * stride);
  __syncthreads();

  for (int i = static_cast<int>(threadIdx.x); i < job.queries * job.size; i += static_cast<int>(blockDim.x)) {
    const int query = i / job.size;
    const int channel = i % job.size;
    const Joined joined =
        join_partials<T>(of_warps + query * (job.size + 2), warps_per_block(), stride, job.size, channel);
    if (job.splits == 1) {
      job.out(query)[channel] = static_cast<T>(joined.value / joined.sum);
    } else {
      float* to = job.partials() + blockIdx.y * stride + query * (job.size + 2);
      to[channel] = joined.value;
      if (channel == 0) end_partial(to, job.size, joined.top, joined.sum);
    }
  }
}

template <class T>
__global__ void join_splits_kernel(Problem<T> p) {
  let_next_kernel_start();
  const Job<T> job(p);
  await_earlier_kernels();
  const auto query = static_cast<int>(blockIdx.z);
  if (job.splits == 1 || query >= job.queries) return;
  for (auto channel = static_cast<int>(threadIdx.x); channel < job.size; channel += static_cast<int>(blockDim.x)) {
    const Joined joined = join_partials<T>(job.partials() + query * (job.size + 2), job.splits,
                                           p.grid.rows * (job.size + 2), job.size, channel);
    job.out(query)[channel] = static_cast<T>(joined.value / joined.sum);
  }
}

}  // namespace

void attend_on_tensor_cores(const PagedAttention& op, Context& context) {
  with_narrow_type(op.qkv.dtype, [&](auto zero) {
    using T = decltype(zero);
    ScratchArena arena(context.scratch);
    const PagedGrid grid(arena, context.abilities, op);
    const Problem<T> p{op.heads,
                       op.slots.view(),
                       grid,
                       op.qkv.data<T>(),
                       op.out.data<T>(),
                       op.cache.data<T>(),
                       op.cos_sin.data<float>(),
                       op.norm.enabled,
                       op.norm.epsilon,
                       op.norm.query_gain.data<T>(),
                       op.norm.key_gain.data<T>()};
    const int64_t size = op.heads.size;
    const auto kernel =
        size <= kChunk ? attend_kernel<T, 1> : (size <= 2 * kChunk ? attend_kernel<T, 2> : attend_kernel<T, 4>);
    const auto shared_bytes = static_cast<int>((size + 2) * grid.warps * grid.rows * sizeof(float));
    fit(context, kernel, grid.warps * kWarp, shared_bytes);
    launch_early(context, kernel, {dim3(grid.blocks, grid.splits), grid.warps * kWarp, shared_bytes}, p);
    if (grid.splits > 1) launch_early(context, join_splits_kernel<T>, {dim3(grid.blocks, 1, grid.rows), 4 * kWarp}, p);
  });
}

}  // namespace lmsmith::cuda
