#include "ir/parameters.h"

#include <algorithm>

#include "core/fail.h"
#include "core/portable.h"

namespace lmsmith {

std::vector<int64_t> Parameter::shape() const {
  if (role == Role::vector && rows == 1) return {cols};
  return {rows, cols};
}

Parameters::Parameters(std::vector<Parameter> declared) : list_(std::move(declared)) {
  for (int id = 0; Parameter & parameter : list_) {
    parameter.id = id++;
    if (!ids_.emplace(parameter.name, parameter.id).second) fail("the parameter {} is declared twice", parameter.name);
  }
  for (const Parameter* parameter : in_memory_order()) {
    list_[parameter->id].offset = flat_size_;
    flat_size_ += round_up(parameter->padded_size(), kParameterAlignment);
    if (!parameter->ternary) ternary_start_ = flat_size_;
  }
}

std::vector<const Parameter*> Parameters::in_memory_order() const {
  std::vector<const Parameter*> order;
  order.reserve(list_.size());
  for (const Parameter& parameter : list_) order.push_back(&parameter);
  // An untied head is the first gradient to be finished, and the embeddings are the last.
  const auto key = [](const Parameter* p) {
    return std::tuple(p->ternary, p->role == Role::head ? -1 : static_cast<int>(p->role), -p->id);
  };
  std::ranges::sort(order, {}, key);
  return order;
}

const Parameter& Parameters::find(const std::string& name) const {
  const auto found = ids_.find(name);
  if (found == ids_.end()) fail("the model has no parameter {}", name);
  return list_[found->second];
}

int64_t Parameters::count() const {
  int64_t count = 0;
  for (const Parameter& parameter : list_) count += parameter.size();
  return count;
}

void Parameters::allocate(Program& program, bool training, std::optional<uint64_t> seed) {
  master = working = program.allocate(1, flat_size_, storage_type(program.precision), Purpose::weights);
  if (!training) return;
  gradients = program.allocate(1, flat_size_, DType::f32, Purpose::gradients);
  const int64_t ternary_size = flat_size_ - ternary_start_;
  if (working.dtype == DType::f32 && ternary_size == 0) return;
  master = program.allocate(1, seed ? ternary_start_ : flat_size_, DType::f32, Purpose::weights);
  if (seed && ternary_size > 0) levels = program.allocate(1, ternary_size / 2, DType::u8, Purpose::weights);
  packing_seed = seed.value_or(0);
}

const Parameter* Parameters::owner(const Tensor& weight) const {
  if (!weight.overlaps(working)) return nullptr;
  const auto found = std::ranges::find_if(list_, [&](const Parameter& p) { return p.in(working).overlaps(weight); });
  return found == list_.end() ? nullptr : &*found;
}

Tensor Parameters::gradient_of(const Tensor& weight) const {
  if (!weight.overlaps(working)) fail("a backward rule asked for the parameter gradient of an activation");
  return gradients.view(weight.offset / size_of(weight.dtype), weight.rows, weight.cols);
}

Tensor Parameters::levels_of(const Parameter& parameter) const {
  return levels.slice((parameter.offset - ternary_start_) / 2, round_up(parameter.size(), kParameterAlignment) / 2);
}

}  // namespace lmsmith
