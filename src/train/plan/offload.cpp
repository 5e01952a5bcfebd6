#include "train/plan/offload.h"

#include "ops/collective.h"
#include "passes/streaming.h"

namespace lmsmith {
namespace {

// The largest stay first: while one is in use, its copy would take as much of the device.
std::vector<Tensor> without_residents(std::vector<Tensor> parcels, const StepLayout& layout) {
  std::ranges::stable_sort(parcels, std::greater(), &Tensor::bytes);
  std::vector<Tensor> streamed;
  int64_t room = layout.strategy.resident_bytes;
  for (const Tensor& parcel : parcels) {
    if (parcel.buffer != layout.parameters.working.buffer && parcel.bytes() <= room) {
      room -= parcel.bytes();
    } else {
      streamed.push_back(parcel);
    }
  }
  return streamed;
}

std::vector<Tensor> streamed_parcels(const Program& program, const StepLayout& layout) {
  const Offload level = layout.strategy.offload;
  std::vector<Tensor> parcels;
  if (level >= Offload::weights) parcels = without_residents(weight_parcels(program, layout.parameters), layout);
  if (level >= Offload::gradients)
    std::ranges::copy(gradient_parcels(program, layout.parameters), std::back_inserter(parcels));
  std::ranges::sort(parcels, {}, [](const Tensor& parcel) { return std::pair(parcel.buffer, parcel.offset); });
  return parcels;
}

// The backward pass keeps the bus nearly full, so a longer queue saves waiting. A parcel grows with the square of the
// width, and this keeps the queue to about a seventh of the residual streams that a micro-batch holds anyway.
size_t parcels_ahead(const StepLayout& layout) {
  constexpr size_t kMostThatPay = 20;
  const StepConfig& config = layout.config;
  const int64_t rows = config.packs() ? layout.strategy.micro_tokens : layout.strategy.micro_batch * config.seq;
  return std::clamp<size_t>(rows * config.model.layers / (24 * config.model.width), kParcelsAhead, kMostThatPay);
}

// Only the collectives that end it need their weights on the device.
void stream_update(Program& program, Ops& ops, const std::vector<Tensor>& parcels) {
  const auto first = std::ranges::find_if(ops, [](const Op& op) { return op.as<Collective>() != nullptr; });
  Ops gathering(first, ops.end());
  ops.erase(first, ops.end());
  stream_from_host(program, gathering, parcels);
  ops.insert(ops.end(), gathering.begin(), gathering.end());
}

}  // namespace

// A GPU's kernels reach pinned memory directly, which serves the clipping and the update: they touch each byte once.
void offload(Program& program, const StepLayout& layout) {
  const Offload level = layout.strategy.offload;
  const Parameters& parameters = layout.parameters;
  if (level == Offload::none) return;
  // Only a pass's own rows are read from a frozen embedding, unless it is the head too.
  const bool untied = std::ranges::count(parameters.list(), Role::head, &Parameter::role) > 0;
  for (const Parameter& p : parameters.list()) {
    if (untied && p.frozen && p.role == Role::embedding) program.buffers[p.working.buffer].space = Space::host;
  }
  const std::vector<Tensor> parcels = streamed_parcels(program, layout);
  for (const Tensor& parcel : parcels) program.buffers[parcel.buffer].space = Space::host;
  for (Buffer& buffer : program.buffers) {
    if (buffer.purpose == Purpose::optimizer) buffer.space = Space::host;
  }
  if (level >= Offload::master && parameters.master != parameters.working)
    program.buffers[parameters.master.buffer].space = Space::host;

  for (int routine = 0; routine < std::ssize(program.routines) && !parcels.empty(); ++routine) {
    Ops& ops = program.routines[routine].ops;
    if (routine == layout.routines.update) {
      stream_update(program, ops, parcels);
    } else if (routine != layout.routines.clip) {
      stream_from_host(program, ops, parcels, parcels_ahead(layout));
    }
  }
}

}  // namespace lmsmith
