#include "passes/weight_gradients.h"

#include <algorithm>
#include <span>

#include "ops/fused/weight_gradients.h"
#include "ops/update.h"

namespace lmsmith {
namespace {

bool must_precede(const Op& earlier, const Op& later) {
  return std::ranges::any_of(earlier.outputs(), [&](const Tensor& t) { return later.reads(t) || later.writes(t); }) ||
         std::ranges::any_of(later.outputs(), [&](const Tensor& t) { return earlier.reads(t); });
}

// By parameter, the member that writes the whole of its gradient and is the last to write any.
using Finishers = std::map<const Parameter*, WeightGradients::Member*>;

Finishers finishers_in(Ops& ops, const Parameters& parameters) {
  Finishers finishers;
  for (Op& op : ops) {
    for (const Tensor& output : op.outputs()) {
      if (output.buffer == parameters.gradients.buffer) finishers.erase(parameters.owner(output));
    }
    auto* group = op.as<WeightGradients>();
    if (group == nullptr) continue;
    for (WeightGradients::Member& member : group->members) {
      const Parameter* owner = parameters.owner(member.product.out);
      if (owner != nullptr && owner->gradient == member.product.out) finishers[owner] = &member;
    }
  }
  return finishers;
}

}  // namespace

void group_weight_gradients(Ops& ops, const Target& target) {
  Ops result;
  WeightGradients waiting;
  const auto launch = [&] {
    if (!waiting.members.empty()) result.emplace_back(std::exchange(waiting, {}));
  };
  for (Op& op : ops) {
    if (must_precede(waiting, op)) launch();
    const auto* product = op.as<Matmul>();
    if (product == nullptr || !target.offers(WeightGradients{{{*product}}})) {
      result.push_back(std::move(op));
      continue;
    }
    waiting.members.push_back({*product});
    if (target.offers(waiting)) continue;
    waiting.members.pop_back();
    launch();
    waiting.members.push_back({*product});
  }
  launch();
  ops = std::move(result);
}

void measure_in_groups(Program& program, const Parameters& parameters, const std::vector<int>& passes, int clip) {
  Ops& ops = program.routines[clip].ops;
  auto* whole = ops.empty() ? nullptr : ops.front().as<Reduce>();
  if (whole == nullptr || whole->in != parameters.gradients) return;
  std::vector<Finishers> finishers;
  finishers.reserve(passes.size());
  for (const int pass : passes) finishers.push_back(finishers_in(program.routines[pass].ops, parameters));
  const auto measured = [&](const Parameter* p) {
    return std::ranges::all_of(finishers, [&](const Finishers& of_pass) { return of_pass.contains(p); });
  };
  const std::vector<const Parameter*> order = parameters.trainable();
  const auto first = std::ranges::find_if(order, measured);
  const std::span stretch(first, std::find_if_not(first, order.end(), measured));
  if (stretch.empty()) return;

  int64_t count = 0;
  for (const Parameter* p : stretch) count += WeightGradients::tiles_of(p->gradient);
  const Tensor squares = program.allocate(1, count, DType::f32, Purpose::state);
  for (const Parameter* p : stretch) {
    const int64_t size = WeightGradients::tiles_of(p->gradient);
    count -= size;
    for (Finishers& of_pass : finishers) of_pass[p]->squares = squares.slice(count, size);
  }
  const Total sum{whole->out.tensor, true};
  *whole = {.in = squares, .out = whole->out};
  const int64_t end = stretch.back()->offset + stretch.back()->size();
  for (const Range rest : {Range{0, stretch.front()->offset}, {end, parameters.gradients.size()}}) {
    if (rest.size() == 0) continue;
    ops.insert(ops.begin() + 1,
               Reduce{.in = parameters.gradients.slice(rest.first, rest.size()), .out = sum, .squares = true});
  }
}

}  // namespace lmsmith
