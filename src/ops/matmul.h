// Every matrix product: a layer's three, the head's and Muon's.
#pragma once

#include <array>

#include "ops/elementwise.h"

namespace lmsmith {

// What an adapter adds to a product. It is never in FP8.
struct ThinProduct {
  Tensor a, b;  // [m, rank] and [rank, n]
  bool transpose_b = false;

  explicit operator bool() const { return static_cast<bool>(a); }
};

// out[m, n] = scale * (A[m, k] B[k, n] + thin) + bias + residual_scale * residual, summed in fp32.
struct Matmul {
  static constexpr const char* kName = "matmul";
  Tensor a, b;               // of one type, or both FP8
  Tensor out;                // of their type, or f32; bf16 or f32 from FP8
  bool transpose_a = false;  // `a` is stored as [k, m]
  bool transpose_b = false;  // `b` is stored as [n, k], as weights are
  Tensor bias;               // [1, n], of the output's type
  Tensor residual;           // like `out`; it may be `out` itself
  float scale = 1;
  float residual_scale = 1;
  int64_t batch = 1;            // independent products, whose matrices lie one below the other in every operand
  bool full_precision = false;  // the FP8 and ternary passes leave this product alone
  Tensor a_scale, b_scale;      // the Fp8Scale of each FP8 input

  // Set by fusion, where the target offers it: `activated` gets activation(out). With `activation_input`, the product
  // is instead the gradient of the activation's result, and `out` gets that of its input; SwiGLU's,
  // being twice as wide, goes to `activated`.
  Activation activation = Activation::none;
  Tensor activated, activation_input;
  Byproducts also;  // of `activated` if there is one, else of `out`
  // On both products around an activation: what passes from the first's `out` to the second's `activation_input` is not
  // the activation's input but its derivative, in an order and a type of the back end's own.
  bool keeps_derivative = false;
  bool reads_result = false;  // `activation_input` is squared ReLU's result, whose root gives the derivative

  ThinProduct thin;

  int64_t m() const { return out.rows / batch; }
  int64_t n() const { return out.cols; }
  int64_t k() const { return transpose_a ? a.rows / batch : a.cols; }
  bool activates() const { return activation != Activation::none && !activation_input; }
  const Tensor& result() const { return activated.size() > 0 ? activated : out; }

  void operands(Operands& o) {
    also.operands(
        o.reads(a, b, bias, residual, a_scale, b_scale, activation_input, thin.a, thin.b).writes(out, activated));
  }
  double flops() const { return 2 * static_cast<double>(out.size()) * static_cast<double>(k() + thin.a.cols); }
  void backward(Tape& tape) const;
};

// For kernels that cannot add a thin product to their sums: the two products that do the same, one after the other.
// The thin one is first, since rounding it onto the larger result would erase much of it.
std::array<Matmul, 2> in_two_steps(const Matmul& op);

// x weight^T + bias, for a weight of [outputs, inputs].
Tensor linear(Recorder& r, const Tensor& x, const Tensor& weight, const Tensor& bias = {});

// The product that gives that weight's gradient: d_out^T x.
Matmul weight_gradient(const Tensor& d_out, const Tensor& x, const Total& d_weight);

}  // namespace lmsmith
