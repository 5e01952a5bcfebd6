// Sparse attention that does only the chosen work, and adds in a fixed order.
//
// A block owns one chunk of one head's keys. It gathers the queries that chose that chunk, in order and 64 at a time,
// and leaves each a partial result in the slot of that choice. Another kernel then joins each query's slots. On the way
// back, the chunk's own gradients stay in the block's registers. A popular chunk is shared by several blocks.
//
// On Hopper, short sequences only choose here, and then go through the dense kernels with a mask.
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/kernels/async_copy.cuh"
#include "backends/cuda/kernels/fragment.cuh"
#include "backends/cuda/rwkv/sparse_choosers.cuh"

namespace lmsmith::cuda {
namespace chosen {
namespace {

constexpr int kParts = kHead / kSide;
constexpr int kThreads = kParts * kWarp;
constexpr int kSharers = kHead / kPack;                // threads that move one row
constexpr int kPasses = kChunk * kSharers / kThreads;  // in which a block moves a tile
static_assert(kChunk == kHead, "one shape of tile serves keys, queries and scores");

template <class O>
using Square = Tile<O, kChunk, kHead>;
using Band = Floats[kParts];  // a warp's 16 rows of a square

// Of the chunks that are whole. A warp takes one.
template <class T>
__global__ void means_kernel(Problem<T> p, float* means) {
  constexpr int kRowsAtOnce = kWarp / kSharers;
  if (thread_index() / kWarp >= int64_t{p.chunks.count} * p.heads) return;
  const Task<T> task(p, thread_index() / kWarp);
  const int chunk = task.index;
  if ((chunk + 1) * kChunk > task.length) return;
  const int col = lane() % kSharers * kPack;
  const T* keys = task.key(chunk * kChunk + lane() / kSharers) + col;
  const int64_t stride = 3 * p.width();
  Floats mean{};
#pragma unroll 8
  for (int s = 0; s < kChunk; s += kRowsAtOnce) {
    const Floats key = widen(read_pack(keys + s * stride));
#pragma unroll
    for (int j = 0; j < kPack; ++j) mean[j] += key[j] / kChunk;
  }
#pragma unroll
  for (float& value : mean.at) value = warp_reduce(value, kWarp, kSharers);
  if (lane() < kSharers) write_pack(means + task.mean_offset(chunk) + col, mean);
}

// Sixteen rows of a head, from `row(i)`. Their channels are out of order, which a sum over them does not mind.
template <class Row>
__device__ void read_band(Band& band, Row row) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int e = i / 2 * 2;
    const Floats values = widen(read_pack(row(fragment_row(e)) + (lane() % 4 + i % 2 * 4) * kPack));
#pragma unroll
    for (int j = 0; j < kPack; ++j) band[i % 2 * 2 + j / 4][e + j % 2 + (j & 2) * 2] = values[j];
  }
}

// A warp scores 32 queries of one task against 16 means at a time, and each lane then chooses for one query.
template <class T>
__global__ void __launch_bounds__(kThreads) choose_kernel(Problem<T> p, const float* means) {
  using O = OperandOf<T>;
  constexpr int kTerms = sizeof(O) == 2 ? 3 : 1;  // of type O, whose sum is a mean to its last bit
  __shared__ Tile<float, kThreads, kSide> scores;
  if (thread_index() / kChunk >= int64_t{p.chunks.count} * p.heads) return;
  const Task<T> task(p, thread_index() / kChunk);
  const int row = task.index * kChunk + static_cast<int>(thread_index() % kChunk);
  if (row - lane() >= task.length) return;
  Fragment<O> queries[2][kParts];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Band band;
    read_band(band,
              [&](int i) { return p.qkv + task.offset(min(row - lane() + kSide * half + i, task.length - 1), 3); });
#pragma unroll
    for (int part = 0; part < kParts; ++part) queries[half][part] = cast<O>(band[part]);
  }

  const float* first_mean = means + task.mean_offset(0);
  Chooser chooser(task.index);
  for (int first = 0; first < task.index; first += kSide) {
    Band rest;
    read_band(rest, [&](int i) { return first_mean + int64_t{min(first + i, task.index - 1)} * p.width(); });
    Floats sums[2] = {};
#pragma unroll
    for (int i = 0; i < kTerms * kParts; ++i) {
      const int part = i % kParts;
      const Fragment<O> term = cast<O>(rest[part]);
#pragma unroll
      for (int half = 0; half < 2; ++half) add_product(sums[half], queries[half][part], term);
#pragma unroll
      for (int e = 0; e < kPack; ++e) rest[part][e] -= widen(term)[e];
    }
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) scores.set(2 * warp() + half, 0, sums[half]);
    __syncwarp();
    const Floats own[] = {read_pack(&scores.at[threadIdx.x][0]), read_pack(&scores.at[threadIdx.x][kPack])};
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      if (first + i < task.index) chooser.offer(first + i, own[i / kPack][i % kPack]);
    }
  }
  if (row < task.length) p.choices[task.query(row)] = chooser.choice;
}

template <class O>
struct ForwardTiles {
  Square<O> keys, values, queries;
  int rows[2][kChunk];  // in turn, since a warp may still be reading the last
  int slots[kChunk];
};

template <class O>
struct BackwardTiles : ForwardTiles<O> {
  Square<O> d_out, scores;  // the second holds the results first
  float expected[kChunk], log_sum[kChunk];
};

// A block's chunk, and the queries that it has gathered.
template <class T>
class Gatherer {
 public:
  using O = OperandOf<T>;

  __device__ Gatherer(const Problem<T>& p, ForwardTiles<O>& tiles, Share share)
      : task(p, share.task), chunk(task.index), p_(p), tiles_(tiles), choosers_(task) {
    choosers_.skip(share.index * kQueriesPerShare);
  }

  // Stages the next queries, if there are any; with the first come the keys and values. The caller awaits them.
  __device__ bool next() {
    if (turn_ == kQueriesPerShare / kChunk) return false;
    const bool first = turn_++ == 0;
    const auto own = static_cast<int>(threadIdx.x);
    int own_row = 0;
    count_ = choosers_.take(own % kChunk, own_row);
    if (own < count_) tiles_.rows[turn_ % 2][own] = own_row;
    const Choice choice = own < count_ ? p_.choices[task.query(own_row)] : Choice{};
    __syncthreads();
    if (count_ == 0) return false;
    if (first) {
      const auto key = [&](int i) { return chunk * kChunk + i < task.length ? task.key(chunk * kChunk + i) : nullptr; };
      stage(tiles_.keys, key);
      stage(tiles_.values, [&](int i) { return key(i) == nullptr ? nullptr : key(i) + p_.width(); });
    }
    stage(tiles_.queries, [&](int i) { return has(i) ? p_.qkv + task.offset(row(i), 3) : nullptr; });
#pragma unroll
    for (int i = 0; i < kBudget; ++i) {
      if (own < count_ && choice.chunk[i] == chunk) tiles_.slots[own] = i;
    }
    return true;
  }

  __device__ bool has(int i) const { return i < count_; }
  __device__ int row(int i) const { return tiles_.rows[turn_ % 2][i]; }
  __device__ int64_t slot(int i) const { return task.query(row(i)) * kBudget + tiles_.slots[i]; }

  // This thread's share of what was staged.
  __device__ static void await() {
    if constexpr (std::is_same_v<T, Bf16>) await_own_copies();
  }

  // From `source(row)`, or zeros where that is null.
  template <class Source>
  __device__ void stage(Square<O>& tile, Source source) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int i = (pass * kThreads + static_cast<int>(threadIdx.x)) / kSharers;
      const int col = static_cast<int>(threadIdx.x) % kSharers * kPack;
      const T* from = source(i);
      if constexpr (std::is_same_v<T, Bf16>) {
        start_copy<16>(__cvta_generic_to_shared(&tile.at[i][col]), from == nullptr ? p_.qkv : from + col,
                       from != nullptr);
      } else {
        write_pack(&tile.at[i][col], cast<O>(from == nullptr ? Pack<T>{} : read_pack(from + col)));
      }
    }
  }

  // This warp's rows of a b^T.
  __device__ static void multiply(Band& sums, const Square<O>& a, const Square<O>& b) {
#pragma unroll
    for (int k = 0; k < kParts; ++k) {
      const Fragment<O> left = a.part(warp(), k);
#pragma unroll
      for (int j = 0; j < kParts; ++j) add_product(sums[j], left, b.right(j, k));
    }
  }

  // -infinity for a key after the query. A row with no query sees the first key alone.
  __device__ void score(Band& scores) const {
    multiply(scores, tiles_.queries, tiles_.keys);
#pragma unroll
    for (int e = 0; e < kPack; ++e) {
      const int last = has(own(e)) ? row(own(e)) - chunk * kChunk : 0;
#pragma unroll
      for (int j = 0; j < kParts; ++j)
        scores[j][e] = kSide * j + fragment_col(e) <= last ? kScale * scores[j][e] : -INFINITY;
    }
  }

  // Writes weights b to the queries' slots.
  __device__ void leave_partials(const Band& weights, const Square<O>& b) const {
#pragma unroll
    for (int j = 0; j < kParts; ++j) {
      Floats sums{};
#pragma unroll
      for (int k = 0; k < kParts; ++k) add_product(sums, cast<O>(weights[k]), b.right_transposed(k, j));
      const Pack<T> rounded = cast<T>(sums);
#pragma unroll
      for (int e = 0; e < kPack; e += 2) {
        if (has(own(e))) write_pair(p_.partials + slot(own(e)) * kHead + kSide * j + fragment_col(e), rounded, e);
      }
    }
  }

  __device__ static int own(int e) { return kSide * warp() + fragment_row(e); }

  Task<T> task;
  int chunk;

 private:
  const Problem<T>& p_;
  ForwardTiles<O>& tiles_;
  Choosers<T> choosers_;
  int turn_ = 0, count_ = 0;
};

// Calls body(value) for this lane's elements of the row that element `e` of a fragment is in.
template <class Body>
__device__ void for_each_in_row(Band& band, int e, Body body) {
#pragma unroll
  for (int i = 0; i < 4 * kParts; ++i) body(band[i / 4][e + i % 2 + (i & 2) * 2]);
}

template <class T>
__global__ void __launch_bounds__(kThreads) attend_kernel(TileSpace<ForwardTiles<OperandOf<T>>> space, Problem<T> p) {
  auto& tiles = space.get();
  const Share share = own_share(p);
  if (share.task < 0) return;
  for (Gatherer<T> queries(p, tiles, share); queries.next();) {
    queries.await();
    __syncthreads();
    Band weights = {};
    queries.score(weights);
#pragma unroll
    for (int e = 0; e <= 2; e += 2) {
      float top = -INFINITY;
      float sum = 0;
      for_each_in_row(weights, e, [&](float score) { top = fmaxf(top, score); });
      top = warp_reduce<Max>(top, 4);
      for_each_in_row(weights, e, [&](float& score) { sum += score = exp_for<T>(score - top); });
      sum = warp_reduce(sum, 4);
      for_each_in_row(weights, e, [inverse = 1 / sum](float& weight) { weight *= inverse; });
      if (lane() % 4 == 0 && queries.has(queries.own(e)))
        p.partial_log_sums[queries.slot(queries.own(e))] = top + logf(sum);
    }
    queries.leave_partials(weights, tiles.values);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(OperandOf<T>) == 2 ? 3 : 2)
    attend_backward_kernel(TileSpace<BackwardTiles<OperandOf<T>>> space, Problem<T> p, const T* d_out, T* d_qkv) {
  using O = OperandOf<T>;
  auto& tiles = space.get();
  Band d_keys = {};
  Band d_values = {};
  // sums += scores^T b, for this warp's keys.
  const auto add_to_keys = [&](Band& sums, const Band& scores, const Square<O>& b) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kParts; ++j) tiles.scores.set(warp(), j, cast<O>(scores[j]));
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kParts; ++k) {
      const Fragment<O> left = tiles.scores.transposed(k, warp());
#pragma unroll
      for (int j = 0; j < kParts; ++j) add_product(sums[j], left, b.right_transposed(k, j));
    }
  };
  const Share share = own_share(p);
  if (share.task < 0) return;
  Gatherer<T> queries(p, tiles, share);
  while (queries.next()) {
    queries.stage(tiles.d_out,
                  [&](int i) { return queries.has(i) ? d_out + queries.task.offset(queries.row(i), 1) : nullptr; });
    queries.stage(tiles.scores,
                  [&](int i) { return queries.has(i) ? p.out + queries.task.offset(queries.row(i), 1) : nullptr; });
    if (const auto i = static_cast<int>(threadIdx.x); i < kChunk)
      tiles.log_sum[i] = queries.has(i) ? p.log_sum[queries.task.query(queries.row(i))] : INFINITY;
    queries.await();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int i = (pass * kThreads + static_cast<int>(threadIdx.x)) / kSharers;
      const int col = static_cast<int>(threadIdx.x) % kSharers * kPack;
      const Floats out = widen(read_pack(&tiles.scores.at[i][col]));
      const Floats d = widen(read_pack(&tiles.d_out.at[i][col]));
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kPack; ++j) sum += out[j] * d[j];
      sum = warp_reduce(sum, kSharers);
      if (col == 0) tiles.expected[i] = sum;
    }
    __syncthreads();
    Band weights = {};
    Band d_scores = {};
    queries.score(weights);
    queries.multiply(d_scores, tiles.d_out, tiles.values);
#pragma unroll
    for (int i = 0; i < kParts * kPack; ++i) {
      float& weight = weights[i / kPack][i % kPack];
      float& d_score = d_scores[i / kPack][i % kPack];
      weight = exp_for<T>(weight - tiles.log_sum[queries.own(i)]);
      d_score = kScale * weight * (d_score - tiles.expected[queries.own(i)]);
    }
    add_to_keys(d_values, weights, tiles.d_out);
    add_to_keys(d_keys, d_scores, tiles.queries);
    queries.leave_partials(d_scores, tiles.keys);
  }
#pragma unroll
  for (int i = 0; i < kParts * kPack; i += 2) {
    const int position = queries.chunk * kChunk + queries.own(i);
    if (position >= queries.task.length) continue;
    T* to = share.index == 0 ? d_qkv + queries.task.offset(position, 3) + p.width()
                             : p.extra_sums + (int64_t{blockIdx.x} * kChunk + queries.own(i)) * 2 * kHead;
    to += i / kPack * kSide + fragment_col(i % kPack);
    write_pair(to, cast<T>(d_keys[i / kPack]), i % kPack);
    write_pair(to + (share.index == 0 ? p.width() : kHead), cast<T>(d_values[i / kPack]), i % kPack);
  }
}

// A block takes one task.
template <class T>
__global__ void add_extras_kernel(Problem<T> p, T* d_qkv) {
  const ExtraRange extras = p.extras_of[blockIdx.x];
  if (extras.count == 0) return;
  const Task<T> task(p, int64_t{blockIdx.x});
  constexpr int kSize = kChunk * 2 * kHead;  // a chunk that later ones have chosen is whole
  for (int i = static_cast<int>(threadIdx.x) * kPack; i < kSize; i += static_cast<int>(blockDim.x) * kPack) {
    T* to = d_qkv + task.offset(task.index * kChunk + i / (2 * kHead), 3) + (1 + i / kHead % 2) * p.width() + i % kHead;
    Floats sums = widen(read_pack(to));
#pragma unroll 4
    for (int64_t extra = extras.first; extra < extras.first + extras.count; ++extra) {
      const Floats more = widen(read_pack(p.extra_sums + extra * kSize + i));
#pragma unroll
      for (int j = 0; j < kPack; ++j) sums[j] += more[j];
    }
    write_pack(to, cast<T>(sums));
  }
}

// Into a matrix of `parts` widths. Results are weighted by their share of the softmax; gradients are only added.
template <class T>
__global__ void __launch_bounds__(kThreads) join_kernel(Problem<T> p, T* to, int parts) {
  const Task<T> task(p, int64_t{blockIdx.x});
  const int col = static_cast<int>(threadIdx.x) % kSharers * kPack;
  const int end = min((task.index + 1) * kChunk, task.length);
  for (int row = task.index * kChunk + static_cast<int>(threadIdx.x) / kSharers; row < end;
       row += kThreads / kSharers) {
    const int64_t index = task.query(row);
    const Choice choice = p.choices[index];
    const bool weighted = p.partial_log_sums != nullptr;
    Pack<T> partials[kBudget];
    float log_sums[kBudget];
    float top = -INFINITY;
#pragma unroll
    for (int slot = 0; slot < kBudget; ++slot) {
      const bool used = choice.chunk[slot] >= 0;
      partials[slot] = used ? read_pack(p.partials + (index * kBudget + slot) * kHead + col) : Pack<T>{};
      log_sums[slot] = used && weighted ? p.partial_log_sums[index * kBudget + slot] : -INFINITY;
      top = fmaxf(top, log_sums[slot]);
    }
    float sum = 0;
#pragma unroll
    for (const float log_sum : log_sums) sum += exp_for<T>(log_sum - top);
    Floats joined{};
#pragma unroll
    for (int slot = 0; slot < kBudget; ++slot) {
      const float share = weighted ? exp_for<T>(log_sums[slot] - top) / sum : 1;
      const Floats partial = widen(partials[slot]);
#pragma unroll
      for (int j = 0; j < kPack; ++j) joined[j] += share * partial[j];
    }
    write_pack(to + task.offset(row, parts) + col, cast<T>(joined));
    if (weighted && col == 0) p.log_sum[index] = top + logf(sum);
  }
}

void forward(const SparseAttention& op, Context& context) {
  with_type(op.layer.qkv.dtype, [&](auto zero) {
    using T = decltype(zero);
    Problem<T> p(op.layer);
    launch_each(context, means_kernel<T>, p.tasks() * kWarp, p, op.means.data<float>());
    launch_each(context, choose_kernel<T>, p.tasks() * kChunk, p, op.means.data<float>());
    if constexpr (hopper::kBuilt) {
      const Layer& layer = op.layer;
      if (hopper_takes(context.abilities, layer))
        return hopper::attend({heads_of(layer), layer.length, layer.qkv, layer.out, layer.log_sum}, context, p.choices);
    }
    ScratchArena arena(context.scratch);
    const SparseScratch scratch{arena, context.abilities, op.layer};
    p.use(scratch);
    list_choosers(context, p);
    p.partial_log_sums = scratch.log_sums;
    launch_tiled(context, attend_kernel<T>, p.most_extras + p.tasks(), kThreads, scratch.spilled, p);
    launch(context, join_kernel<T>, {dim3(p.tasks()), kThreads}, p, p.out, 1);
  });
}

void backward(const SparseAttentionBackward& op, Context& context) {
  if constexpr (hopper::kBuilt) {
    if (const Layer& layer = op.layer; hopper_takes(context.abilities, layer)) {
      return hopper::attend_backward(
          {heads_of(layer), layer.length, layer.qkv, layer.out, layer.log_sum, op.d_out, op.d_qkv}, context,
          layer.choices.data<Choice>());
    }
  }
  with_type(op.d_out.dtype, [&](auto zero) {
    using T = decltype(zero);
    ScratchArena arena(context.scratch);
    Problem<T> p(op.layer);
    const SparseScratch scratch{arena, context.abilities, op.layer};
    p.use(scratch);
    list_choosers(context, p);
    launch_tiled(context, attend_backward_kernel<T>, p.most_extras + p.tasks(), kThreads, scratch.spilled, p,
                 op.d_out.data<T>(), op.d_qkv.data<T>());
    launch(context, add_extras_kernel<T>, {dim3(p.tasks()), kThreads}, p, op.d_qkv.data<T>());
    launch(context, join_kernel<T>, {dim3(p.tasks()), kThreads}, p, op.d_qkv.data<T>(), 3);
  });
}

}  // namespace
}  // namespace chosen

void add_sparse_attention_kernels(Kernels& kernels) {
  kernels.add(chosen::forward);
  kernels.add(chosen::backward);
}

}  // namespace lmsmith::cuda
