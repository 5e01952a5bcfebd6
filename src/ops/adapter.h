// What trains beside frozen weights: low-rank pairs, and a few rows of a table. See LowRank and TrainedRows.
//
// A layer's pairs reach its result in one of two ways. They can be the thin part of its large products, which costs
// work for each token. Or they are merged into a short-lived copy of the weights, which costs a pass over those.
// `Parameters::merges_adapters` says which.
#pragma once

#include <array>
#include <cmath>
#include <cstring>

#include "ir/parameters.h"
#include "ir/step_state.h"
#include "ops/loss.h"
#include "ops/matmul.h"

namespace lmsmith {

// Frozen weights lie on the 16-bit grid, so rounding to nearest would undo every change of less than half a step, which
// most of an adapter's are. This rounds up with a chance that is fixed for each weight, and so keeps them on average.
// The result is still a float, with `dropped_bits` zeros at its end.
LMSMITH_HOST_DEVICE inline float dithered(float value, uint32_t parameter, uint32_t index, int dropped_bits) {
  uint32_t noise = (index + parameter * 0x632BE5ABU) * 0x9E3779B1U;
  noise = (noise ^ (noise >> 15)) * 0x85EBCA6BU;
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  if (fabsf(value) < INFINITY) bits = (bits + (noise >> (32 - dropped_bits))) >> dropped_bits << dropped_bits;
  memcpy(&value, &bits, sizeof bits);
  return value;
}

constexpr int bits_dropped_by(DType type) { return type == DType::bf16 ? 16 : 13; }  // of a 16-bit type

// out = weight + scale * up down, summed in fp32 and `dithered` to a 16-bit type. Without a pair, it rounds to nearest.
struct MergeWeight {
  static constexpr const char* kName = "merge_weight";
  Tensor weight;         // the whole matrix, or else
  Tensor codes, scales;  // the whole matrix in NF4
  int64_t first = 0;     // the element of it at which `out` starts
  Tensor down, up;       // optional
  float scale = 1;
  Tensor out;
  uint32_t parameter = 0;  // its id

  void operands(Operands& o) { o.reads(weight, codes, scales, down, up).writes(out); }
};

// Where the stacked `up` of a LowRank lies in a dense matrix that has a group of columns for each part.
struct Diagonal {
  static constexpr int kMostParts = 3;
  std::array<Range, kMostParts> parts;  // unused ones are empty
  int64_t rank = 0;
  float scale = 1;

  // Of a dense element, in the stack; -1 off the blocks.
  LMSMITH_HOST_DEVICE int64_t place_of(int64_t row, int64_t col) const {
    int64_t above = 0;
    for (int part = 0; part < kMostParts; ++part) {
      const int64_t first = parts[part].first, end = parts[part].end;
      if (col / rank == part && first <= row && row < end) return (above + row - first) * rank + col % rank;
      above += end - first;
    }
    return -1;
  }
};

// dense = scale * the block-diagonal matrix, so that one product serves queries, keys and values.
struct BlockDiagonal {
  static constexpr const char* kName = "block_diagonal";
  Diagonal diagonal;
  Tensor stacked, dense;

  void operands(Operands& o) { o.reads(stacked).writes(dense); }
};

struct BlockDiagonalBackward {
  static constexpr const char* kName = "block_diagonal_backward";
  Diagonal diagonal;
  Tensor d_dense;  // f32
  Total d_stacked;

  void operands(Operands& o) { o.reads(d_dense).writes(d_stacked); }
};

// A layer's backward pass has two thin products with its result's gradient, and if it is merged two with its input.
// These are two of them in one pass, and in FP8 over the copy that the large product reads. With F the block-diagonal
// matrix of `factor`:
//   narrow = wide F        the gradient of F = wide^T other
struct PairProducts {
  static constexpr const char* kName = "pair_products";
  static constexpr int64_t kColumnMultiple = 16;  // of `wide`, and of the bounds of its parts
  static constexpr int64_t kLargestRank = 64;     // and it is even

  int layer = 0;          // the frozen parameter's id
  Diagonal diagonal;      // over the columns of `wide`
  bool of_input = false;  // `factor` is then one `down`, and so stored transposed
  Tensor wide;            // bf16 or FP8
  Tensor wide_scale;      // an Fp8Scale
  Tensor factor, other, narrow;
  Total d_factor;

  void operands(Operands& o) { o.reads(wide, wide_scale, factor, other).writes(narrow, d_factor); }
  double flops() const { return 4 * static_cast<double>(wide.rows) * static_cast<double>(factor.size()); }
};

// out[i, j] = 1 where tokens[i] is ids[j], and else 0.
struct OneHot {
  static constexpr const char* kName = "one_hot";
  Tensor tokens;
  Tensor ids;  // f32
  Tensor out;

  void operands(Operands& o) { o.reads(tokens, ids).writes(out); }
};

// The columns `ids` of what CrossEntropy gives as `d_logits`, but for its penalty. A row's loss and its target's logit
// give the softmax's sum, so the head's own kernels need not keep anything.
struct SomeLogitGradients {
  static constexpr const char* kName = "some_logit_gradients";
  float soft_cap = 0;
  Tensor hidden, weight, targets, losses, weights, step, result;
  Tensor ids, logits;  // f32; the logits are of these ids, and not yet capped
  Tensor d_logits;

  void operands(Operands& o) {
    o.reads(hidden, weight, targets, losses, weights, step, result, ids, logits).writes(d_logits);
  }
};

// Of a row's loss, by one logit.
LMSMITH_HOST_DEVICE inline float loss_slope(float cap, float logit, float target_logit, float loss, bool is_target) {
  if (cap == 0) return expf(logit - target_logit - loss) - (is_target ? 1.0F : 0.0F);
  const float squashed = tanhf(logit / cap);
  const float probability = expf(cap * (squashed - tanhf(target_logit / cap)) - loss);
  return (probability - (is_target ? 1.0F : 0.0F)) * (1 - squashed * squashed);
}

// What a weight's pairs add to its product with x, if it has any that are not merged.
ThinProduct unmerged_pairs(Recorder& r, const Tensor& weight, const Tensor& x);

// Backward rules call these for their frozen operands. Each does nothing where there is no such adapter. The first
// returns what is left to add to the product that gives the input's gradient.
ThinProduct pairs_backward(Tape& tape, const Matmul& forward, const Tensor& d_out);
void embedded_rows_backward(Tape& tape, const Tensor& table, const Tensor& tokens, const Tensor& d_out);
void head_rows_backward(Tape& tape, const Head& head, const Tensor& targets, const Tensor& losses,
                        const Tensor& weights);

// The ops on the host, for some rows of their result. They are too slight to deserve a kernel for each instruction set.
void run_rows(const MergeWeight& op, Range rows);
void run_rows(const BlockDiagonal& op, Range rows);
void run_rows(const BlockDiagonalBackward& op, Range rows);  // of `d_dense`
void run_rows(const OneHot& op, Range rows);
void run_rows(const SomeLogitGradients& op, Range rows);

}  // namespace lmsmith
