// WKV7 backward, from the last chunk to the first: see wkv.cuh. With G the gradient of the state after a chunk,
//   Z = G E    X = T^T (M_rb^T dY + B Z^T)    dV = M_rk^T dY + M_ak^T X + K Z^T    G <- Z + dY^T R + X^T A
//   D_ab = below(X U^T)    D_ak = below(X V^T)    D_rb = up_to(dY U^T)    D_rk = up_to(dY V^T)
//   dA = X S + D_ab B + D_ak K    dR = dY S + D_rb B + D_rk K    dB = U Z + D_ab^T A + D_rb^T R    dK likewise with V
// Moves   eight projections, y, the states and the result's gradient in, and eight gradients out.
// Floor   65,536 x 512 in bf16 at 3 TB/s: 0.49 ms.
#include "backends/cuda/rwkv/wkv.cuh"

namespace lmsmith::cuda {
namespace chunked {
namespace {

// Each stands to the values as the panel of the same number does to the keys.
enum ValuePanelName : uint8_t { kX, kDY, kU, kV };

// The gradients of A, R, B and K take the places of those, each D that of its M, and the log-decays' gradient X's.
template <class O>
struct BackwardTiles : ChunkTiles<O> {
  Panel<O> values[4];
  Panel<O> d_v;
  float4 l[2][kThreads];          // each thread's own, for which it has no registers
  Panel<O> s[kParts], z[kParts];  // a panel has one warp's rows
};

template <class O>
__device__ void put_state(Panel<O> (&panels)[kParts], const Fragment<O> (&state)[kParts]) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) panels[warp()].set(0, part, state[part]);
}

template <class T>
struct Gradients {
  const T* d_out;
  const T* residual;
  T* d_in[kInputs];
  float* partials;  // [kVectors, segments, width]
};

template <class T>
using VectorSums = Channels<T>[kVectors];

template <class T>
struct GradientPlace : Place<T> {
  const Gradients<T>& gradients;
  VectorSums<T>& sums;
  Pack<T> residual = {};

  __device__ bool has_residual() const { return this->present && gradients.residual != nullptr; }
  __device__ void set_gradient(Input which, const Channels<T>& values) const {
    this->write(gradients.d_in[which], which == kFirstValue ? values + channels_of<T>(residual) : values);
  }
  __device__ void add_to_gradient(Vector which, const Channels<T>& values) const { sums[which] = sums[which] + values; }
};

// Writes all the panels that come from the gates, of which the keys' come after a barrier.
template <class T>
__device__ void stage_panels(const Step<Math<T>>& step, const Channels<T>& d_y, bool present,
                             BackwardTiles<OperandOf<T>>& tiles) {
  put(tiles.values[kV], step.v);
  put(tiles.values[kDY], d_y);
  const Channels<T> l = stage_keys(step, present, tiles);
  tiles.l[0][threadIdx.x] = {l.at[0], l.at[1], l.at[2], l.at[3]};
  tiles.l[1][threadIdx.x] = {l.at[4], l.at[5], l.at[6], l.at[7]};
}

// A warp has 16 channels of the values: X, U, dV, and G from Z.
template <class O>
__device__ void along_values(BackwardTiles<O>& tiles, State& g, const Fragment<O> (&z)[kParts]) {
  Fragment<O> s[kParts];
#pragma unroll
  for (int part = 0; part < kParts; ++part) s[part] = tiles.s[warp()].part(0, part);
  const Fragment<O> d_y = tiles.values[kDY].transposed(0, warp());
  const Fragment<O> u = removed_values<Way::forward>(tiles, s, tiles.values[kV].transposed(0, warp()));
  const Fragment<O> x = removed_values<Way::back>(tiles, z, d_y);
  Floats d_v{};
  add_product(d_v, tiles.m[kRK].transposed(0, 0), d_y);
#pragma unroll
  for (int part = 0; part < kParts; ++part) add_product(d_v, tiles.keys[kK].part(0, part), z[part]);
  add_product(d_v, tiles.m[kAK].transposed(0, 0), x);
  add_chunk<Way::back>(tiles, g, d_y, x);
  tiles.values[kU].set_transposed(0, warp(), u);
  tiles.values[kX].set_transposed(0, warp(), x);
  tiles.d_v.set(0, warp(), cast<O>(d_v));
}

// In each column: the sum of `later` over a row and those below it, and of `all` over every row.
__device__ Floats sums_from_below(Floats later, const Floats& all) {
#pragma unroll
  for (int distance = 4; distance < kWarp; distance *= 2) {
#pragma unroll
    for (float& value : later.at) {
      const float below = __shfl_down_sync(kAllLanes, value, distance);
      if (lane() + distance < kWarp) value += below;
    }
  }
#pragma unroll
  for (int column = 0; column < 4; ++column) {
    const int e = column % 2 + column / 2 * 4;
    const float total = warp_reduce(all[e] + all[e + 2], kWarp, 4);
    later[e] += total + __shfl_sync(kAllLanes, later[e + 2], lane() % 4);
    later[e + 2] += total;
  }
  return later;
}

// A warp has 16 channels of the keys. A token's log-decay is in E, in R, B and K from that token on, and in A after it.
template <class O>
__device__ void along_keys(BackwardTiles<O>& tiles) {
  tiles.m[warp()].set(0, 0, cast<O>(masked_product(tiles.values, warp())));
  Floats d[4] = {};
  Floats through_e{};
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const Fragment<O> s = tiles.s[part].right_transposed(0, warp());
    const Fragment<O> z = tiles.z[part].right_transposed(0, warp());
    add_product(through_e, z, s);
#pragma unroll
    for (int i = 0; i < 4; ++i) add_product(d[i], tiles.values[i].part(0, part), i < kB ? s : z);
  }
  const auto times_own = [&](int which) {
    Floats products = widen(tiles.keys[which].part(0, warp()));
#pragma unroll
    for (int e = 0; e < kPack; ++e) products[e] *= d[which][e];
    return products;
  };
  const Floats of_b = times_own(kB);
  const Floats of_k = times_own(kK);
#pragma unroll
  for (int e = 0; e < kPack; ++e) through_e[e] = (under_diagonal(e) == 0 ? through_e[e] : 0) + of_b[e] + of_k[e];
  __syncthreads();
  Fragment<O> keys[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) keys[i] = tiles.keys[i].right_transposed(0, warp());
#pragma unroll
  for (int which = 0; which < 4; ++which) {
    const int left = which / 2;
    const int right = 2 + which % 2;
    add_product(d[left], tiles.m[which].part(0, 0), keys[right]);
    add_product(d[right], tiles.m[which].transposed(0, 0), keys[left]);
  }
  const Floats through[] = {times_own(kA), times_own(kR), times_own(kB), times_own(kK)};
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) tiles.keys[i].set(0, warp(), cast<O>(d[i]));
  Floats through_l;
#pragma unroll
  for (int e = 0; e < kPack; ++e) through_l[e] = through[kA][e] + through[kR][e] - through[kB][e] - through[kK][e];
  Floats d_log_decay = sums_from_below(through_l, through_e);
#pragma unroll
  for (int e = 0; e < kPack; ++e) d_log_decay[e] -= through[kA][e];
  tiles.values[kX].set(0, warp(), cast<O>(d_log_decay));
}

// Takes what those two have left back to the inputs. Making the token again is cheaper than the registers to hold it.
template <class T>
__device__ void through_gates(GradientPlace<T>& at, const BackwardTiles<OperandOf<T>>& tiles, const Pack<T>& d_out) {
  const float4 low = tiles.l[0][threadIdx.x];
  const float4 high = tiles.l[1][threadIdx.x];
  const Channels<T> l{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  const Token<Math<T>> token(at);
  const Channels<T> grown = exp_of(l, -1);
  token.backward(
      at,
      {get<T>(tiles.keys[kR]) * exp_of(l), get<T>(tiles.values[kX]), get<T>(tiles.keys[kK]) * grown, get<T>(tiles.d_v),
       get<T>(tiles.keys[kA]) * exp_of(l - token.step.log_decay), get<T>(tiles.keys[kB]) * grown},
      channels_of<T>(d_out));
}

// Adds up the block's sums for the vectors, through `spare`.
template <class T>
__device__ void leave_sums(const VectorSums<T>& sums, float* partials, float (&spare)[kParts][kHead]) {
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const auto of_warp = Channels<T>::from([&](int j) { return warp_reduce(sums[i].at[j], kWarp, kSharers); });
    __syncthreads();
    if (lane() < kSharers) write_pack(&spare[warp()][own_channel()], packed<float>(of_warp));
    __syncthreads();
    if (threadIdx.x >= kHead) continue;
    float sum = 0;
    for (const auto& of_each : spare) sum += of_each[threadIdx.x];
    partials[(int64_t{i} * gridDim.x + blockIdx.x) * kHead + threadIdx.x] = sum;
  }
}

template <class T>
struct BackwardSpace : BackwardTiles<OperandOf<T>> {
  Lookahead<T, kInputs> inputs;
  Lookahead<T, 3> results;  // d_out, y and the residual
  Lookahead<OperandOf<T>, kParts> state;
};

template <class T, int kCount>
__device__ void request_results(const Task<T>& task, Lookahead<T, kCount>& results, const T* d_out, int chunk) {
  results.request(0, d_out + task.offset(chunk), task.has_token(chunk));
  results.request(1, task.p.read_out + task.offset(chunk), task.has_token(chunk));
}

template <class T>
__device__ void request_chunk(const Task<T>& task, const Gradients<T>& gradients, BackwardSpace<T>& tiles, int chunk) {
  if (chunk < task.first_chunk) return;
  request_inputs(task, tiles.inputs, chunk);
  request_results(task, tiles.results, gradients.d_out, chunk);
#pragma unroll
  for (int part = 0; part < kParts; ++part) tiles.state.request(part, task.kept_state(chunk, part), true);
}

template <class T>
__device__ void run_chunk_back(const Task<T>& task, const Gradients<T>& gradients, BackwardSpace<T>& tiles, int chunk,
                               State& g, VectorSums<T>& sums) {
  using O = OperandOf<T>;
  GradientPlace<T> at{{task, tiles, tiles.inputs, chunk}, gradients, sums};
  const Pack<T> d_out = tiles.results.take(0, gradients.d_out + at.offset, at.present);
  const Pack<T> y = tiles.results.take(1, task.p.read_out + at.offset, at.present);
  Fragment<O> s[kParts];
#pragma unroll
  for (int part = 0; part < kParts; ++part) s[part] = tiles.state.take(part, task.kept_state(chunk, part), true);
  put_state(tiles.s, s);
  request_chunk(task, gradients, tiles, chunk - 1);
  tiles.results.request(2, gradients.residual + at.offset, at.has_residual());
  const Token<Math<T>> token(at);
  stage_panels(token.step, token.output_backward(at, channels_of<T>(y), channels_of<T>(d_out)), at.present, tiles);
  __syncthreads();

  stage_triangles(tiles, chunk);
  Fragment<O> z[kParts];
  decay(tiles, g);
  round_state(g, z);
  put_state(tiles.z, z);
  __syncthreads();
  along_values(tiles, g, z);
  __syncthreads();
  along_keys(tiles);
  __syncthreads();

  tiles.results.await();
  at.residual = tiles.results.take(2, gradients.residual + at.offset, at.has_residual());
  through_gates(at, tiles, d_out);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    backward_kernel(TileSpace<BackwardSpace<T>> space, Problem<T> p, Gradients<T> gradients) {
  auto& tiles = space.get();
  const Task<T> task(p, blockIdx.x);
  request_chunk(task, gradients, tiles, task.end_chunk - 1);
  stage_vectors(task, tiles);
  State g = {};
  VectorSums<T> sums = {};
  cross_segments<Way::back>(task, tiles, g);
  for (int chunk = task.end_chunk - 1; chunk >= task.first_chunk; --chunk)
    run_chunk_back(task, gradients, tiles, chunk, g, sums);
  leave_sums(sums, gradients.partials, tiles.warp_decay);
}

template <class T>
struct SummaryTiles : ChunkTiles<OperandOf<T>> {
  Panel<OperandOf<T>> d_y;
  Lookahead<T, kInputs> inputs;
  Lookahead<T, 2> results;
};

template <class T>
struct ForgetfulPlace : Place<T> {
  __device__ void set_gradient(Input /*which*/, const Channels<T>& /*values*/) const {}
  __device__ void add_to_gradient(Vector /*which*/, const Channels<T>& /*values*/) const {}
};

// Sums up a segment: the G that its own tokens give its start, which does not depend on their values.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    summary_kernel(TileSpace<SummaryTiles<T>> space, Problem<T> p, const T* d_out) {
  using O = OperandOf<T>;
  auto& tiles = space.get();
  const Task<T> task(p, blockIdx.x);
  if (task.segment.unused() || task.segment.index == 0) return;
  const auto request = [&](int chunk) {
    request_inputs(task, tiles.inputs, chunk, kValue, kBlend, kFirstValue);
    request_results(task, tiles.results, d_out, chunk);
  };
  request(task.end_chunk - 1);
  stage_vectors(task, tiles);
  State g = {};
  for (int chunk = task.end_chunk - 1; chunk >= task.first_chunk; --chunk) {
    ForgetfulPlace<T> at{{task, tiles, tiles.inputs, chunk}};
    const Channels<T> d = channels_of<T>(tiles.results.take(0, d_out + at.offset, at.present));
    const Channels<T> y = channels_of<T>(tiles.results.take(1, p.read_out + at.offset, at.present));
    if (chunk > task.first_chunk) request(chunk - 1);
    const Token<Math<T>> token(at);
    const Channels<T> d_read_out = token.output_backward(at, y, d);
    stage_keys(token.step, at.present, tiles);
    put(tiles.d_y, d_read_out);
    __syncthreads();
    stage_triangles(tiles, chunk);
    Fragment<O> z[kParts];
    decay(tiles, g);
    round_state(g, z);
    __syncthreads();
    const Fragment<O> d_y = tiles.d_y.transposed(0, warp());
    add_chunk<Way::back>(tiles, g, d_y, removed_values<Way::back>(tiles, z, d_y));
  }
  leave_source(task, g);
}

void backward(const Wkv7Backward& op, Context& context) {
  with_type(op.d_out.dtype, [&](auto zero) {
    using T = decltype(zero);
    ScratchArena arena(context.scratch);
    const WkvScratch scratch{arena, context.abilities, op.layer};
    const Problem<T> p(op.layer, scratch);
    Gradients<T> gradients{op.d_out.data<T>(), op.residual.data<T>(), {}, scratch.partials};
    for (int i = 0; i < kInputs; ++i) gradients.d_in[i] = op.d_in[i].data<T>();
    if (scratch.cuts)
      launch_tiled(context, summary_kernel<T>, scratch.tasks, kThreads, scratch.spilled, p, gradients.d_out);
    launch_tiled(context, backward_kernel<T>, scratch.tasks, kThreads, scratch.spilled, p, gradients);
    sum_partials(context, gradients.partials, p.segments.count, op.layer.width(), op.d_vectors.data(), kVectors);
  });
}

}  // namespace
}  // namespace chunked

void add_wkv_backward_kernels(Kernels& kernels) { kernels.add(chunked::backward); }

}  // namespace lmsmith::cuda
