// Ternary linear layers, as in BitNet b1.58 (Ma et al., 2024): weights of -g, 0 or g, and inputs of 8 bits.
//
// The optimizer moves latent weights, and the working weights are their ternary view. Products read that view and give
// their gradient to the latent weights, which is the straight-through estimator.
#pragma once

#include <cmath>

#include "ops/matmul.h"
#include "ops/sr4.h"

namespace lmsmith {

// Rounds each row to whole multiples of a 127th of its largest magnitude. Gradients pass through unchanged.
struct QuantiseRows {
  static constexpr const char* kName = "quantise_rows";
  Tensor in, out;
  Activation activation = Activation::none;  // set by fusion: applied to `in` first

  void operands(Operands& o) { o.reads(in).writes(out); }
  void backward(Tape& tape) const;
};

// Squared ReLU's derivative in 8 bits, like its rounded result, and in an order of the back end's own.
struct RoundedDerivative {
  static constexpr int64_t kShortestRun = 64;  // of the columns that share a scale
  Tensor levels;                               // u8
  Tensor scales;                               // f32 [rows, cols / kShortestRun]
};

// Made by fusion: a product, squared ReLU and QuantiseRows. The product's own result is never stored.
struct MatmulQuantise {
  static constexpr const char* kName = "matmul_quantise";
  Matmul product;
  RoundedDerivative derivative;

  void operands(Operands& o) { product.operands(o.writes(derivative.levels, derivative.scales)); }
  double flops() const { return product.flops(); }
};

// The product that gives the gradient of that result, times the derivative.
struct MatmulQuantiseBackward {
  static constexpr const char* kName = "matmul_quantise_backward";
  Matmul product;
  RoundedDerivative derivative;

  void operands(Operands& o) { product.operands(o.reads(derivative.levels, derivative.scales)); }
  double flops() const { return product.flops(); }
};

// With g the mean magnitude of a latent matrix: g times the sign where a weight exceeds g / 2, and 0 elsewhere.
struct Ternarise {
  static constexpr const char* kName = "ternarise";
  Tensor latent;  // f32, or SR4-W's u8 codes
  Tensor out;
  int64_t first = 0;  // the matrix starts at this element of `latent`
  float level_size = 0;

  void operands(Operands& o) { o.reads(latent).writes(out); }
};

Tensor quantise_rows(Recorder& r, const Tensor& x);

namespace ternary {

constexpr float kLeastScale = 1e-5F;

// For a row whose largest magnitude is `top`.
struct RowGrid {
  LMSMITH_HOST_DEVICE explicit RowGrid(float top) : scale(127 / fmaxf(top, kLeastScale)), unit(1 / scale) {}
  LMSMITH_HOST_DEVICE float operator()(float x) const { return rintf(x * scale) * unit; }

  float scale, unit;
};

// A Ternarise op's matrix. Magnitudes are summed as integers, so that every device and order gives the same g.
class Latent {
 public:
  explicit Latent(const Ternarise& op)
      : start_(op.latent.address),
        packed_(op.latent.dtype == DType::u8),
        first_(op.first),
        size_(op.out.size()),
        level_size_(op.level_size) {}

  LMSMITH_HOST_DEVICE int64_t size() const { return size_; }

  LMSMITH_HOST_DEVICE int64_t magnitude(int64_t i) const {
    const float value = fabsf(at(i));
    return static_cast<int64_t>(packed_ ? value : rintf((value < kLargest ? value : kLargest) * kUnits));
  }

  struct Rule {
    float scale, threshold;
  };
  LMSMITH_HOST_DEVICE Rule rule(int64_t magnitudes) const {
    const auto sum = static_cast<double>(magnitudes);
    const auto size = static_cast<double>(size_);
    const int64_t top_zero_level = magnitudes / (2 * size_);
    if (packed_) return {static_cast<float>(level_size_ * sum / size), static_cast<float>(top_zero_level)};
    const float scale = fmaxf(static_cast<float>(sum / kUnits / size), kLeastScale);
    return {scale, scale / 2};
  }

  LMSMITH_HOST_DEVICE float ternary(int64_t i, Rule rule) const {
    const float value = at(i);
    return fabsf(value) <= rule.threshold ? 0 : copysignf(rule.scale, value);
  }

 private:
  static constexpr float kUnits = 0x1p28F;
  static constexpr float kLargest = 64;  // so that the sum of 2^29 weights fits

  LMSMITH_HOST_DEVICE float at(int64_t i) const {
    i += first_;
    if (!packed_) return static_cast<const float*>(start_)[i];
    return static_cast<float>(sr4::level_of(static_cast<const uint8_t*>(start_)[i / 2] >> (4 * (i % 2))));
  }

  const void* start_;
  bool packed_;
  int64_t first_, size_;
  float level_size_;
};

// The op's two passes on the host, over elements from `begin` up to `end`.
int64_t sum_magnitudes(const Ternarise& op, int64_t begin, int64_t end);
void write_view(const Ternarise& op, int64_t magnitudes, int64_t begin, int64_t end);

}  // namespace ternary
}  // namespace lmsmith
