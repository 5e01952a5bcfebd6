// WKV7 in chunks of 16 tokens, as matrix products: what its forward and backward kernels share.
//
// With L the log-decays summed from the chunk's start, and one token in each row,
//   A = alpha exp(L - log_decay)    R = r exp(L)    B = beta exp(-L)    K = k exp(-L)    E = exp(L of the last token)
//   M_ab = below(A B^T)    M_ak = below(A K^T)    M_rb = up_to(R B^T)    M_rk = up_to(R K^T)    T = (I - M_ab)^-1
//   U = T (A S^T + M_ak V)    Y = R S^T + M_rb U + M_rk V    S <- (S + U^T B + V^T K) E
// where below() keeps what lies under the diagonal, and up_to() the diagonal too.
//
// A block of four warps runs one head. For the gates a thread has eight channels of one token; for the products a warp
// has 16 rows of the state, which never leave its registers. Where there are too few heads to fill the GPU, sequences
// are cut into segments. The recurrence is linear, S_end = S_start P + Q, so a first launch finds every segment's P and
// Q, and a second starts each segment from the state that those give.
#pragma once

#include "backends/cuda/kernels/async_copy.cuh"
#include "backends/cuda/kernels/fragment.cuh"
#include "backends/cuda/kernels/tiling.cuh"
#include "ops/wkv_token.h"

namespace lmsmith::cuda::chunked {

using namespace wkv;

constexpr int kParts = kHead / kSide;  // fragments along a head, and warps
constexpr int kThreads = kParts * kWarp;
constexpr int kSharers = kHead / kPack;  // threads that share a token
static_assert(kChunk == kSide && kThreads == kChunk * kSharers);

template <class T>
constexpr int kResidentBlocks = sizeof(OperandOf<T>) == 2 ? 4 : 2;  // of every kernel but the main backward one

template <class T>
struct Math {
  using Real = float;
  static constexpr int kCount = kPack;
  __device__ static float of(double x) { return static_cast<float>(x); }
  __device__ static float sigmoid(float x) { return __fdividef(1, 1 + exp_for<T>(-x)); }
  __device__ static float inverse_root(float x) { return rsqrtf(x); }
  __device__ static float total(float x) { return warp_reduce(x, kSharers); }
};
template <class T>
using Channels = Row<Math<T>>;

template <class T, class From>
__device__ Channels<T> channels_of(const Pack<From>& pack) {
  const Floats wide = widen(pack);
  return Channels<T>::from([&](int j) { return wide[j]; });
}
template <class To, class T>
__device__ Pack<To> packed(const Channels<T>& row) {
  Floats wide;
#pragma unroll
  for (int j = 0; j < kPack; ++j) wide[j] = row.at[j];
  return cast<To>(wide);
}
template <class T>
__device__ Channels<T> exp_of(const Channels<T>& x, float sign = 1) {
  return Channels<T>::from([&](int j) { return exp_for<T>(sign * x.at[j]); });
}

__device__ inline int own_token() { return static_cast<int>(threadIdx.x / kSharers); }
__device__ inline int own_channel() { return static_cast<int>(threadIdx.x % kSharers) * kPack; }

using State = Floats[kParts];  // this warp's rows

template <class T>
struct Problem {
  using O = OperandOf<T>;
  const T* in[kInputs];
  const T* vectors[kVectors];
  T* read_out;
  O* states;
  Tiling chunks, segments;
  int heads;
  O (*transitions)[kHead * kHead];  // P of each segment, which training keeps behind the states
  float* sources;                   // Q, as the lanes hold it

  Problem(const Layer& layer, const WkvScratch& scratch)
      : read_out(layer.read_out.data<T>()),
        states(layer.states.data<O>()),
        chunks(layer.tiling()),
        segments(scratch.segments),
        heads(static_cast<int>(layer.heads())),
        transitions(static_cast<decltype(transitions)>(
            layer.states ? layer.states.slice_rows(chunks.count * layer.width(), 0).data() : scratch.transitions)),
        sources(scratch.sources) {
    for (int i = 0; i < kInputs; ++i) in[i] = layer.in[i].data<T>();
    for (int i = 0; i < kVectors; ++i) vectors[i] = layer.vectors[i].data<T>();
  }

  __device__ bool blends() const { return in[kBlend] != nullptr; }
  __device__ float* source(int64_t task, int part) const {
    return sources + ((task * kParts + part) * kThreads + threadIdx.x) * kPack;
  }
};

// The compiler then knows that all lanes agree, which spares each thread the registers.
__device__ inline SequenceTile in_uniform_registers(SequenceTile tile) {
  for (int* value : {&tile.sequence, &tile.first_row, &tile.length, &tile.index, &tile.count})
    *value = __shfl_sync(kAllLanes, *value, 0);
  return tile;
}

// One segment of one head of one sequence. The next segment's task is `heads` further on.
template <class T>
struct Task {
  __device__ Task(const Problem<T>& problem, unsigned number)
      : p(problem),
        index(number),
        segment(in_uniform_registers(find_tile(p.segments, static_cast<int>(number / p.heads)))),
        column(static_cast<int>(number % p.heads) * kHead),
        first_chunk(segment.index * (p.segments.size / kChunk)),
        end_chunk(min(first_chunk + p.segments.size / kChunk, (segment.length + kChunk - 1) / kChunk)),
        first_state(__shfl_sync(kAllLanes, p.chunks.first_tile(segment.sequence), 0)) {}

  // Of this thread's channels.
  __device__ int64_t offset(int chunk) const {
    return int64_t{segment.first_row + chunk * kChunk + own_token()} * (p.heads * kHead) + (column + own_channel());
  }
  __device__ bool has_token(int chunk) const { return chunk >= 0 && chunk * kChunk + own_token() < segment.length; }

  // Kept as the lanes hold it.
  __device__ OperandOf<T>* kept_state(int chunk, int part) const {
    const int64_t row = int64_t{first_state + chunk} * (p.heads * kHead) + column;
    return p.states + row * kHead + (part * kThreads + threadIdx.x) * kPack;
  }

  const Problem<T>& p;
  unsigned index;
  SequenceTile segment;
  int column, first_chunk, end_chunk, first_state;
};

// A thread's packs of the next chunk, on their way. In bf16 they come into shared memory. Other types leave no room
// there, and get only as far as the L2 cache.
template <class T, int kCount, bool = std::is_same_v<T, Bf16>>
struct Lookahead {
  __device__ void request(int /*which*/, const T* from, bool present) {
    if (present) asm volatile("prefetch.global.L2 [%0];" : : "l"(from));
  }
  __device__ void await() const {}
  __device__ Pack<T> take(int /*which*/, const T* from, bool present) const {
    return present ? read_pack(from) : Pack<T>{};
  }
};
template <class T, int kCount>
struct Lookahead<T, kCount, true> {
  Pack<T> at[kCount][kThreads];

  __device__ void request(int which, const T* from, bool present) {
    start_copy<16>(__cvta_generic_to_shared(&at[which][threadIdx.x]), from, present);
  }
  __device__ void await() const { await_own_copies(); }
  __device__ Pack<T> take(int which, const T* /*from*/, bool /*present*/) const {
    return read_pack(at[which][threadIdx.x].at);
  }
};

// Those that are `unwanted` read as zeros.
template <class T, class... Unwanted>
__device__ void request_inputs(const Task<T>& task, Lookahead<T, kInputs>& ahead, int chunk, Unwanted... unwanted) {
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    const bool wanted = ((i != unwanted) && ...) && (i < kBlend || task.p.blends());
    ahead.request(i, task.p.in[i] + task.offset(chunk), wanted && task.has_token(chunk));
  }
}

// Four Panels whose products make four Triangles, the first two without their diagonals.
enum PanelName : uint8_t { kA, kR, kB, kK };
enum TriangleName : uint8_t { kAB, kAK, kRB, kRK };
template <class O>
using Panel = Tile<O, kChunk, kHead>;
template <class O>
using Triangle = Tile<O, kChunk, kChunk>;

template <class O>
struct ChunkTiles {
  Panel<O> keys[4];
  Triangle<O> m[4];  // with T in the place of M_ab
  Triangle<float> m_ab;
  alignas(16) float vectors[kVectors][2][kSharers][kPack / 2];  // in halves, which a warp reads without conflicts
  alignas(16) float warp_decay[kParts][kHead];
  alignas(16) float e[kHead];
  float own_share[kChunk];  // the diagonal of M_rk
};

// Under a branch, the compiler would move the words' making there too, and keep all that they are made from until then.
__device__ inline void store_if(bool wanted, uint4* to, uint4 words) {
  asm volatile("{ .reg .pred on; setp.ne.b32 on, %5, 0; @on st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(static_cast<int>(wanted)));
}

// A token past the sequence's end reads as zeros.
template <class T>
class Place {
 public:
  __device__ Place(const Task<T>& task, const ChunkTiles<OperandOf<T>>& tiles, const Lookahead<T, kInputs>& ahead,
                   int chunk)
      : offset(task.offset(chunk)), present(task.has_token(chunk)), tiles_(tiles), blends_(task.p.blends()) {
    ahead.await();
#pragma unroll
    for (int i = 0; i < kInputs; ++i)
      inputs_[i] = ahead.take(i, task.p.in[i] + offset, present && (i < kBlend || blends_));
  }

  __device__ void write(T* matrix, const Channels<T>& values) const {
    const Pack<T> pack = packed<T>(values);
#pragma unroll
    for (size_t i = 0; i < sizeof pack / sizeof(uint4); ++i)
      store_if(present, reinterpret_cast<uint4*>(matrix + offset) + i, reinterpret_cast<const uint4*>(&pack)[i]);
  }

  __device__ bool blends() const { return blends_; }
  __device__ Channels<T> input(Input which) const { return channels_of<T>(inputs_[which]); }
  __device__ Channels<T> vector(Vector which) const {
    const float4 low = *reinterpret_cast<const float4*>(tiles_.vectors[which][0][threadIdx.x % kSharers]);
    const float4 high = *reinterpret_cast<const float4*>(tiles_.vectors[which][1][threadIdx.x % kSharers]);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  int64_t offset;
  bool present;

 private:
  const ChunkTiles<OperandOf<T>>& tiles_;
  bool blends_;
  Pack<T> inputs_[kInputs];
};

template <class T>
__device__ void stage_vectors(const Task<T>& task, ChunkTiles<OperandOf<T>>& tiles) {
  const auto j = static_cast<int>(threadIdx.x);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (j >= kHead || task.p.vectors[i] == nullptr) continue;
    tiles.vectors[i][j / 4 % 2][j / kPack][j % 4] = static_cast<float>(task.p.vectors[i][task.column + j]);
  }
  __syncthreads();
}

template <class O, class T>
__device__ void put(Panel<O>& panel, const Channels<T>& values) {
  write_pack(&panel.at[own_token()][own_channel()], packed<O>(values));
}
template <class T, class O>
__device__ Channels<T> get(const Panel<O>& panel) {
  return channels_of<T>(read_pack(&panel.at[own_token()][own_channel()]));
}

// Writes A, R, B, K and E after a barrier, and returns L.
template <class T>
__device__ Channels<T> stage_keys(const Step<Math<T>>& step, bool present, ChunkTiles<OperandOf<T>>& tiles) {
  const Channels<T> own = step.log_decay * (present ? 1.0F : 0.0F);
  // From unrounded factors: a sequence's first read-out is this alone, and the GroupNorm magnifies it where it is
  // small.
  const float own_share = (step.r * step.k).sum();
  Channels<T> sum = own;
#pragma unroll
  for (int distance = kSharers; distance < kWarp; distance *= 2) {
#pragma unroll
    for (float& value : sum.at) {
      const float earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (lane() >= distance) value += earlier;
    }
  }
  if (lane() >= kWarp - kSharers) write_pack(&tiles.warp_decay[warp()][own_channel()], packed<float>(sum));
  __syncthreads();
#pragma unroll
  for (int w = 0; w < kParts - 1; ++w) {
    if (w < warp()) sum = sum + channels_of<T>(read_pack(&tiles.warp_decay[w][own_channel()]));
  }
  const Channels<T> shrunk = exp_of(sum);
  const Channels<T> grown = exp_of(sum, -1);
  put(tiles.keys[kA], step.alpha * exp_of(sum - own));
  put(tiles.keys[kR], step.r * shrunk);
  put(tiles.keys[kB], step.beta * grown);
  put(tiles.keys[kK], step.k * grown);
  if (own_channel() == 0) tiles.own_share[own_token()] = own_share;
  if (own_token() == kChunk - 1) write_pack(&tiles.e[own_channel()], packed<float>(shrunk));
  return sum;
}

// The masks select, so that nothing of a later token gets through, whatever its value.
template <class O>
__device__ Floats masked_product(const Panel<O>* panels, int which) {
  Floats sums{};
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    add_product(sums, panels[which / 2].part(0, part), panels[2 + which % 2].right(0, part));
#pragma unroll
  for (int e = 0; e < kPack; ++e) sums[e] = under_diagonal(e) + which / 2 > 0 ? sums[e] : 0;
  return sums;
}

// Each warp makes one, and they take turns at the slow one. T comes from substitution in fp32: the product
// (I + M)(I + M^2)... is quicker, but loses every digit when keys repeat.
template <class O>
__device__ void stage_triangles(ChunkTiles<O>& tiles, int chunk) {
  const int which = (warp() + chunk) & (kParts - 1);
  Floats m = masked_product(tiles.keys, which);
#pragma unroll
  for (const int e : {0, 1, 6, 7}) {
    if (which == kRK && under_diagonal(e) == 0) m[e] = tiles.own_share[fragment_row(e)];
  }
  if (which != kAB) return tiles.m[which].set(0, 0, cast<O>(m));
  tiles.m_ab.set(0, 0, m);
  __syncwarp();
  // A lane solves for one row of N = T - I = M + N M. Taken in this order, no product waits for the one before it.
  Floats row[] = {read_pack(&tiles.m_ab.at[lane() % kChunk][0]), read_pack(&tiles.m_ab.at[lane() % kChunk][kPack])};
#pragma unroll
  for (int i = kChunk - 1; i > 0; --i) {
#pragma unroll
    for (int j = 0; j < i; ++j) row[j / kPack][j % kPack] += row[i / kPack][i % kPack] * tiles.m_ab.at[i][j];
  }
  if (lane() >= kChunk) return;
  write_pack(&tiles.m[kAB].at[lane()][0], cast<O>(row[0]));
  write_pack(&tiles.m[kAB].at[lane()][kPack], cast<O>(row[1]));
  asm volatile("" ::: "memory");  // the packs were stored as another type
  tiles.m[kAB].at[lane()][lane()] = static_cast<O>(1.0F);
}

// The backward pass mirrors the forward one: Z and dY stand for S and V, and X for U. It reads the state through B and
// adds to it through A and R, where the forward pass reads through A and adds through B and K.
enum class Way : uint8_t { forward, back };

// This warp's rows of U^T, or of X^T.
template <Way kWay, class O>
__device__ Fragment<O> removed_values(const ChunkTiles<O>& tiles, const Fragment<O> (&state)[kParts],
                                      const Fragment<O>& values) {
  constexpr bool kBack = kWay == Way::back;
  const auto factor = [](const Triangle<O>& m) { return kBack ? m.right_transposed(0, 0) : m.right(0, 0); };
  Floats w{};
  add_product(w, values, factor(tiles.m[kBack ? kRB : kAK]));
#pragma unroll
  for (int part = 0; part < kParts; ++part) add_product(w, state[part], tiles.keys[kBack ? kB : kA].right(0, part));
  Floats u{};
  add_product(u, cast<O>(w), factor(tiles.m[kAB]));
  return cast<O>(u);
}

// Adds V^T K + U^T B to the state, or dY^T R + X^T A.
template <Way kWay, class O>
__device__ void add_chunk(const ChunkTiles<O>& tiles, State& state, const Fragment<O>& values,
                          const Fragment<O>& removed) {
  constexpr bool kBack = kWay == Way::back;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    add_product(state[part], values, tiles.keys[kBack ? kR : kK].right_transposed(0, part));
    add_product(state[part], removed, tiles.keys[kBack ? kA : kB].right_transposed(0, part));
  }
}

// Calls body(value, row, column) for this lane's elements.
template <class Body>
__device__ void for_each_element(State& state, Body body) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
#pragma unroll
    for (int e = 0; e < kPack; ++e)
      body(state[part][e], kSide * warp() + fragment_row(e), kSide * part + fragment_col(e));
  }
}

template <class O>
__device__ void round_state(const State& state, Fragment<O> (&rounded)[kParts]) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) rounded[part] = cast<O>(state[part]);
}

// Multiplies by E.
template <class O>
__device__ void decay(const ChunkTiles<O>& tiles, State& state) {
  for_each_element(state, [&](float& value, int, int j) { value *= tiles.e[j]; });
}

// Leaves Q, or what takes its place on the way back.
template <class T>
__device__ void leave_source(const Task<T>& task, const State& source) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) write_pack(task.p.source(task.index, part), source[part]);
}

// state <- state P + Q for each segment before the task's, or with P^T for each one after it.
template <Way kWay, class T>
__device__ void cross_segments(const Task<T>& task, ChunkTiles<OperandOf<T>>& tiles, State& state) {
  using O = OperandOf<T>;
  constexpr bool kBack = kWay == Way::back;
  const int stride = kBack ? task.p.heads : -task.p.heads;
  for (int away = kBack ? task.segment.count - 1 - task.segment.index : task.segment.index; away > 0; --away) {
    const unsigned index = task.index + away * stride;
    Fragment<O> before[kParts];
    round_state(state, before);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      state[part] = read_pack(task.p.source(index, part));
      write_pack(&tiles.keys[part].at[own_token()][own_channel()],
                 read_pack(&task.p.transitions[index][(part * kThreads + threadIdx.x) * kPack]));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kParts * kParts; ++i) {
      const int from = i / kParts;
      const int to = i % kParts;
      add_product(state[to], before[from],
                  kBack ? tiles.keys[to].right(0, from) : tiles.keys[from].right_transposed(0, to));
    }
    __syncthreads();
  }
}

}  // namespace lmsmith::cuda::chunked
