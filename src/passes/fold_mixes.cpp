#include "passes/fold_mixes.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>

#include "ops/matmul.h"
#include "ops/rwkv.h"

namespace lmsmith {
namespace {

class MixFolder {
 public:
  MixFolder(Recorder& recorder, const Target& target) : r_(recorder), target_(target), ops_(recorder.finish()) {}

  void run() {
    for (const Op& op : ops_) {
      const auto* shift = op.as<TokenShift>();
      if (!replaced_.contains(&op) && (shift == nullptr || !add_folded(*shift))) result_.push_back(op);
    }
    for (Op& op : result_) r_.emit(std::move(op));
  }

 private:
  std::vector<const Op*> readers_of(const Tensor& tensor) const {
    std::vector<const Op*> readers;
    for (const Op& op : ops_) {
      if (op.reads(tensor)) readers.push_back(&op);
    }
    return readers;
  }

  bool is_thin_product(const Op& op, const Tensor& in) const {
    const auto* product = op.as<Matmul>();
    return product != nullptr && product->a == in && product->full_precision && product->transpose_b &&
           !product->bias && !product->residual && product->scale == 1 && !r_.program().is_temporary(product->b);
  }

  // Null unless it alone reads `in`, and JoinShifted can do its work.
  const Op* activation_of(const Tensor& in) const {
    const std::vector<const Op*> readers = readers_of(in);
    const Activate* op = readers.size() == 1 ? readers[0]->as<Activate>() : nullptr;
    return op != nullptr && (op->kind == Activation::tanh || op->kind == Activation::sigmoid) ? readers[0] : nullptr;
  }

  bool add_folded(const TokenShift& whole) {
    if (result_.empty() || r_.program().is_temporary(whole.mixes)) return false;
    // Beside an adapter's weights, frozen mixes would seem to need gradients, and so would all that reads them.
    if (const Parameter* mixes = r_.parameters().owner(whole.mixes); mixes != nullptr && mixes->frozen) return false;
    FoldMixes fold{.mixes = whole.mixes};
    TokenShift shift{.positions = whole.positions, .in = whole.in};
    JoinShifted join{.positions = whole.positions};
    std::set<const Op*> replaced;
    int products = 0;
    int kept = 0;
    int64_t ranks = 0;
    for (int m = 0; m < whole.mixes.rows; ++m) {
      bool needed = false;
      for (const Op* reader : readers_of(whole.out.at(m))) {
        if (!is_thin_product(*reader, whole.out.at(m))) {
          needed = true;
          continue;
        }
        if (products == kMostFolded) return false;
        const Matmul& product = *reader->as<Matmul>();
        const Op* activation = activation_of(product.out);
        replaced.insert({reader, activation});
        fold.weights.at(products) = product.b;
        fold.mix_of.at(products) = m;
        join.out.at(products) = activation != nullptr ? activation->as<Activate>()->out : product.out;
        join.activations.at(products++) = activation != nullptr ? activation->as<Activate>()->kind : Activation::none;
        ranks += product.n();
      }
      fold.kept_as.at(m) = needed ? kept : -1;
      if (needed) shift.out.at(kept++) = whole.out.at(m);
    }
    // The unshifted input takes the place of one mix.
    if (products == 0 || kept + 1 >= whole.mixes.rows || !target_.offers(join)) return false;

    fold.folded = r_.temporary(2 * ranks, whole.in.cols);
    shift.mixes = fold.kept = r_.temporary(kept + 1, whole.in.cols);
    const Tensor unshifted = shift.out.at(kept) = r_.like(whole.in);
    join.in = r_.temporary(whole.in.rows, 2 * ranks);
    result_.insert(result_.end() - 1, fold);  // not between the shift and a norm, which fuse
    result_.emplace_back(shift);
    result_.emplace_back(
        Matmul{.a = unshifted, .b = fold.folded, .out = join.in, .transpose_b = true, .full_precision = true});
    result_.emplace_back(join);
    replaced_.merge(replaced);
    return true;
  }

  Recorder& r_;
  const Target& target_;
  Ops ops_, result_;
  std::set<const Op*> replaced_;
};

// Whether these are the two ops that `Matmul::backward` records for a plain product of `in`.
bool are_gradients(const Matmul* to_weight, const Matmul* to_input, const Tensor& in) {
  return to_weight != nullptr && to_input != nullptr && to_weight->transpose_a && to_weight->b == in &&
         to_weight->a == to_input->a && !to_input->transpose_b && !to_input->thin;
}

// Adds the places of the products that it stands for to `replaced`.
std::optional<LowRankBackward> with_gradients(const Ops& ops, size_t at, std::set<size_t>& replaced) {
  LowRankBackward fused{*ops[at].as<JoinShiftedBackward>()};
  for (int i = 0; i < kMostFolded; ++i) {
    Tensor& d_out = fused.join.d_out.at(i);
    if (!d_out) continue;
    size_t writer = at;
    while (writer > 1 && !ops[writer].writes(d_out)) --writer;
    const auto* to_weight = ops[writer - 1].as<Matmul>();
    const auto* to_input = ops[writer].as<Matmul>();
    if (!are_gradients(to_weight, to_input, fused.join.out.at(i))) return {};
    fused.weights.at(i) = to_input->b;
    fused.d_wide.at(i) = to_input->a;
    fused.d_weights.at(i) = {to_weight->out, static_cast<bool>(to_weight->residual)};
    d_out = d_out.discarded();
    replaced.insert({writer - 1, writer});
  }
  return fused;
}

}  // namespace

void fold_mixes(Recorder& recorder, const Target& target) {
  if (std::ranges::none_of(recorder.ops(), [](const Op& op) { return op.as<TokenShift>() != nullptr; })) return;
  MixFolder(recorder, target).run();
}

void fuse_low_rank_gradients(Ops& ops, const Target& target) {
  for (size_t at = 0; at < ops.size(); ++at) {
    if (ops[at].as<JoinShiftedBackward>() == nullptr) continue;
    std::set<size_t> replaced;
    const std::optional<LowRankBackward> fused = with_gradients(ops, at, replaced);
    if (!fused || !target.offers(*fused)) continue;
    ops[at] = *fused;
    for (const size_t place : std::views::reverse(replaced))
      ops.erase(ops.begin() + static_cast<std::ptrdiff_t>(place));
    at -= replaced.size();
  }
}

}  // namespace lmsmith
