#include "backends/cuda/stream_pool.h"

#include "ops/ternary.h"
#include "passes/planner.h"

namespace lmsmith::cuda {

size_t end_of_independent(const Ops& ops, size_t first) {
  const Op& op = ops[first];
  const auto goes_with = [&](const Op& other) {
    return other.name() == op.name() && other.scratch.address == op.scratch.address;
  };
  size_t end = first + 1;
  if (op.as<Sr4>() == nullptr && op.as<Ternarise>() == nullptr) return end;
  while (end < ops.size() && goes_with(ops[end])) ++end;
  return end;
}

StreamPool::StreamPool() {
  for (Stream& stream : streams_) stream = make_stream();
}

void StreamPool::fork(cudaStream_t from) {
  for (const Stream& stream : streams_) follow(stream.get(), from);
}

Context StreamPool::context_for(size_t i, const Op& op, Context context) const {
  const int64_t branch = static_cast<int64_t>(i) % kStreams;
  const int64_t share = op.scratch.bytes() / kStreams / kBufferAlignment * kBufferAlignment;
  context.stream = streams_.at(branch).get();
  context.scratch = op.scratch ? op.scratch.slice(branch * share, share) : Tensor{};
  return context;
}

void StreamPool::join(cudaStream_t to) {
  for (const Stream& stream : streams_) follow(to, stream.get());
}

void StreamPool::follow(cudaStream_t later, cudaStream_t earlier) {
  check(cudaEventRecord(mark_.get(), earlier), "ordering streams");
  check(cudaStreamWaitEvent(later, mark_.get(), 0), "ordering streams");
}

}  // namespace lmsmith::cuda
