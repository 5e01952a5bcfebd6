#include "passes/planner.h"

#include <algorithm>

#include "core/portable.h"

namespace lmsmith {
namespace {

// A GPU's op may leave small kernels running beside the next ops, which would have to wait if they reused its memory.
constexpr size_t kLingeringOps = 4;
constexpr int64_t kLargestLingering = 2 * kMiB;

struct Life {
  int32_t buffer;
  int64_t bytes;
  size_t first_op, last_op;
  int64_t offset = 0;
};

void give_scratch(Program& program, const Target& target) {
  for (Routine& routine : program.routines) {
    for (Op& op : routine.ops) {
      const int64_t bytes = target.scratch_bytes(op);
      if (bytes != op.scratch.bytes()) op.scratch = program.allocate(1, bytes, DType::u8, Purpose::scratch);
    }
  }
}

std::vector<Life> lives_in(Routine& routine, const Program& program, Space space) {
  std::vector<Life> lives;
  std::map<int32_t, size_t> index;
  for (size_t at = 0; at < routine.ops.size(); ++at) {
    Op& op = routine.ops[at];
    Operands operands = op.operands();
    for (const Operand& operand : operands.writes(op.scratch)) {
      const int32_t id = operand.tensor->buffer;
      const Buffer& buffer = program.buffers[id];
      if (!buffer.temporary() || buffer.space != space) continue;
      const auto [entry, is_new] = index.emplace(id, lives.size());
      if (is_new) lives.push_back({id, round_up(buffer.bytes, kBufferAlignment), at, at});
      lives[entry->second].last_op = at + (buffer.bytes <= kLargestLingering ? kLingeringOps : 0);
    }
  }
  return lives;
}

// Gives each life, in the order given, the lowest gap that is free for all of it. Returns the bytes needed.
int64_t pack(std::vector<Life>& lives) {
  std::vector<const Life*> placed;  // by offset
  int64_t peak = 0;
  for (Life& life : lives) {
    life.offset = 0;
    for (const Life* other : placed) {
      if (other->last_op < life.first_op || life.last_op < other->first_op) continue;
      if (life.offset + life.bytes <= other->offset) break;
      life.offset = std::max(life.offset, other->offset + other->bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, life.offset, {}, &Life::offset), &life);
    peak = std::max(peak, life.offset + life.bytes);
  }
  return peak;
}

// Neither order always wins: the largest first leaves few holes, and the longest-lived first stacks saved activations.
int64_t pack_best(std::vector<Life>& lives) {
  std::vector<Life> by_length = lives;
  std::ranges::stable_sort(lives, std::greater{}, &Life::bytes);
  std::ranges::stable_sort(by_length, std::greater{}, [](const Life& life) { return life.last_op - life.first_op; });
  const int64_t peak = pack(lives);
  const int64_t other_peak = pack(by_length);
  if (other_peak < peak) lives = std::move(by_length);
  return std::min(peak, other_peak);
}

int64_t plan_space(Program& program, Space space, MemoryPlan& plan) {
  int64_t lasting = 0;
  for (size_t id = 0; id < program.buffers.size(); ++id) {
    const Buffer& buffer = program.buffers[id];
    if (buffer.temporary() || buffer.space != space) continue;
    const int64_t bytes = round_up(buffer.bytes, kBufferAlignment);
    plan.offsets[id] = lasting;
    lasting += bytes;
    if (space == Space::device) plan.device_bytes_for.at(static_cast<size_t>(buffer.purpose)) += bytes;
  }
  int64_t peak = 0;
  for (Routine& routine : program.routines) {
    std::vector<Life> lives = lives_in(routine, program, space);
    peak = std::max(peak, pack_best(lives));
    for (const Life& life : lives) plan.offsets[life.buffer] = lasting + life.offset;
  }
  if (space == Space::device) plan.device_bytes_for.at(static_cast<size_t>(Purpose::activations)) = peak;
  return lasting + peak;
}

}  // namespace

MemoryPlan plan_memory(Program& program, const Target& target) {
  give_scratch(program, target);
  MemoryPlan plan;
  plan.offsets.assign(program.buffers.size(), -1);
  plan.device_bytes = plan_space(program, Space::device, plan);
  plan.host_bytes = plan_space(program, Space::host, plan);
  return plan;
}

}  // namespace lmsmith
