// The products on either side of a SwiGLU, with the gating in their epilogues.
#include "backends/cuda/hopper/gemm.cuh"
#include "backends/cuda/hopper/kernels.h"
#include "backends/cuda/kernels/activation.cuh"

namespace lmsmith::cuda::hopper {
namespace {

constexpr Activation kGate = Activation::swiglu;

struct GatedArguments {
  int hidden;
  Bf16* gate_up;  // [m, 2 hidden]: written forward, unless it is null, and read backward
  Bf16* result;
};

__device__ Pack<Bf16>& pack_at(Bf16* address) { return *reinterpret_cast<Pack<Bf16>*>(address); }

// A subtile is 32 gates and their 32 partners. A lane takes eight of each, in four rows.
class GatingEpilogue {
 public:
  using Arguments = GatedArguments;
  static constexpr bool kStores = true;

  __device__ GatingEpilogue(const Arguments& arguments, const WarpPlace& place) : args_(arguments), place_(place) {}
  __device__ float2 adjust(float2 sums, int /*quarter*/, int /*col*/) const { return sums; }
  __device__ void end() const {}

  __device__ void finish(int subtile) const {
    const int col = (place_.col + subtile * kSubtileCols) / 2 + lane() % 4 * kPack;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int local = 8 * i + lane() / 8 + lane() / 4 % 2 * 4;  // rows four apart share no banks
      const Pack<Bf16> gate = load_shared(subtile_address(place_.staging, local, lane() % 4));
      const Pack<Bf16> up = load_shared(subtile_address(place_.staging, local, 4 + lane() % 4));
      const int64_t row = place_.row + local;
      if (row >= place_.shape.m || col >= args_.hidden) continue;
      copy_pack(pack_at(args_.result + row * args_.hidden + col),
                cast<Bf16>(times(activated<Bf16, kGate>(widen(gate)), widen(up))));
      if (args_.gate_up == nullptr) continue;
      copy_pack(pack_at(args_.gate_up + 2 * row * args_.hidden + col), gate);
      copy_pack(pack_at(args_.gate_up + (2 * row + 1) * args_.hidden + col), up);
    }
  }

 private:
  const Arguments& args_;
  const WarpPlace& place_;
};

// A lane works through its share of the tile four rows at a time, and fetches both inputs one such step ahead.
class GatedBackwardEpilogue {
 public:
  using Arguments = GatedArguments;
  static constexpr bool kStores = true;

  __device__ GatedBackwardEpilogue(const Arguments& arguments, const WarpPlace& place)
      : args_(arguments), place_(place) {
    fetch(0);
  }
  __device__ float2 adjust(float2 sums, int /*quarter*/, int /*col*/) const { return sums; }
  __device__ void end() const {}

  __device__ void finish(int subtile) const {
#pragma unroll 1
    for (int step = 2 * subtile; step < 2 * subtile + 2; ++step) {
      LaneRows inputs;  // a row's gate, then its partner
      await_copies();
      read_subtile(inputs, place_.staging + kSubtileBytes);
      if (step + 1 < 2 * kSubtiles) fetch(step + 1);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const Floats d_out = widen(load_shared(lane_address(place_.staging, step % 2 * 4 + i / 2)));
        const Floats gate = widen(inputs[i]);
        const Pack<Bf16> d_gate = cast<Bf16>(times_derivative<Bf16, kGate>(times(d_out, widen(inputs[i + 1])), gate));
        const Pack<Bf16> d_up = cast<Bf16>(times(activated<Bf16, kGate>(gate), d_out));
        if (has(step, i)) copy_pack(pack_at(args_.result + element(step, i)), d_gate);
        if (has(step, i)) copy_pack(pack_at(args_.result + element(step, i + 1)), d_up);
      }
    }
  }

 private:
  __device__ int row(int step) const { return place_.row + lane() / 8 * 8 + step % 2 * 4; }
  __device__ int col(int step) const { return place_.col + step / 2 * kSubtileCols + lane() % 8 * kPack; }
  __device__ bool has(int step, int i) const { return row(step) + i / 2 < place_.shape.m && col(step) < args_.hidden; }
  __device__ int64_t element(int step, int i) const { return (2 * int64_t{row(step)} + i) * args_.hidden + col(step); }

  __device__ void fetch(int step) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      copy_async(lane_address(place_.staging + kSubtileBytes, i), args_.gate_up + (has(step, i) ? element(step, i) : 0),
                 has(step, i));
    }
  }

  const Arguments& args_;
  const WarpPlace& place_;
};

}  // namespace

void multiply_gated(const Matmul& op, Context& context) {
  if (op.activates()) {
    launch_gemm<Inputs::bf16_gated, GatingEpilogue>(
        context, op.a, op.b, {static_cast<int>(op.n() / 2), op.out.data<Bf16>(), op.activated.data<Bf16>()});
  } else {
    launch_gemm<Inputs::bf16_by_row, GatedBackwardEpilogue>(
        context, op.a, op.b, {static_cast<int>(op.n()), op.activation_input.data<Bf16>(), op.activated.data<Bf16>()});
  }
}

}  // namespace lmsmith::cuda::hopper
