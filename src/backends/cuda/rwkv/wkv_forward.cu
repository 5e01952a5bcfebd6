// WKV7 forward, with its gates and its read-out: see wkv.cuh.
// Moves   eight projections in and one result out; in training also y, and states as large as four more.
// Floor   65,536 x 512 in bf16 at 3 TB/s: 0.31 ms.
#include "backends/cuda/rwkv/wkv.cuh"

namespace lmsmith::cuda {
namespace chunked {
namespace {

using Square = float[kHead][kHead];

template <class T>
struct ForwardTiles : ChunkTiles<OperandOf<T>> {
  Panel<OperandOf<T>> v;
  Panel<float> y;
  Lookahead<T, kInputs> inputs;
};

template <class T>
__device__ void stage_chunk(const Step<Math<T>>& step, bool present, ForwardTiles<T>& tiles, int chunk) {
  stage_keys(step, present, tiles);
  put(tiles.v, step.v);
  __syncthreads();
  stage_triangles(tiles, chunk);
}

// The state does not depend on the receptance, which would take registers that a summary lacks.
template <class T>
struct UnreadPlace : Place<T> {
  __device__ Channels<T> input(Input which) const {
    return which == kReceptance ? Channels<T>::all(0) : Place<T>::input(which);
  }
};

// Sums up a segment: P is the state that it makes of the identity with no values, and Q the one that it makes of zeros.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    summary_kernel(TileSpace<ForwardTiles<T>> space, Problem<T> p) {
  using O = OperandOf<T>;
  auto& tiles = space.get();
  const Task<T> task(p, blockIdx.x);
  // Only the backward pass crosses a sequence's last segment.
  const bool crossed = task.segment.index + 1 < task.segment.count || (task.segment.index > 0 && p.states != nullptr);
  if (task.segment.unused() || !crossed) return;
  request_inputs(task, tiles.inputs, task.first_chunk, kReceptance, kGate);
  stage_vectors(task, tiles);

  State transition;
  State source = {};
  for_each_element(transition, [&](float& value, int i, int j) { value = i == j ? 1 : 0; });
  for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) {
    const UnreadPlace<T> at{{task, tiles, tiles.inputs, chunk}};
    if (chunk + 1 < task.end_chunk) request_inputs(task, tiles.inputs, chunk + 1, kReceptance, kGate);
    stage_chunk(Token<Math<T>>(at).step, at.present, tiles, chunk);
    __syncthreads();
    const auto run = [&](State& state, const Fragment<O>& v) {
      Fragment<O> s[kParts];
      round_state(state, s);
      add_chunk<Way::forward>(tiles, state, v, removed_values<Way::forward>(tiles, s, v));
      decay(tiles, state);
    };
    run(transition, cast<O>(Floats{}));
    run(source, tiles.v.transposed(0, warp()));
  }
  for_each_element(transition, [&](float& value, int i, int j) {
    p.transitions[task.index][i * kHead + j] = static_cast<O>(value);
  });
  leave_source(task, source);
}

template <class T>
__device__ void run_chunk(const Task<T>& task, ForwardTiles<T>& tiles, int chunk, State& state, T* out) {
  using O = OperandOf<T>;
  const Place<T> at(task, tiles, tiles.inputs, chunk);
  if (chunk + 1 < task.end_chunk) request_inputs(task, tiles.inputs, chunk + 1);
  const Token<Math<T>> token(at);
  const Channels<T> bonus = token.bonus(at);
  stage_chunk(token.step, at.present, tiles, chunk);
  Fragment<O> s[kParts];
  round_state(state, s);
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (task.p.states != nullptr) write_pack(task.kept_state(chunk, part), s[part]);
  }
  __syncthreads();

  const Fragment<O> v = tiles.v.transposed(0, warp());
  const Fragment<O> u = removed_values<Way::forward>(tiles, s, v);
  Floats y{};
#pragma unroll
  for (int part = 0; part < kParts; ++part) add_product(y, tiles.keys[kR].part(0, part), s[part]);
  add_product(y, tiles.m[kRK].part(0, 0), v);
  add_product(y, tiles.m[kRB].part(0, 0), u);
  tiles.y.set(0, warp(), y);
  add_chunk<Way::forward>(tiles, state, v, u);
  decay(tiles, state);
  __syncthreads();

  const Channels<T> read_out = get<T>(tiles.y);
  if (task.p.read_out != nullptr) at.write(task.p.read_out, read_out);
  at.write(out, Token<Math<T>>::output(at, read_out, bonus));
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    forward_kernel(TileSpace<ForwardTiles<T>> space, Problem<T> p, T* out, Square* slot_states, SlotView slots) {
  auto& tiles = space.get();
  const Task<T> task(p, blockIdx.x);
  if (task.segment.unused()) return;
  request_inputs(task, tiles.inputs, task.first_chunk);
  stage_vectors(task, tiles);

  State state = {};
  const int sequence = task.segment.sequence;
  Square* carried =
      slot_states == nullptr ? nullptr : slot_states + int64_t{slots.ids[sequence]} * p.heads + task.index % p.heads;
  if (carried != nullptr && slots.start(sequence) > 0)
    for_each_element(state, [&](float& value, int i, int j) { value = (*carried)[i][j]; });
  cross_segments<Way::forward>(task, tiles, state);
  for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) run_chunk(task, tiles, chunk, state, out);
  if (carried != nullptr) for_each_element(state, [&](float& value, int i, int j) { (*carried)[i][j] = value; });
}

void forward(const Wkv7& op, Context& context) {
  with_type(op.out.dtype, [&](auto zero) {
    using T = decltype(zero);
    ScratchArena arena(context.scratch);
    const WkvScratch scratch{arena, context.abilities, op.layer};
    const Problem<T> p(op.layer, scratch);
    if (scratch.cuts) launch_tiled(context, summary_kernel<T>, scratch.tasks, kThreads, scratch.spilled, p);
    launch_tiled(context, forward_kernel<T>, scratch.tasks, kThreads, scratch.spilled, p, op.out.data<T>(),
                 op.state.data<Square>(), op.slots.view());
  });
}

}  // namespace
}  // namespace chunked

void add_wkv_forward_kernels(Kernels& kernels) { kernels.add(chunked::forward); }

}  // namespace lmsmith::cuda
