#include "passes/fuse.h"

#include <algorithm>
#include <optional>
#include <span>

#include "ops/fused/logit_gradient.h"
#include "ops/fused/matmul_dots.h"
#include "ops/fused/matmul_norm.h"
#include "ops/fused/matmul_rotary.h"
#include "ops/rwkv.h"
#include "ops/ternary.h"
#include "passes/fold_mixes.h"

namespace lmsmith {
namespace {

// An op's main result, and the byproducts that it makes of it.
struct Product {
  Tensor* tensor = nullptr;
  Byproducts* also = nullptr;
};

Product product_of(Op& op) {
  if (auto* matmul = op.as<Matmul>())
    return {matmul->activated.size() > 0 ? &matmul->activated : &matmul->out, &matmul->also};
  if (auto* norm = op.as<Norm>()) return {&norm->out, &norm->also};
  if (auto* norm = op.as<NormBackward>()) return {&norm->d_in, &norm->also};
  if (auto* activate = op.as<Activate>()) return {&activate->out, &activate->also};
  if (auto* activate = op.as<ActivateBackward>()) return {&activate->d_in, &activate->also};
  if (auto* attention = op.as<Attention>()) return {&attention->out, &attention->also};
  if (auto* attention = op.as<AttentionBackward>()) return {&attention->d_qkv, &attention->also};
  if (auto* rotary = op.as<RotaryBackward>()) return {&rotary->d_in, &rotary->also};
  if (auto* loss = op.as<CrossEntropy>()) return {&loss->d_logits, &loss->also};
  if (auto* derive = op.as<Derive>()) return {&derive->in, &derive->also};
  return {};
}

// A result, and the operand that its op adds to it.
std::pair<Tensor*, Tensor*> sum_of(Op& op) {
  if (auto* matmul = op.as<Matmul>(); matmul != nullptr && matmul->activation == Activation::none)
    return {&matmul->out, &matmul->residual};
  if (auto* norm = op.as<NormBackward>()) return {&norm->d_in, &norm->residual};
  if (auto* shift = op.as<TokenShiftBackward>(); shift != nullptr && shift->norm)
    return {&shift->norm->d_in, &shift->norm->residual};
  if (auto* wkv = op.as<Wkv7Backward>()) return {&wkv->d_in[wkv::kFirstValue], &wkv->residual};
  return {};
}

// Each rule returns the one op that does the work of `producer` and then of `consumer`, if there is one.

std::optional<Op> with_residual(Op producer, const Add& add) {
  const auto [result, residual] = sum_of(producer);
  const Byproducts* also = product_of(producer).also;
  if (residual == nullptr || *residual || (also != nullptr && also->any()) || add.a == add.b) return {};
  if (*result != add.a && *result != add.b) return {};
  *residual = *result == add.a ? add.b : add.a;
  *result = add.out;
  return producer;
}

Matmul* plain_matmul(Op& op, const Tensor& out) {
  auto* matmul = op.as<Matmul>();
  if (matmul == nullptr || matmul->out != out) return nullptr;
  return matmul->activation == Activation::none && !matmul->residual && !matmul->also.any() ? matmul : nullptr;
}

std::optional<Op> with_activation(Op producer, const Activate& activate) {
  Matmul* matmul = plain_matmul(producer, activate.in);
  if (matmul == nullptr) return {};
  matmul->activation = activate.kind;
  matmul->activated = activate.out;
  return producer;
}

std::optional<Op> with_derivative(Op producer, const ActivateBackward& derivative) {
  Matmul* matmul = plain_matmul(producer, derivative.d_out);
  if (matmul == nullptr) return {};
  matmul->activation = derivative.kind;
  matmul->activation_input = derivative.in;
  matmul->out = is_gated(derivative.kind) ? matmul->out.discarded() : derivative.d_in;
  if (is_gated(derivative.kind)) matmul->activated = derivative.d_in;
  return producer;
}

std::optional<Op> with_byproducts(Op producer, const Derive& derive) {
  const Product product = product_of(producer);
  if (product.tensor == nullptr || *product.tensor != derive.in) return {};
  Byproducts& also = *product.also;
  if ((also.column_sums && derive.also.column_sums) || (also.fp8_scale && derive.also.fp8_scale)) return {};
  const Total sums = also.column_sums ? also.column_sums : derive.also.column_sums;
  if (derive.also.fp8_scale) also = derive.also;
  also.column_sums = sums;
  return producer;
}

std::optional<Op> with_rounding(Op producer, const QuantiseRows& quantise) {
  if (quantise.activation != Activation::none) return {};
  if (auto* norm = producer.as<Norm>(); norm != nullptr && norm->out == quantise.in && !norm->quantises) {
    norm->out = quantise.out;
    norm->quantises = true;
    return producer;
  }
  auto* shift = producer.as<TokenShift>();
  if (shift == nullptr) return {};
  const auto mix = std::ranges::find(shift->out, quantise.in) - shift->out.begin();
  if (mix == kMostMixes || shift->quantised.at(mix)) return {};
  shift->quantised.at(mix) = quantise.out;
  return producer;
}

std::optional<Op> with_shift(const Op& producer, TokenShift shift) {
  const auto* norm = producer.as<Norm>();
  if (norm == nullptr || norm->out != shift.in) return {};
  shift.norm = *norm;
  shift.in = shift.in.discarded();
  return shift;
}

std::optional<Op> with_norm(Op producer, NormBackward norm) {
  auto* shift = producer.as<TokenShiftBackward>();
  if (shift == nullptr || shift->in != norm.out || shift->d_in != norm.d_out) return {};
  shift->in = shift->d_in = norm.d_out = norm.d_out.discarded();
  shift->norm = norm;
  return producer;
}

std::optional<Op> merged(const Op& producer, const Op& consumer) {
  if (const auto* shift = consumer.as<TokenShift>()) return with_shift(producer, *shift);
  if (const auto* norm = consumer.as<NormBackward>()) return with_norm(producer, *norm);
  if (const auto* add = consumer.as<Add>()) return with_residual(producer, *add);
  if (const auto* activate = consumer.as<Activate>()) return with_activation(producer, *activate);
  if (const auto* derivative = consumer.as<ActivateBackward>()) return with_derivative(producer, *derivative);
  if (const auto* derive = consumer.as<Derive>()) return with_byproducts(producer, *derive);
  if (const auto* quantise = consumer.as<QuantiseRows>()) return with_rounding(producer, *quantise);
  return {};
}

// The rules below take ops that follow one another.

// Rounding needs whole rows, which a product's tiles are not, so it takes the activation before the product can.
std::optional<Op> rounded_activation(const Op& first, const Op& second) {
  const auto* activate = first.as<Activate>();
  const auto* quantise = second.as<QuantiseRows>();
  if (activate == nullptr || quantise == nullptr || quantise->in != activate->out) return {};
  return QuantiseRows{activate->in, quantise->out, activate->kind};
}

// Once the loss has lost its own result to its FP8 copies.
std::optional<Op> unstored_logits(const Op& first, const Op& second) {
  const auto* product = first.as<Matmul>();
  const auto* loss = second.as<CrossEntropy>();
  if (product == nullptr || loss == nullptr || loss->logits != product->out) return {};
  if (loss->d_logits || !loss->also.fp8_scale) return {};
  LogitGradient both{*product, *loss};
  both.product.out = both.loss.logits = product->out.discarded();
  return both;
}

std::optional<Op> normalised_product(const Op& first, const Op& second) {
  const auto* product = first.as<Matmul>();
  if (product == nullptr) return {};
  if (const auto* norm = second.as<Norm>(); norm != nullptr && norm->in == product->out)
    return MatmulNorm{*product, *norm};
  const auto* norm = second.as<NormBackward>();
  if (norm == nullptr || norm->d_out != product->out || first.reads(norm->d_in)) return {};
  MatmulNormBackward both{*product, *norm};
  both.product.out = both.norm.d_out = product->out.discarded();
  return both;
}

std::optional<Op> rotated_product(const Op& first, const Op& second) {
  const auto* product = first.as<Matmul>();
  const auto* rotary = second.as<Rotary>();
  if (product == nullptr || rotary == nullptr || rotary->in != product->out) return {};
  MatmulRotary both{*product, *rotary};
  both.rotary.in = product->out.discarded();
  return both;
}

// The ops that `head_loss` records for a chunk, unless another pass has changed them: four, or three if it is frozen.
std::optional<HeadGradient> whole_head(std::span<const Op> ops) {
  const auto product = [&](size_t at) { return at < ops.size() ? ops[at].as<Matmul>() : nullptr; };
  const Matmul* forward = product(0);
  if (forward == nullptr || product(2) == nullptr) return {};
  const auto* loss = ops[1].as<CrossEntropy>();
  const Total d_weight =
      product(2)->transpose_a ? Total{product(2)->out, static_cast<bool>(product(2)->residual)} : Total{};
  const Matmul* to_hidden = product(d_weight ? 3 : 2);
  const Tensor& scores = forward->out;
  if (loss == nullptr || to_hidden == nullptr || loss->d_logits != scores || to_hidden->a != scores) return {};
  return HeadGradient{loss->shape,  forward->a, forward->b,   loss->targets,  loss->weights, loss->step,
                      loss->result, scores,     loss->losses, to_hidden->out, d_weight};
}

class Fuser {
 public:
  Fuser(Program& program, const Target& target, Ops ops) : program_(program), target_(target) {
    fuse_low_rank_gradients(ops, target);
    for (const Op& op : ops) count_reads(op, 1);
    ops = with_activations_joined(with_roundings_joined(with_pairs_joined(std::move(ops), rounded_activation)));
    for (size_t at = 0; at < ops.size(); ++at) {
      if (const auto head = whole_head(std::span(ops).subspan(at)); head && target.offers(*head)) {
        fused_.emplace_back(*head);
        at += head->d_weight ? 3 : 2;
      } else if (!absorb(ops[at])) {
        fused_.push_back(std::move(ops[at]));
      }
    }
    fused_ = with_pairs_joined(std::move(fused_), rotated_product);
    for (Op& op : fused_) discard_unread(op);
    for (size_t at = 1; at < fused_.size(); ++at) {
      rotate_in_place(fused_[at - 1], fused_[at]);
      move_dots(fused_[at - 1], fused_[at]);
    }
  }

  Ops finish() { return with_pairs_joined(with_pairs_joined(std::move(fused_), unstored_logits), normalised_product); }

 private:
  static constexpr int kReach = 8;  // ops; a producer further back would only lengthen lives

  void count_reads(const Op& op, int change) {
    for (const Tensor& input : op.inputs()) readers_[input.buffer] += change;
  }

  // Puts `both`, if there is one and it will do, in the place of `producer`.
  bool replace(Op& producer, const Op& consumer, std::optional<Op> both) {
    if (!both || !loses_nothing(producer, *both) || !target_.offers(*both)) return false;
    count_reads(producer, -1);
    count_reads(consumer, -1);
    count_reads(*both, 1);
    producer = std::move(*both);
    return true;
  }

  Ops with_pairs_joined(Ops ops, std::optional<Op> (*rule)(const Op&, const Op&)) {
    Ops joined;
    for (Op& op : ops) {
      if (joined.empty() || !replace(joined.back(), op, rule(joined.back(), op))) joined.push_back(std::move(op));
    }
    return joined;
  }

  // A product with the activation or derivative that follows it, and with every byproduct of the result.
  struct Joined {
    Matmul op;
    size_t first, end;  // the ops that it stands for
  };

  std::optional<Joined> joined_at(const Ops& ops, size_t first) {
    std::optional<Op> op = first + 1 < ops.size() ? merged(ops[first], ops[first + 1]) : std::nullopt;
    if (!op || op->as<Matmul>() == nullptr || op->as<Matmul>()->activation == Activation::none) return {};
    if (ops[first].as<Matmul>()->activation != Activation::none || !loses_nothing(ops[first], *op)) return {};
    int derives = 0;
    for (; first + 2 + derives < ops.size(); ++derives) {
      std::optional<Op> more = merged(*op, ops[first + 2 + derives]);
      if (!more) break;
      op = std::move(more);
    }
    Tensor& result = *product_of(*op).tensor;
    if (derives > 0 && program_.is_temporary(result) && readers_[result.buffer] == derives) result = result.discarded();
    return Joined{*op->as<Matmul>(), first, first + 2 + derives};
  }

  // The product, from `first` on, that takes in the derivative at an activation's `input`.
  std::optional<Joined> joined_backward(const Ops& ops, size_t first, const Tensor& input) {
    while (first < ops.size() && !ops[first].reads(input)) ++first;
    const std::optional<Joined> backward = joined_at(ops, first - 1);
    return backward && backward->op.activation_input == input ? backward : std::nullopt;
  }

  // Where the target can round squared ReLU, and its derivative too, in the product before it.
  Ops with_roundings_joined(Ops ops) {
    for (size_t at = 0; at + 1 < ops.size(); ++at) {
      const auto* quantise = ops[at + 1].as<QuantiseRows>();
      if (quantise == nullptr || quantise->activation != Activation::relu2) continue;
      const Tensor input = quantise->in;
      const Matmul* product = plain_matmul(ops[at], input);
      if (product == nullptr || !program_.is_temporary(input) || readers_[input.buffer] != 2) continue;
      std::optional<Joined> backward = joined_backward(ops, at + 2, input);
      MatmulQuantise forward{*product};
      forward.product.out = input.discarded();
      forward.product.activation = Activation::relu2;
      forward.product.activated = quantise->out;
      if (!backward || !target_.offers(forward) || !target_.offers(MatmulQuantiseBackward{backward->op})) continue;
      forward.derivative = {program_.allocate(input.rows, input.cols, DType::u8, Purpose::activations),
                            program_.allocate(input.rows, input.cols / RoundedDerivative::kShortestRun, DType::f32,
                                              Purpose::activations)};
      backward->op.activation_input = input.discarded();
      const auto put = [&](size_t first, size_t end, Op op) {
        ops[first] = std::move(op);
        ops.erase(ops.begin() + static_cast<std::ptrdiff_t>(first + 1), ops.begin() + static_cast<std::ptrdiff_t>(end));
      };
      put(backward->first, backward->end, MatmulQuantiseBackward{backward->op, forward.derivative});
      put(at, at + 2, forward);
    }
    return ops;
  }

  // Whether the target takes the two with nothing between them but the result, which is stored anyway.
  bool keep_result(Matmul& forward, Matmul& backward) const {
    if (forward.activation != Activation::relu2 || !forward.activated) return false;
    Matmul first = forward;
    Matmul second = backward;
    first.out = first.out.discarded();
    second.activation_input = first.activated;
    second.reads_result = true;
    if (!target_.offers(first) || !target_.offers(second)) return false;
    forward = first;
    backward = second;
    return true;
  }

  // Whether the target takes the two with a derivative between them, and in how few bytes.
  bool keep_derivative(Matmul& forward, Matmul& backward) {
    if (is_fp8(forward.a.dtype) != is_fp8(backward.a.dtype)) return false;
    forward.keeps_derivative = backward.keeps_derivative = true;
    for (const DType type : {DType::u8, forward.out.dtype}) {
      forward.out.dtype = backward.activation_input.dtype = type;
      if (!target_.offers(forward) || !target_.offers(backward)) continue;
      program_.buffers[forward.out.buffer].bytes = forward.out.bytes();
      return true;
    }
    return false;
  }

  // Where an activation's input need not be stored. A target may take these whole and none of the steps toward them.
  Ops with_activations_joined(Ops ops) {
    std::map<size_t, Joined> joined;
    for (size_t at = 0; at < ops.size(); ++at) {
      std::optional<Joined> forward = joined_at(ops, at);
      if (!forward || !forward->op.activates() || !program_.is_temporary(forward->op.out)) continue;
      const Tensor input = forward->op.out;
      if (readers_[input.buffer] == 1) {
        forward->op.out = input.discarded();
        if (target_.offers(forward->op)) joined.emplace(at, *forward);
      } else if (readers_[input.buffer] == 2) {
        std::optional<Joined> backward = joined_backward(ops, forward->end, input);
        if (backward && (keep_result(forward->op, backward->op) || keep_derivative(forward->op, backward->op)))
          joined.insert({{at, *forward}, {backward->first, *backward}});
      }
    }
    Ops result;
    readers_.clear();
    for (size_t at = 0; at < ops.size();) {
      const auto found = joined.find(at);
      result.push_back(found == joined.end() ? std::move(ops[at]) : found->second.op);
      count_reads(result.back(), 1);
      at = found == joined.end() ? at + 1 : found->second.end;
    }
    return result;
  }

  // Moves `consumer` up into an earlier op, past ops that have nothing to do with it.
  bool absorb(const Op& consumer) {
    const std::vector<Tensor> inputs = consumer.inputs();
    const std::vector<Tensor> outputs = consumer.outputs();
    for (auto op = fused_.rbegin(); op != fused_.rend() && op - fused_.rbegin() < kReach; ++op) {
      if (replace(*op, consumer, merged(*op, consumer))) return true;
      if (std::ranges::any_of(inputs, [&](const Tensor& t) { return op->writes(t); })) break;
      if (std::ranges::any_of(outputs, [&](const Tensor& t) { return op->writes(t) || op->reads(t); })) break;
    }
    return false;
  }

  // An output that the merged op no longer writes must have had the consumer as its only reader.
  bool loses_nothing(const Op& producer, const Op& both) {
    return std::ranges::all_of(producer.outputs(), [&](const Tensor& output) {
      return both.writes(output) || (program_.is_temporary(output) && readers_[output.buffer] == 1);
    });
  }

  void discard_unread(Op& op) {
    const auto discard = [&](const std::function<Tensor*(Op&)>& output_of) {
      Op leaner = op;
      Tensor* output = output_of(leaner);
      if (output == nullptr || !program_.is_temporary(*output)) return;
      if (readers_[output->buffer] > static_cast<int>(op.reads(*output))) return;
      *output = output->discarded();
      if (target_.offers(leaner)) op = std::move(leaner);
    };
    if (const Product product = product_of(op); product.also != nullptr && product.also->any()) {
      discard([](Op& o) { return product_of(o).tensor; });
    }
    if (op.as<MatmulRotary>() != nullptr) discard([](Op& o) { return &o.as<MatmulRotary>()->product.out; });
    if (op.as<TokenShift>() == nullptr) return;
    discard([](Op& o) {
      std::optional<Norm>& norm = o.as<TokenShift>()->norm;
      return norm ? &norm->out : nullptr;
    });
    for (int m = 0; m < kMostMixes; ++m) {
      if (op.as<TokenShift>()->quantised.at(m)) discard([m](Op& o) { return &o.as<TokenShift>()->out.at(m); });
    }
  }

  // The values' gradient passes through RoPE unchanged, and in place need not be copied.
  void rotate_in_place(Op& producer, Op& consumer) {
    auto* rotary = consumer.as<RotaryBackward>();
    Tensor* made = product_of(producer).tensor;
    if (rotary == nullptr || !rotary->d_in || made == nullptr || *made != rotary->d_out) return;
    if (!program_.is_temporary(*made) || readers_[made->buffer] != 1) return;
    RotaryBackward in_place = *rotary;
    in_place.d_out = in_place.d_in;
    if (target_.offers(in_place)) *made = rotary->d_out = rotary->d_in;
  }

  // The product that makes attention's `d_out` has it in hand, and can take its dots with `out`.
  void move_dots(Op& producer, Op& consumer) {
    const auto* backward = consumer.as<AttentionBackward>();
    if (backward == nullptr || backward->heads.size % MatmulDots::kRun != 0) return;
    const Matmul* product = plain_matmul(producer, backward->d_out);
    if (product == nullptr) return;
    MatmulDots with_dots{*product, backward->out};
    if (!target_.offers(with_dots) || !target_.offers(*backward)) return;
    AttentionBackward rest = *backward;
    rest.dots = with_dots.dots =
        program_.allocate(rest.out.cols / MatmulDots::kRun, rest.out.rows, DType::f32, Purpose::activations);
    rest.out = rest.out.discarded();
    producer = with_dots;
    consumer = rest;
  }

  Program& program_;
  const Target& target_;
  std::map<int32_t, int> readers_;  // by buffer
  Ops fused_;
};

}  // namespace

void fuse(Program& program, const Target& target) {
  for (Routine& routine : program.routines) routine.ops = Fuser(program, target, std::move(routine.ops)).finish();
}

}  // namespace lmsmith
