// Causal self-attention, and the rotary position embedding (RoPE; Su et al., 2021) that prepares its input.
#pragma once

#include "ir/sequences.h"
#include "ops/byproducts.h"

namespace lmsmith {

// A row of `qkv` holds all query heads, then all key heads, then all value heads. Query head h reads key and value
// head h / (queries / keys), as in grouped-query attention (GQA).
struct Heads {
  int64_t queries;
  int64_t keys;
  int64_t size;
  int64_t window = 0;  // a query sees only that many positions, its own included; 0 for no limit

  constexpr int64_t reach() const { return window > 0 ? window : INT32_MAX; }
  constexpr int64_t first_key(int64_t query) const { return query < reach() ? 0 : query - window + 1; }
  // Of one product, for one channel of a query: twice the keys that it sees on average.
  constexpr double mean_flops(int64_t length) const {
    const auto seen = static_cast<double>(length < reach() ? length : window);
    return seen * (2 - seen / static_cast<double>(length));
  }
  constexpr int64_t key_column() const { return queries * size; }
  constexpr int64_t value_column() const { return (queries + keys) * size; }
  constexpr int64_t columns() const { return (queries + 2 * keys) * size; }
};

// softmax(q k^T / sqrt(size)) v over each position and those before it.
struct Attention {
  static constexpr const char* kName = "attention";
  Heads heads;
  int64_t length;  // of a sequence
  Tensor qkv, out;
  Tensor log_sum;  // f32, by sequence, head and position: the log-sum-exp of a query's scores.
  Byproducts also;
  Tensor bounds;

  int64_t sequences() const { return count_sequences(*this, qkv.rows); }
  void operands(Operands& o) { also.operands(o.reads(qkv, bounds).writes(out, log_sum)); }
  double flops() const { return 2 * static_cast<double>(out.size()) * heads.mean_flops(length); }
  void backward(Tape& tape) const;
};

struct AttentionBackward {
  static constexpr const char* kName = "attention_backward";
  Heads heads;
  int64_t length;
  Tensor qkv, out, log_sum, d_out, d_qkv;
  Byproducts also;
  Tensor bounds;
  Tensor dots;  // of `d_out` and `out`, if a MatmulDots has made them; `out` is then absent

  int64_t sequences() const { return count_sequences(*this, qkv.rows); }
  void operands(Operands& o) { also.operands(o.reads(qkv, out, log_sum, d_out, bounds, dots).writes(d_qkv)); }
  double flops() const { return 4 * static_cast<double>(out.size()) * heads.mean_flops(length); }
};

// QK-norm: an RMSNorm over each query and key head.
struct HeadNorm {
  bool enabled = false;
  float epsilon = 0;
  Tensor query_gain, key_gain;  // [1, size]; both or neither
};

// Normalises each query and key head if asked, then rotates its channels (j, j + size / 2) by the angle whose cosine
// and sine are `cos_sin[position, 2j]` and `cos_sin[position, 2j + 1]`. Values pass through.
struct Rotary {
  static constexpr const char* kName = "rotary";
  Heads heads;
  Tensor in, cos_sin, positions, out;
  HeadNorm norm;
  // [3, size / 2], for kernels that make the angles themselves: the low and the high 16 bits of each pair's angle a
  // position, in 2^-32 of a turn, and then its scale.
  Tensor waves;

  void operands(Operands& o) { o.reads(in, cos_sin, waves, positions, norm.query_gain, norm.key_gain).writes(out); }
  void backward(Tape& tape) const;
};

struct RotaryBackward {
  static constexpr const char* kName = "rotary_backward";
  Heads heads;
  Tensor in;  // only with the norm
  Tensor cos_sin, positions, d_out, d_in;
  HeadNorm norm;
  Total d_query_gain, d_key_gain;
  Byproducts also;  // of `d_in`, which fusion may also make `d_out` itself

  void operands(Operands& o) {
    o.reads(in, cos_sin, positions, d_out, norm.query_gain, norm.key_gain).writes(d_in, d_query_gain, d_key_gain);
    also.operands(o);
  }
};

Tensor attention(Recorder& r, const Tensor& qkv, const Heads& heads);

// `frequencies` has the radians a position of each of the size / 2 pairs, and `scales`, if given, a factor for each.
Tensor rotary(Recorder& r, const Tensor& qkv, const Heads& heads, const std::vector<double>& frequencies,
              const HeadNorm& norm = {}, const std::vector<double>& scales = {});

}  // namespace lmsmith
