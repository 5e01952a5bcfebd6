#include "passes/fuse_decoding.h"

#include <optional>

#include "ops/decoding.h"
#include "ops/matmul.h"
#include "ops/norm.h"

namespace lmsmith {
namespace {

std::optional<Op> as_gemv(const Op& op, const Program& program) {
  const auto* product = op.as<Matmul>();
  if (product == nullptr || product->transpose_a || !product->transpose_b || product->batch != 1) return {};
  if (product->thin || product->scale != 1 || product->residual_scale != 1 || program.is_temporary(product->b))
    return {};
  return Gemv{product->a, product->b, product->out, product->bias, product->residual};
}

// The one op that does the work of both, where `second` reads `between` from `first`.
std::optional<Op> joined_for_decoding(const Op& first, const Tensor& between, Op second) {
  const auto* norm = first.as<Norm>();
  if (auto* gemv = second.as<Gemv>(); gemv != nullptr && norm != nullptr && gemv->in == between) {
    if (norm->centred || norm->bias) return {};
    gemv->in = norm->in;
    gemv->normalises = true;
    gemv->epsilon = norm->epsilon;
    gemv->gain = norm->gain;
    return second;
  }
  const auto* rope = first.as<Rotary>();
  if (auto* attention = second.as<PagedAttention>();
      attention != nullptr && rope != nullptr && attention->qkv == between) {
    attention->qkv = rope->in;
    attention->cos_sin = rope->cos_sin;
    attention->norm = rope->norm;
    return second;
  }
  if (first.as<Gemv>() == nullptr || first.as<Gemv>()->residual) return {};
  Gemv gemv = *first.as<Gemv>();
  if (const auto* add = second.as<Add>(); add != nullptr && (add->a == between) != (add->b == between)) {
    gemv.residual = add->a == between ? add->b : add->a;
    gemv.out = add->out;
    return gemv;
  }
  const auto* activate = second.as<Activate>();
  if (activate == nullptr || activate->in != between || gemv.activation != Activation::none) return {};
  gemv.activation = activate->kind;
  gemv.out = activate->out;
  return gemv;
}

Ops fused_for_decoding(Ops ops, const Program& program, const Target& target) {
  std::map<int32_t, int> readers;  // by buffer
  for (const Op& op : ops) {
    for (const Tensor& input : op.inputs()) ++readers[input.buffer];
  }
  const auto join = [&](const Op& first, const Op& second) -> std::optional<Op> {
    const std::vector<Tensor> outputs = first.outputs();
    if (outputs.empty() || !program.is_temporary(outputs[0]) || readers[outputs[0].buffer] != 1) return {};
    std::optional<Op> both = joined_for_decoding(first, outputs[0], second);
    return both && target.offers(*both) ? both : std::nullopt;
  };
  Ops fused;
  for (Op& op : ops) {
    if (std::optional<Op> gemv = as_gemv(op, program); gemv && target.offers(*gemv)) op = std::move(*gemv);
    if (std::optional<Op> both = fused.empty() ? std::nullopt : join(fused.back(), op)) {
      fused.back() = std::move(*both);
    } else {
      fused.push_back(std::move(op));
    }
  }
  return fused;
}

}  // namespace

void fuse_decoding(Program& program, const Target& target) {
  for (Routine& routine : program.routines) routine.ops = fused_for_decoding(std::move(routine.ops), program, target);
}

}  // namespace lmsmith
