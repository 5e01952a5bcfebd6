// What RWKV-7 does to one head of one token before and after the recurrence, forward and backward, for every back end.
//
// A back end supplies a `Math`, which says how a head's channels are held:
//   Real, kCount                        kCount numbers or vectors; on a GPU, one thread's share of the head
//   of(double), sigmoid(Real), inverse_root(Real)
//   total(Real)                         the sum over all lanes or threads that share the head, in each of them
// and a `Place`, which reaches this token's and head's part of the op's tensors:
//   input(Input), vector(Vector), blends()
//   set_gradient(Input, Row), add_to_gradient(Vector, Row)
#pragma once

#include "ops/rwkv.h"

#ifdef __CUDACC__
#define LMSMITH_IN_KERNEL __device__ __forceinline__
#else
#define LMSMITH_IN_KERNEL inline
#endif

namespace lmsmith::wkv {

template <class Math>
struct Row {
  using Real = typename Math::Real;
  Real at[Math::kCount];

  // Of value(index).
  template <class Function>
  static LMSMITH_IN_KERNEL Row from(Function value) {
    Row row;
    for (int i = 0; i < Math::kCount; ++i) row.at[i] = value(i);
    return row;
  }
  static LMSMITH_IN_KERNEL Row all(double value) {
    return from([&](int) { return Math::of(value); });
  }

  LMSMITH_IN_KERNEL Row operator+(const Row& b) const {
    return from([&](int i) { return at[i] + b.at[i]; });
  }
  LMSMITH_IN_KERNEL Row operator-(const Row& b) const {
    return from([&](int i) { return at[i] - b.at[i]; });
  }
  LMSMITH_IN_KERNEL Row operator*(const Row& b) const {
    return from([&](int i) { return at[i] * b.at[i]; });
  }
  LMSMITH_IN_KERNEL Row operator-(Real b) const {
    return from([&](int i) { return at[i] - b; });
  }
  LMSMITH_IN_KERNEL Row operator*(Real b) const {
    return from([&](int i) { return at[i] * b; });
  }
  LMSMITH_IN_KERNEL Row sigmoid() const {
    return from([&](int i) { return Math::sigmoid(at[i]); });
  }

  // Over the whole head.
  LMSMITH_IN_KERNEL Real sum() const {
    Real sum = at[0];
    for (int i = 1; i < Math::kCount; ++i) sum = sum + at[i];
    return Math::total(sum);
  }
  LMSMITH_IN_KERNEL Real mean() const { return sum() * Math::of(1.0 / kHead); }
};

// What the recurrence takes from a token, or the gradients of that.
template <class Math>
struct Step {
  Row<Math> r, log_decay, k, v, alpha, beta;
};

template <class Math>
class Token {
 public:
  using Row = wkv::Row<Math>;
  using Real = typename Math::Real;

  Token() = default;
  template <class Place>
  LMSMITH_IN_KERNEL explicit Token(const Place& at) {
    const Row key = at.input(kKey);
    const Row removed = key * at.vector(kRemoval);
    inverse_norm_ = Math::inverse_root((removed * removed).sum() + Math::of(kLeastSquaredNorm));
    rate_ = (at.input(kRate) + at.vector(kRateBias)).sigmoid();
    step.r = at.input(kReceptance);
    step.log_decay = (at.input(kDecay) + at.vector(kDecayBias)).sigmoid() * Math::of(kLeastLogDecay);
    step.k = key * key_factor(at);
    step.v = at.input(kValue);
    if (at.blends()) step.v = step.v + (at.input(kFirstValue) - step.v) * blend(at);
    step.alpha = removed * (Math::of(0) - inverse_norm_);
    step.beta = removed * inverse_norm_ * rate_;
  }

  // The token's own value, which joins the read-out without passing through the state.
  template <class Place>
  LMSMITH_IN_KERNEL Row bonus(const Place& at) const {
    return step.v * (step.r * step.k * at.vector(kBonus)).sum();
  }

  template <class Place>
  static LMSMITH_IN_KERNEL Row output(const Place& at, const Row& y, const Row& bonus) {
    return ungated(at, Normal(y), bonus) * at.input(kGate);
  }

  // Returns the gradient of y.
  template <class Place>
  LMSMITH_IN_KERNEL Row output_backward(Place& at, const Row& y, const Row& d_out) const {
    const Normal normal(y);
    at.set_gradient(kGate, d_out * ungated(at, normal, bonus(at)));
    const Row d_ungated = d_out * at.input(kGate);
    at.add_to_gradient(kGain, d_ungated * normal.value);
    at.add_to_gradient(kBias, d_ungated);
    const Row d_normal = d_ungated * at.vector(kGain);
    return (d_normal - d_normal.mean() - normal.value * (d_normal * normal.value).mean()) * normal.scale;
  }

  // `d` has come back through the recurrence; what comes through the bonus is added here.
  template <class Place>
  LMSMITH_IN_KERNEL void backward(Place& at, const Step<Math>& d, const Row& d_out) const {
    const Row d_bonus = d_out * at.input(kGate);
    const Real d_weight = (d_bonus * step.v).sum();
    at.add_to_gradient(kBonus, step.r * step.k * d_weight);
    at.set_gradient(kReceptance, d.r + step.k * at.vector(kBonus) * d_weight);
    value_backward(at, d.v + d_bonus * (step.r * step.k * at.vector(kBonus)).sum());
    const Row decay_derivative = step.log_decay - step.log_decay * step.log_decay * Math::of(1 / kLeastLogDecay);
    set_biased(at, kDecay, kDecayBias, d.log_decay * decay_derivative);

    const Row key = at.input(kKey);
    const Row d_k = d.k + step.r * at.vector(kBonus) * d_weight;
    const Row d_alpha = d.alpha - d.beta * rate_;  // as beta = -alpha rate
    const Row d_removed = (step.alpha * (step.alpha * d_alpha).sum() - d_alpha) * inverse_norm_;
    at.add_to_gradient(kRemoval, d_removed * key);
    at.add_to_gradient(kReplacement, d_k * key * (rate_ - Math::of(1)));
    at.set_gradient(kKey, d_k * key_factor(at) + d_removed * at.vector(kRemoval));
    const Row d_rate = d_k * key * at.vector(kReplacement) - d.beta * step.alpha;
    set_biased(at, kRate, kRateBias, d_rate * (rate_ - rate_ * rate_));
  }

  Step<Math> step;

 private:
  static constexpr double kLeastLogDecay = -0.6065306597126334;  // -exp(-1/2)
  static constexpr double kLeastSquaredNorm = 1e-24;
  static constexpr double kNormEpsilon = 64e-5;

  struct Normal {
    LMSMITH_IN_KERNEL explicit Normal(const Row& y) {
      const Row centred = y - y.mean();
      scale = Math::inverse_root((centred * centred).mean() + Math::of(kNormEpsilon));
      value = centred * scale;
    }
    Row value;
    Real scale;
  };

  template <class Place>
  static LMSMITH_IN_KERNEL Row ungated(const Place& at, const Normal& normal, const Row& bonus) {
    return normal.value * at.vector(kGain) + at.vector(kBias) + bonus;
  }
  template <class Place>
  static LMSMITH_IN_KERNEL Row blend(const Place& at) {
    return (at.input(kBlend) + at.vector(kBlendBias)).sigmoid();
  }
  template <class Place>
  LMSMITH_IN_KERNEL Row key_factor(const Place& at) const {
    return (rate_ - Math::of(1)) * at.vector(kReplacement) + Row::all(1);
  }

  template <class Place>
  static LMSMITH_IN_KERNEL void set_biased(Place& at, Input input, Vector bias, const Row& gradient) {
    at.set_gradient(input, gradient);
    at.add_to_gradient(bias, gradient);
  }

  template <class Place>
  static LMSMITH_IN_KERNEL void value_backward(Place& at, const Row& d_v) {
    if (!at.blends()) return at.set_gradient(kValue, d_v);
    const Row share = blend(at);
    const Row d_value = d_v - d_v * share;
    at.set_gradient(kValue, d_value);
    at.set_gradient(kFirstValue, d_v * share);
    set_biased(at, kBlend, kBlendBias, d_value * share * (at.input(kFirstValue) - at.input(kValue)));
  }

  Row rate_;
  Real inverse_norm_;
};

}  // namespace lmsmith::wkv
