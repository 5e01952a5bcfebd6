#include "passes/recompute.h"

#include <algorithm>
#include <optional>
#include <set>

#include "ops/fused/logit_gradient.h"
#include "ops/fused/matmul_norm.h"
#include "ops/fused/matmul_rotary.h"
#include "ops/ternary.h"

namespace lmsmith {
namespace {

// The ops up to and including the one that makes the first logits; 0 in a routine with no backward pass.
size_t forward_size_of(const Ops& ops) {
  for (size_t at = 0; at < ops.size(); ++at) {
    if (ops[at].as<HeadGradient>() != nullptr || ops[at].as<LogitGradient>() != nullptr) return at + 1;
    if (const auto* loss = ops[at].as<CrossEntropy>(); loss != nullptr && loss->step) return at;
  }
  return 0;
}

bool adds_to_stream(const Op& op) {
  const auto* product = op.as<Matmul>();
  return op.as<Add>() != nullptr || (product != nullptr && product->residual);
}

// A product with a fused activation is not free, but its two wide results are half of what a block keeps.
bool is_cheap(const Op& op) {
  const auto* product = op.as<Matmul>();
  return op.flops() == 0 || (product != nullptr && product->activates()) || op.as<MatmulQuantise>() != nullptr;
}

// What is repeated of an op. A product that adds to the stream never is, nor at the selective level one that RoPE
// follows, but their epilogues may be.
std::optional<Op> repeatable_part(Op op, Recompute level) {
  if (auto* both = op.as<MatmulNorm>()) {
    if (adds_to_stream(both->product)) return NormAgain{both->norm};
    both->norm.in = both->norm.in.discarded();  // it is the op's own result, and no input to make first
  }
  if (auto* both = op.as<MatmulRotary>(); both != nullptr && both->product.out && level == Recompute::selective) {
    both->rotary.in = both->product.out;
    return both->rotary;
  }
  return adds_to_stream(op) ? std::nullopt : std::optional(op);
}

class Rewriter {
 public:
  Rewriter(Program& program, const Ops& ops, size_t forward_size, Recompute level, int64_t kept_bytes)
      : program_(program),
        room_(kept_bytes),
        result_(ops.begin(), ops.begin() + static_cast<std::ptrdiff_t>(forward_size)) {
    choose_dropped(ops, forward_size, level);
    for (size_t at = forward_size; at < ops.size(); ++at) result_.push_back(with_inputs_remade(ops[at]));
  }

  Ops finish() { return std::move(result_); }

 private:
  void choose_dropped(const Ops& ops, size_t forward_size, Recompute level) {
    std::map<int32_t, int> writers;
    std::set<int32_t> saved;  // what the backward pass reads
    for (size_t at = 0; at < ops.size(); ++at) {
      for (const Tensor& output : ops[at].outputs()) ++writers[output.buffer];
      if (at < forward_size) continue;
      for (const Tensor& input : ops[at].inputs()) saved.insert(input.buffer);
    }
    const auto costs_nothing = [&](const Tensor& t) {
      return !program_.is_temporary(t) || saved.contains(t.buffer) || dropped_.contains(t.buffer);
    };
    const Op& head = ops[forward_size - 1];
    for (size_t at = 0; at + 1 < forward_size; ++at) {
      const std::optional<Op> part = repeatable_part(ops[at], level);
      if (!part) continue;
      const Op& op = *part;
      if (level == Recompute::selective && !(is_cheap(op) && std::ranges::all_of(op.inputs(), costs_nothing))) continue;
      if (op.flops() > 0 && take_room_for(op)) continue;
      for (const Tensor& output : op.outputs()) {
        const bool whole = program_.is_temporary(output) && writers[output.buffer] == 1;
        if (whole && !head.reads(output)) dropped_.emplace(output.buffer, op);
      }
    }
  }

  bool take_room_for(const Op& op) {
    int64_t bytes = 0;
    for (const Tensor& output : op.outputs()) bytes += output.bytes();
    if (bytes > room_) return false;
    room_ -= bytes;
    return true;
  }

  // Emits the ops that make again whatever `op` reads that was dropped, and points it at the new copies.
  Op with_inputs_remade(Op op) {  // NOLINT(misc-no-recursion): as deep as one block is long
    for (const Operand& operand : op.operands()) {
      int32_t& buffer = operand.tensor->buffer;
      if (operand.written || !dropped_.contains(buffer)) continue;
      if (!remade_.contains(buffer)) emit_again(with_inputs_remade(dropped_.at(buffer)));
      buffer = remade_[buffer];
    }
    return op;
  }

  void emit_again(Op op) {
    for (const Operand& operand : op.operands()) {
      if (operand.read || !program_.is_temporary(*operand.tensor)) continue;
      int32_t& buffer = operand.tensor->buffer;
      const Tensor copy = program_.allocate(1, program_.buffers[buffer].bytes, DType::u8, Purpose::activations);
      remade_[buffer] = copy.buffer;
      buffer = copy.buffer;
    }
    result_.push_back(std::move(op));
  }

  Program& program_;
  int64_t room_;
  Ops result_;
  std::map<int32_t, Op> dropped_;  // each buffer's writer
  std::map<int32_t, int32_t> remade_;
};

}  // namespace

void recompute(Program& program, Ops& ops, Recompute level, int64_t kept_bytes) {
  const size_t forward_size = forward_size_of(ops);
  if (level != Recompute::none && forward_size > 0)
    ops = Rewriter(program, ops, forward_size, level, kept_bytes).finish();
}

}  // namespace lmsmith
