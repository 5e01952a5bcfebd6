// The products on either side of a SwiGLU, with the gating in their epilogues.
#include "backends/cuda/activation.cuh"
#include "backends/cuda/hopper/gemm.cuh"
#include "backends/cuda/hopper/kernels.h"

namespace lmsmith::cuda::hopper {
namespace {

constexpr Activation kGate = Activation::swiglu;

struct GatedArguments {
  int hidden;
  Bf16* gate_up;  // [m, 2 hidden]: written forward, unless it is null, and read backward
  Bf16* result;
};

__device__ Pack<Bf16>& pack_at(Bf16* address) { return *reinterpret_cast<Pack<Bf16>*>(address); }

// A piece is 32 gates and their 32 partners. A lane takes eight of each, in four rows.
class GatingEpilogue {
 public:
  using Arguments = GatedArguments;

  __device__ GatingEpilogue(const Arguments& arguments, const WarpPlace& place) : args_(arguments), place_(place) {}
  __device__ float2 adjust(float2 sums, int /*quarter*/, int /*col*/) const { return sums; }
  __device__ void end() const {}

  __device__ void finish(int piece) const {
    const int col = (place_.col + piece * kPieceCols) / 2 + lane() % 4 * kPack;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int local = 8 * i + lane() / 8 + lane() / 4 % 2 * 4;  // rows four apart share no banks
      const Pack<Bf16> gate = load_shared(piece_address(place_.room, local, lane() % 4));
      const Pack<Bf16> up = load_shared(piece_address(place_.room, local, 4 + lane() % 4));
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

// There is no room in shared memory for both inputs, so they are brought as far as the cache while the product runs.
class GatedSlopeEpilogue {
 public:
  using Arguments = GatedArguments;

  __device__ GatedSlopeEpilogue(const Arguments& arguments, const WarpPlace& place) : args_(arguments), place_(place) {
    const int64_t row = place.row + lane();
    const int bytes = 2 * min(kTileCols, args_.hidden - place.col);
    if (row >= place.shape.m) return;
    prefetch_bytes(args_.gate_up + 2 * row * args_.hidden + place.col, bytes);
    prefetch_bytes(args_.gate_up + (2 * row + 1) * args_.hidden + place.col, bytes);
  }
  __device__ float2 adjust(float2 sums, int /*quarter*/, int /*col*/) const { return sums; }
  __device__ void end() const {}

  __device__ void finish(int piece) const {
    constexpr int kAtOnce = 4;
    const int col = place_.col + piece * kPieceCols + lane() % 8 * kPack;
#pragma unroll 1
    for (int first = 0; first < 8; first += kAtOnce) {
      const int row = place_.row + lane() / 8 * 8 + first;
      const int rows = col < args_.hidden ? place_.shape.m - row : 0;
      const auto at = [&](int i, int half) { return (2 * int64_t{row + i} + half) * args_.hidden + col; };
      Pack<Bf16> gate[kAtOnce] = {};
      Pack<Bf16> up[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i < rows) copy_pack(gate[i], pack_at(args_.gate_up + at(i, 0)));
        if (i < rows) copy_pack(up[i], pack_at(args_.gate_up + at(i, 1)));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Floats d_out = widen(load_shared(lane_address(place_.room, first + i)));
        const Pack<Bf16> d_gate = cast<Bf16>(times_slope<Bf16, kGate>(times(d_out, widen(up[i])), widen(gate[i])));
        const Pack<Bf16> d_up = cast<Bf16>(times(activated<Bf16, kGate>(widen(gate[i])), d_out));
        if (i < rows) copy_pack(pack_at(args_.result + at(i, 0)), d_gate);
        if (i < rows) copy_pack(pack_at(args_.result + at(i, 1)), d_up);
      }
    }
  }

 private:
  const Arguments& args_;
  const WarpPlace& place_;
};

}  // namespace

void multiply_gated(const Matmul& op, Context& context) {
  if (op.activates()) {
    launch_gemm<Inputs::bf16_gated, GatingEpilogue>(
        context, op.a, op.b, {static_cast<int>(op.n() / 2), op.out.data<Bf16>(), op.activated.data<Bf16>()});
  } else {
    launch_gemm<Inputs::bf16_by_row, GatedSlopeEpilogue>(
        context, op.a, op.b, {static_cast<int>(op.n()), op.activation_input.data<Bf16>(), op.activated.data<Bf16>()});
  }
}

}  // namespace lmsmith::cuda::hopper
