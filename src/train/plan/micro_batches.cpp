#include "train/plan/micro_batches.h"

#include <algorithm>

namespace lmsmith {
namespace {

// Each size takes time to plan and to capture, so there is one more only if it saves this share of the work.
constexpr int64_t kLeastSavingDivisor = 500;
constexpr int kMostFittedSizes = 16;

PassRole role_of(const Sharing& sharing, int64_t pass, int64_t passes) {
  return {.accumulates = pass > 0, .sums = sharing.ranks == 1 || sharing.zero >= 2 || pass + 1 == passes};
}

std::vector<PassRole> roles_of(const Sharing& sharing, int64_t fewest_passes, int64_t most_passes) {
  std::vector<PassRole> roles;
  // Steps of more than three passes have no role that those of three lack.
  for (int64_t passes = std::min<int64_t>(fewest_passes, 3); passes <= std::min<int64_t>(most_passes, 3); ++passes) {
    for (int64_t pass = 0; pass < passes; ++pass) {
      const PassRole role = role_of(sharing, pass, passes);
      if (std::ranges::count(roles, role) == 0) roles.push_back(role);
    }
  }
  return roles;
}

int64_t fewest_passes(const StepConfig& config, const Strategy& strategy) {
  return ceil_div(config.batch_a_rank(), strategy.micro_batch);
}

// Of unpacked examples. A step's first pass has a routine of its own anyway, so it takes what the others leave over.
int64_t sequences_of(const PassRole& role, const StepConfig& config, const Strategy& strategy) {
  if (role.accumulates || fewest_passes(config, strategy) == 1) return strategy.micro_batch;
  return (config.batch_a_rank() - 1) % strategy.micro_batch + 1;
}

// Rows that GEMMs dislike are made up with a short sequence of padding.
BatchTensors allocate_even(Program& program, int64_t sequences, int64_t length, int64_t row_multiple) {
  const int64_t rows = round_up(sequences * length, row_multiple);
  return BatchTensors::allocate(program, ceil_div(rows, length), length, rows == sequences * length ? 0 : rows);
}

void choose_packed_passes(Program& program, StepLayout& layout, bool sketch) {
  const StepConfig& config = layout.config;
  const Strategy& strategy = layout.strategy;
  const Extent& largest = config.workload.largest;
  const std::vector<MicroBatch> seen = sample_micro_batches(config, strategy);
  const RowCosts costs = row_costs_of(config.model, layout.parameters);
  int64_t work = 0;
  for (const MicroBatch& pass : seen) work += costs.of(pass.extent);

  const int64_t fewest = fewest_passes(config, strategy);
  const bool rows_never_bind = strategy.micro_batch * largest.rows <= strategy.micro_tokens;
  std::vector<PassRoutine>& passes = layout.routines.passes;
  for (const PassRole& role : roles_of(config.sharing, fewest, rows_never_bind ? fewest : config.batch_a_rank())) {
    std::vector<Extent> extents;
    for (const MicroBatch& pass : seen) {
      if (pass.role == role) extents.push_back(pass.extent);
    }
    const SizeRequest request{strategy.micro_tokens, largest.rows, costs, work / kLeastSavingDivisor,
                              sketch ? 0 : kMostFittedSizes};
    for (const Extent& size : choose_sizes(extents, request))
      passes.push_back({role, allocate_packed(program, size, {strategy.micro_batch}, largest, config.seq)});
  }

  const double steps = static_cast<double>(config.workload.sample.size()) / static_cast<double>(config.batch);
  for (const MicroBatch& each : seen) {
    PassRoutine& pass = passes[&layout.pass_for(each.role, each.extent) - passes.data()];
    pass.per_step += 1 / steps;
    const double fill = static_cast<double>(each.extent.rows) / static_cast<double>(pass.batch.rows());
    pass.fill += (fill - pass.fill) / (pass.per_step * steps);
  }
}

}  // namespace

std::vector<MicroBatch> divide_step(const StepConfig& config, const Strategy& strategy,
                                    std::span<const Extent> examples) {
  const Sharing& sharing = config.sharing;
  const std::vector<PackedPass> packed =
      config.packs() ? pack_evenly(examples, {strategy.micro_batch, strategy.micro_tokens}, sharing.ranks)
                     : std::vector<PackedPass>();
  const int64_t count = config.packs() ? std::ssize(packed) / sharing.ranks : fewest_passes(config, strategy);
  std::vector<MicroBatch> passes;
  for (int64_t i = 0, dealt = 0; i < count; ++i) {
    MicroBatch& pass = passes.emplace_back(MicroBatch{role_of(sharing, i, count)});
    // Ranks take micro-batches in turn. One that finds none left still runs, for the collectives.
    if (config.packs()) {
      for (const PackedPass& each : std::span(packed).subspan(i * sharing.ranks, sharing.ranks))
        pass.extent = pass.extent.covering(each.extent);
      for (const int64_t example : packed[i * sharing.ranks + sharing.rank].examples)
        pass.examples.push_back({example, example + 1});
    } else {
      const int64_t size = sequences_of(pass.role, config, strategy);
      const int64_t first = dealt + sharing.rank * size;
      if (first < config.batch) pass.examples.push_back({first, std::min(first + size, config.batch)});
      dealt += sharing.ranks * size;
    }
  }
  return passes;
}

std::vector<MicroBatch> sample_micro_batches(const StepConfig& config, const Strategy& strategy) {
  std::vector<MicroBatch> passes;
  for (std::span<const Extent> rest = config.workload.sample; !rest.empty(); rest = rest.subspan(config.batch)) {
    for (const MicroBatch& pass : divide_step(config, strategy, rest.first(config.batch)))
      passes.push_back({pass.role, pass.extent});
  }
  return passes;
}

void choose_passes(Program& program, StepLayout& layout, const Target& target, bool sketch) {
  const StepConfig& config = layout.config;
  if (config.packs()) return choose_packed_passes(program, layout, sketch);
  const int64_t count = fewest_passes(config, layout.strategy);
  for (const PassRole& role : roles_of(config.sharing, count, count)) {
    const int64_t sequences = sequences_of(role, config, layout.strategy);
    const BatchTensors batch = allocate_even(program, sequences, config.seq, target.row_multiple());
    PassRoutine& pass = layout.routines.passes.emplace_back(PassRoutine{role, batch});
    for (int64_t i = 0; i < count; ++i) pass.per_step += role_of(config.sharing, i, count) == role ? 1 : 0;
  }
}

}  // namespace lmsmith
