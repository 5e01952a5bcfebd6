// Activations and their derivatives, where no matrix product takes them in. Bound by memory: each input is read once.
#include "backends/cuda/kernels/activation.cuh"
#include "backends/cuda/kernels/row_tiles.cuh"

namespace lmsmith::cuda {
namespace {

// One kernel serves these five; the choice is the same for all threads, and costs nothing beside the loads.
template <class Body>
__device__ void with_kind(Activation kind, Body body) {
  if (kind == Activation::gelu) body(std::integral_constant<Activation, Activation::gelu>{});
  if (kind == Activation::relu2) body(std::integral_constant<Activation, Activation::relu2>{});
  if (kind == Activation::tanh) body(std::integral_constant<Activation, Activation::tanh>{});
  if (kind == Activation::sigmoid) body(std::integral_constant<Activation, Activation::sigmoid>{});
  if (kind == Activation::exact_gelu) body(std::integral_constant<Activation, Activation::exact_gelu>{});
}

// Forward without `d_out`, backward with it.
template <class T>
struct Plain {
  static constexpr int kSums = 0;
  Activation kind;
  const T* in;
  const T* d_out;

  __device__ void operator()(const ThreadTile& tile, Floats (&result)[kThreadRows], Floats* /*sums*/) const {
    Pack<T> x[kThreadRows];
    Pack<T> dy[kThreadRows];
    tile.load_rows(x, in);
    if (d_out != nullptr) tile.load_rows(dy, d_out);
    with_kind(kind, [&](auto known) {
      constexpr Activation kKind = decltype(known)::value;
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        result[i] =
            d_out == nullptr ? activated<T, kKind>(widen(x[i])) : times_derivative<T, kKind>(widen(dy[i]), widen(x[i]));
      }
    });
  }
};

// Likewise. Backward, part 0 of the result is the gate's gradient and part 1 that of the other half.
template <class T, Activation kKind>
struct Gated {
  static constexpr int kSums = 0;
  const T* in;
  const T* d_out;

  __device__ void operator()(const ThreadTile& tile, Floats (&result)[kThreadRows], Floats* /*sums*/) const {
    const bool to_gate = d_out != nullptr && tile.part == 0;
    Pack<T> gate[kThreadRows];
    Pack<T> other[kThreadRows];
    Pack<T> dy[kThreadRows];
    tile.load_rows(gate, in, 2 * tile.cols);
    tile.load_rows(other, tile.part == 0 ? in + tile.cols : d_out, tile.part == 0 ? 2 * tile.cols : tile.cols);
    if (to_gate) tile.load_rows(dy, d_out);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      result[i] = to_gate ? times_derivative<T, kKind>(times(widen(dy[i]), widen(other[i])), widen(gate[i]))
                          : times(activated<T, kKind>(widen(gate[i])), widen(other[i]));
    }
  }
};

void run(const Context& context, Activation kind, const Tensor& in, const Tensor& d_out, const Tensor& result,
         const Byproducts& also) {
  with_type(in.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (kind == Activation::swiglu) {
      RowTiles<T, Gated<T, Activation::swiglu>>(context, result, also, false, d_out ? 2 : 1)
          .run({in.data<T>(), d_out.data<T>()});
    } else if (kind == Activation::geglu) {
      RowTiles<T, Gated<T, Activation::geglu>>(context, result, also, false, d_out ? 2 : 1)
          .run({in.data<T>(), d_out.data<T>()});
    } else {
      RowTiles<T, Plain<T>>(context, result, also).run({kind, in.data<T>(), d_out.data<T>()});
    }
  });
}

void forward(const Activate& op, Context& context) { run(context, op.kind, op.in, {}, op.out, op.also); }
void backward(const ActivateBackward& op, Context& context) {
  run(context, op.kind, op.in, op.d_out, op.d_in, op.also);
}

}  // namespace

void add_activation_kernels(Kernels& kernels) {
  kernels.add(forward);
  kernels.add(backward);
}

}  // namespace lmsmith::cuda
