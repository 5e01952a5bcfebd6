#include "optim/shares.h"

#include "ops/sr4.h"
#include "ops/ternary.h"
#include "optim/groups.h"

namespace lmsmith {
namespace {

static_assert(kParameterAlignment % sr4::kBlock == 0);

Range elements_of(const Tensor& view) {
  const int64_t first = view.offset / size_of(view.dtype);
  return {first, first + view.size()};
}

template <class... Tensors>
void narrow(const Range& part, Tensors&... tensors) {
  ((tensors = tensors.slice(part.first, part.size())), ...);
}

// `part` counts from the op's first element.
void narrow_op(AdamW& op, const Range& part) {
  narrow(part, op.gradient, op.descent.master, op.descent.working, op.first_moment, op.second_moment);
}

void narrow_op(Sr4& op, const Range& part) {
  narrow(part, op.gradient, op.descent.master, op.descent.working);
  op.first_block += part.first / sr4::kBlock;
  if (!op.scales) return narrow(part, op.first_moment, op.second_moment);
  narrow({sr4::code_bytes(part.first), sr4::code_bytes(part.end)}, op.first_moment, op.second_moment, op.levels);
  op.scales = op.scales.slice_rows(part.first / sr4::kBlock, ceil_div(part.size(), sr4::kBlock));
}

// Both return whether anything is left of the op.
template <class Elementwise>
bool cut(Elementwise& op, const Range& owned) {
  const Range whole = elements_of(op.gradient);
  const Range part = owned.within(whole);
  narrow_op(op, {part.first - whole.first, part.end - whole.first});
  return part.size() > 0;
}

bool cut(Op& op, const Range& owned) {
  if (auto* adamw = op.as<AdamW>()) return cut(*adamw, owned);
  if (auto* sr4 = op.as<Sr4>()) return cut(*sr4, owned);
  const auto* view = op.as<Ternarise>();
  return view == nullptr || owned.holds(elements_of(view->out).first);
}

// The bytes of each buffer, from the first to the last that the ops touch.
std::map<int32_t, Range> touched_by(Ops& ops) {
  std::map<int32_t, Range> touched;
  for (Op& op : ops) {
    for (const Operand& operand : op.operands()) {
      const Tensor& tensor = *operand.tensor;
      Range& range = touched.emplace(tensor.buffer, Range{tensor.offset}).first->second;
      range = {std::min(range.first, tensor.offset), std::max(range.end, tensor.offset + tensor.bytes())};
    }
  }
  return touched;
}

}  // namespace

Shares share_out(const Parameters& parameters, const OptimizerConfig& config, int rank, int ranks) {
  const auto size = [](const Parameter& p) { return round_up(p.padded_size(), kParameterAlignment); };
  const auto moments = [&](const Parameter& p) { return training_of(p, config).muon ? 1 : 2; };
  int64_t total = 0;
  for (const Parameter* p : parameters.trainable()) total += moments(*p) * size(*p);
  const int64_t each = round_up(ceil_div(total, ranks), 2 * kParameterAlignment);

  std::vector<int64_t> cuts;
  int64_t before = 0;
  for (const Parameter* p : parameters.trainable()) {
    const bool whole = p->ternary || training_of(*p, config).muon;
    while (each * std::ssize(cuts) < before + moments(*p) * size(*p)) {
      int64_t into = round_up((each * std::ssize(cuts) - before) / moments(*p), kParameterAlignment);
      if (whole) into = 2 * into < size(*p) ? 0 : size(*p);
      cuts.push_back(p->offset + into);
    }
    before += moments(*p) * size(*p);
  }
  cuts.resize(ranks + 1, parameters.flat_size());

  Shares shares{.rank = rank};
  for (int i = 0; i < ranks; ++i) shares.ranges.push_back({cuts[i], cuts[i + 1]});
  return shares;
}

std::set<int32_t> keep_share(Program& program, Ops& update, const Parameters& parameters, const Range& owned) {
  for (Op& op : std::exchange(update, {})) {
    if (cut(op, owned)) update.push_back(std::move(op));
  }
  std::map<int32_t, Range> touched = touched_by(update);
  std::set<int32_t> shrunk;
  for (int32_t id = 0; id < std::ssize(program.buffers); ++id) {
    Buffer& buffer = program.buffers[id];
    const bool master =
        (id == parameters.master.buffer || id == parameters.levels.buffer) && id != parameters.working.buffer;
    if (!master && buffer.purpose != Purpose::optimizer) continue;
    buffer.first = touched[id].first;
    buffer.bytes = touched[id].size();
    shrunk.insert(id);
  }
  return shrunk;
}

}  // namespace lmsmith
