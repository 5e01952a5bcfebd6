// RWKV-7's ops (Peng et al., 2025): the token shift, and the recurrence with its gates and its read-out.
#pragma once

#include <array>
#include <optional>

#include "core/portable.h"
#include "ir/sequences.h"
#include "ir/slots.h"
#include "ops/elementwise.h"
#include "ops/norm.h"

namespace lmsmith {

constexpr int kMostMixes = 6;
using Mixed = std::array<Tensor, kMostMixes>;

// out[m][t] = in[t] + mixes[m] (in[t - 1] - in[t]), for each row m of `mixes`. Zeros come before position 0.
struct TokenShift {
  static constexpr const char* kName = "token_shift";
  Tensor positions, in, mixes;
  Tensor previous;  // when decoding: each slot's last row so far
  Slots slots;
  Mixed out;
  Mixed quantised;           // set by fusion: what QuantiseRows makes of each result, which may then be discarded
  std::optional<Norm> norm;  // set by fusion: its result takes the place of `in`, and may be discarded

  void operands(Operands& o) {
    if (norm) norm->operands(o);
    slots.operands(o).reads(positions, in, mixes).updates(previous);
    for (int m = 0; m < kMostMixes; ++m) o.writes(out[m], quantised[m]);
  }
  void backward(Tape& tape) const;
};

struct TokenShiftBackward {
  static constexpr const char* kName = "token_shift_backward";
  Tensor positions, in, mixes;
  Mixed d_out;
  Tensor d_in;
  Total d_mixes;
  std::optional<NormBackward> norm;  // set by fusion: it makes `in` again and takes `d_in`, so both are discarded

  void operands(Operands& o) {
    if (norm) norm->operands(o);
    for (Tensor& tensor : d_out) o.reads(tensor);
    o.reads(positions, in, mixes).writes(d_in, d_mixes);
  }
};

// The next four are made by passes/fold_mixes.h. A weight W times a mix m is W (1 - m) in[t] + W m in[t - 1].
constexpr int kMostFolded = 4;
using Folded = std::array<Tensor, kMostFolded>;

struct FoldMixes {
  static constexpr const char* kName = "fold_mixes";
  Tensor mixes;
  Folded weights;
  std::array<int, kMostFolded> mix_of{};  // each weight's row of `mixes`
  std::array<int, kMostMixes> kept_as{};  // each mix's row of `kept`, or -1
  Tensor folded;                          // every W (1 - m), and below them every W m
  Tensor kept;                            // the mixes that are still needed, and a row of zeros

  Operands& inputs(Operands& o) {
    for (Tensor& weight : weights) o.reads(weight);
    return o.reads(mixes);
  }
  void operands(Operands& o) { inputs(o).writes(folded, kept); }
  void backward(Tape& tape) const;
};

struct FoldMixesBackward {
  static constexpr const char* kName = "fold_mixes_backward";
  FoldMixes fold;
  Tensor d_folded, d_kept;  // f32
  Total d_mixes;
  std::array<Total, kMostFolded> d_weights;

  void operands(Operands& o) {
    fold.inputs(o).reads(d_folded, d_kept).writes(d_mixes);
    for (Total& total : d_weights) o.writes(total);
  }
};

// Adds the right half of in[t - 1] to the left half of in[t], and deals the columns out to `out`.
struct JoinShifted {
  static constexpr const char* kName = "join_shifted";
  Tensor positions, in;
  Folded out;
  std::array<Activation, kMostFolded> activations{};  // none, tanh or sigmoid

  void operands(Operands& o) {
    o.reads(positions, in);
    for (Tensor& tensor : out) o.writes(tensor);
  }
  void backward(Tape& tape) const;
};

struct JoinShiftedBackward {
  static constexpr const char* kName = "join_shifted_backward";
  Tensor positions, d_in;
  Folded out, d_out;
  std::array<Activation, kMostFolded> activations;

  void operands(Operands& o) {
    for (int i = 0; i < kMostFolded; ++i) o.reads(out[i], d_out[i]);
    o.reads(positions).writes(d_in);
  }
};

// Made by fusion: both gradients of the product that widens each of a join's results, and then the join's own.
struct LowRankBackward {
  static constexpr const char* kName = "low_rank_backward";
  JoinShiftedBackward join;  // whose `d_out` is never stored
  Folded weights, d_wide;
  std::array<Total, kMostFolded> d_weights;

  void operands(Operands& o) {
    join.operands(o);
    for (int i = 0; i < kMostFolded; ++i) o.reads(weights[i], d_wide[i]).writes(d_weights[i]);
  }
  double flops() const { return 2 * static_cast<double>(join.d_in.size()) * static_cast<double>(d_wide[0].cols); }
};

namespace wkv {

constexpr int kHead = 64;                      // channels
constexpr int kChunk = 16;                     // tokens between the states that are kept for the backward pass
constexpr int kShortestSegment = 16 * kChunk;  // of those that a back end may cut a sequence into

// A token's projections. Decay, rate and blend come before their bias and sigmoid. The last two draw the value towards
// the first layer's, and are absent in that layer.
enum Input : uint8_t { kReceptance, kKey, kValue, kDecay, kRate, kGate, kBlend, kFirstValue, kInputs };

// One row each. In the paper's code they are w0, a0, v0, k_k, k_a, r_k and the GroupNorm's two.
enum Vector : uint8_t { kDecayBias, kRateBias, kBlendBias, kRemoval, kReplacement, kBonus, kGain, kBias, kVectors };

using Inputs = std::array<Tensor, kInputs>;
using Vectors = std::array<Tensor, kVectors>;

// What the forward and the backward op both know.
struct Layer {
  int64_t length;  // of a sequence
  Inputs in;
  Vectors vectors;
  // Only in training: y, and the state at the start of each chunk of each head, in an order of the back end's own.
  // After the states comes room for one more such matrix a segment.
  Tensor read_out, states;
  Tensor bounds;

  int64_t width() const { return in[kKey].cols; }
  int64_t heads() const { return width() / kHead; }
  int64_t sequences() const { return count_sequences(*this, in[kKey].rows); }
  Tiling tiling(int64_t size = kChunk) const { return tiling_of(*this, in[kKey].rows, size); }
  double flops() const { return 8.0 * kHead * static_cast<double>(in[kKey].size()); }

  Operands& operands(Operands& o) {
    for (Tensor& tensor : in) o.reads(tensor);
    for (Tensor& tensor : vectors) o.reads(tensor);
    return o.reads(bounds);
  }
};

}  // namespace wkv

// All of a time-mix layer between its projections. Each head has a state S, of values by keys, that starts as 0:
//   S <- S diag(exp(log_decay)) + (S alpha) beta^T + v k^T,   y = S r.
// ops/wkv_token.h makes these six vectors from the inputs, and `out` from y.
struct Wkv7 {
  static constexpr const char* kName = "wkv7";
  wkv::Layer layer;
  Tensor out;
  Tensor state;  // when decoding: [slots * width, kHead] f32
  Slots slots;

  void operands(Operands& o) {
    slots.operands(layer.operands(o)).writes(out, layer.read_out, layer.states).updates(state);
  }
  double flops() const { return layer.flops(); }
  void backward(Tape& tape) const;
};

struct Wkv7Backward {
  static constexpr const char* kName = "wkv7_backward";
  wkv::Layer layer;
  Tensor d_out;
  wkv::Inputs d_in;
  std::array<Total, wkv::kVectors> d_vectors;
  Tensor residual;  // set by fusion: added to the first value's gradient

  void operands(Operands& o) {
    layer.operands(o).reads(layer.read_out, layer.states, d_out, residual);
    for (Tensor& tensor : d_in) o.writes(tensor);
    for (Total& total : d_vectors) o.writes(total);
  }
  double flops() const { return 2 * layer.flops(); }
};

Mixed token_shift(Recorder& r, const Tensor& x, const Tensor& mixes);
Tensor wkv7(Recorder& r, const wkv::Inputs& in, const wkv::Vectors& vectors);

}  // namespace lmsmith
