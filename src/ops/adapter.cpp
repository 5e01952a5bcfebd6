#include "ops/adapter.h"

#include <algorithm>

#include "core/fail.h"
#include "ops/tape.h"

namespace lmsmith {
namespace {

const Tensor& working_weights(const Recorder& r, int id) { return r.parameters().list()[id].working; }

// All that is thin stays out of FP8.
Tensor thin_product(Recorder& r, const Tensor& a, const Tensor& b, bool transpose_b) {
  const Tensor out = r.temporary(a.rows, transpose_b ? b.rows : b.cols);
  r.emit(Matmul{.a = a, .b = b, .out = out, .transpose_b = transpose_b, .full_precision = true});
  return out;
}

void thin_gradient(Tape& tape, const Tensor& d_out, const Tensor& x, const Total& d_weight) {
  Matmul product = weight_gradient(d_out, x, d_weight);
  product.full_precision = true;
  tape.emit(product);
}

Diagonal diagonal_of(const Recorder& r, const LowRank& pairs) {
  if (pairs.parts.size() > Diagonal::kMostParts) fail("a matrix has adapters on {} parts", pairs.parts.size());
  Diagonal diagonal{.rank = working_weights(r, pairs.up).cols, .scale = pairs.scale};
  std::ranges::copy(pairs.parts, diagonal.parts.begin());
  return diagonal;
}

// The [outputs, parts * rank] matrix that follows the stacked `down`.
Tensor dense_up(Recorder& r, const Parameter& layer, const LowRank& pairs) {
  const Tensor& stacked = working_weights(r, pairs.up);
  if (pairs.parts.size() == 1 && stacked.rows == layer.rows && pairs.scale == 1) return stacked;
  const Tensor dense = r.temporary(layer.rows, working_weights(r, pairs.down).rows);
  r.emit(BlockDiagonal{diagonal_of(r, pairs), stacked, dense});
  return dense;
}

bool suits_pair_products(const Parameter& layer, const LowRank& pairs, const Tensor& up) {
  const auto aligned = [](int64_t column) { return column % PairProducts::kColumnMultiple == 0; };
  return up.dtype == DType::bf16 && up.cols % 2 == 0 && up.cols <= PairProducts::kLargestRank && aligned(layer.rows) &&
         aligned(layer.cols) &&
         std::ranges::all_of(pairs.parts, [&](const Range& part) { return aligned(part.first) && aligned(part.end); });
}

// Records the gradient of `up`, and returns that of `narrow`.
Tensor up_backward(Tape& tape, const Parameter& layer, const LowRank& pairs, const Tensor& d_out,
                   const Tensor& narrow) {
  Recorder& r = tape.recorder();
  const Tensor& stacked = working_weights(r, pairs.up);
  const Total d_stacked = tape.parameter_gradient(stacked);
  if (suits_pair_products(layer, pairs, stacked)) {
    const Tensor d_narrow = r.like(narrow);
    tape.emit(PairProducts{layer.id, diagonal_of(r, pairs), false, d_out, {}, stacked, narrow, d_narrow, d_stacked});
    return d_narrow;
  }
  const Tensor up = dense_up(r, layer, pairs);
  const Total d_up = up == stacked ? d_stacked : Total{r.temporary(up.rows, up.cols, DType::f32)};
  thin_gradient(tape, d_out, narrow, d_up);
  if (up != stacked) tape.emit(BlockDiagonalBackward{diagonal_of(r, pairs), d_up.tensor, d_stacked});
  return thin_product(r, d_out, up, false);
}

// One side's two products need one from the other side, and give it what its second needs. So only one side can be
// read once, and that is the wider.
void merged_pairs_backward(Tape& tape, const Parameter& layer, const LowRank& pairs, const Tensor& x,
                           const Tensor& d_out) {
  Recorder& r = tape.recorder();
  const Tensor& down = working_weights(r, pairs.down);
  const Tensor& up = working_weights(r, pairs.up);
  const Total d_down = tape.parameter_gradient(down);
  if (x.cols <= d_out.cols || pairs.parts.front().size() != d_out.cols || !suits_pair_products(layer, pairs, up))
    return thin_gradient(tape, up_backward(tape, layer, pairs, d_out, thin_product(r, x, down, true)), x, d_down);
  const Diagonal whole{{Range{0, x.cols}}, up.cols, pairs.scale};
  const Tensor narrow = r.temporary(x.rows, down.rows);
  tape.emit(PairProducts{layer.id, whole, true, x, {}, down, thin_product(r, d_out, up, false), narrow, d_down});
  thin_gradient(tape, d_out, narrow, tape.parameter_gradient(up));
}

template <class Kind>
Kind writer_of(const Recorder& r, const Tensor& tensor) {
  return *std::ranges::find_if(r.ops(), [&](const Op& op) {
            return op.as<Kind>() != nullptr && op.as<Kind>()->out == tensor;
          })->template as<Kind>();
}

Tensor ids_of(Recorder& r, const Parameter& table, const std::vector<int64_t>& ids) {
  return r.constant(table.name + ".ids", 1, std::ssize(ids), [&](int64_t, int64_t j) { return ids[j]; });
}

}  // namespace

ThinProduct unmerged_pairs(Recorder& r, const Tensor& weight, const Tensor& x) {
  const Parameter* layer = r.parameters().merges_adapters ? nullptr : r.parameters().owner(weight);
  if (layer == nullptr || !layer->low_rank) return {};
  const LowRank& pairs = *layer->low_rank;
  const float usual_rate = r.exchange_dropout(pairs.dropout);
  const Tensor kept = dropout(r, x);
  r.exchange_dropout(usual_rate);
  return {thin_product(r, kept, working_weights(r, pairs.down), true), dense_up(r, *layer, pairs), true};
}

ThinProduct pairs_backward(Tape& tape, const Matmul& forward, const Tensor& d_out) {
  Recorder& r = tape.recorder();
  const Parameter* layer = forward.thin || r.parameters().merges_adapters ? r.parameters().owner(forward.b) : nullptr;
  if (layer == nullptr || !layer->low_rank) return {};
  const LowRank& pairs = *layer->low_rank;
  if (!forward.thin) {
    merged_pairs_backward(tape, *layer, pairs, forward.a, d_out);
    return {};
  }
  const Tensor& down = working_weights(r, pairs.down);
  const Tensor kept = pairs.dropout > 0 ? writer_of<Matmul>(r, forward.thin.a).a : forward.a;
  const Tensor d_narrow = up_backward(tape, *layer, pairs, d_out, forward.thin.a);
  thin_gradient(tape, d_narrow, kept, tape.parameter_gradient(down));
  if (kept == forward.a) return {d_narrow, down};
  if (!tape.requires_gradient(forward.a)) return {};
  // Here, before the large product, which can then add it to its result.
  Dropout mask = writer_of<Dropout>(r, kept);
  mask.in = thin_product(r, d_narrow, down, false);
  mask.out = tape.new_gradient(forward.a);
  tape.emit(mask);
  return {};
}

void embedded_rows_backward(Tape& tape, const Tensor& table, const Tensor& tokens, const Tensor& d_out) {
  Recorder& r = tape.recorder();
  const Parameter* owner = r.parameters().owner(table);
  if (owner == nullptr || !owner->trained_rows) return;
  const Tensor& values = working_weights(r, owner->trained_rows->values);
  const Tensor chosen = r.temporary(d_out.rows, values.rows);
  tape.emit(OneHot{tokens, ids_of(r, *owner, owner->trained_rows->ids), chosen});
  thin_gradient(tape, chosen, d_out, tape.parameter_gradient(values));
}

void head_rows_backward(Tape& tape, const Head& head, const Tensor& targets, const Tensor& losses,
                        const Tensor& weights) {
  Recorder& r = tape.recorder();
  const Parameter* owner = r.parameters().owner(head.weight);
  if (owner == nullptr || !owner->trained_rows) return;
  const Tensor& values = working_weights(r, owner->trained_rows->values);
  const Tensor some = r.temporary(head.hidden.rows, values.rows, DType::f32);
  const Tensor d_some = r.temporary(some.rows, some.cols);
  tape.emit(Matmul{.a = head.hidden, .b = values, .out = some, .transpose_b = true, .full_precision = true});
  tape.emit(SomeLogitGradients{head.loss.soft_cap, head.hidden, head.weight, targets, losses, weights, r.pass().step,
                               r.pass().result, ids_of(r, *owner, owner->trained_rows->ids), some, d_some});
  thin_gradient(tape, d_some, head.hidden, tape.parameter_gradient(values));
}

}  // namespace lmsmith
