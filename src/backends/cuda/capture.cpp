#include "backends/cuda/capture.h"

#include <algorithm>

namespace lmsmith::cuda {
namespace {

using Graph = Handle<cudaGraph_t, cudaGraphDestroy>;

thread_local Capture* under_way = nullptr;

// By address, since buffers share memory.
bool meet(const std::vector<Tensor>& some, const std::vector<Tensor>& others) {
  return std::ranges::any_of(some, [&](const Tensor& a) {
    return std::ranges::any_of(others, [&](const Tensor& b) {
      return a.address < b.address + b.bytes() && b.address < a.address + a.bytes();
    });
  });
}

}  // namespace

Capture::Capture(cudaStream_t stream, const Ops& ops) : stream_(stream), branch_(make_urgent_stream()) {
  for (const Op& op : ops) {
    for (const Tensor& output : op.outputs()) written_.insert(output.buffer);
  }
  // Relaxed, because libraries load their kernels on first use.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing a graph");
  under_way = this;
}

Capture::~Capture() {
  if (std::exchange(under_way, nullptr) == nullptr) return;
  cudaGraph_t captured = nullptr;
  cudaStreamEndCapture(stream_, &captured);
  const Graph abandoned(captured);
}

void Capture::admit(const Op& op) {
  Footprint own{op.outputs(), op.inputs()};
  own.written.push_back(op.scratch);
  for (size_t tasks = tasks_.size(); tasks > awaited_; --tasks) {
    const Footprint& other = tasks_[tasks - 1].footprint;
    if (meet(own.written, other.written) || meet(own.written, other.read) || meet(own.read, other.written))
      await_first(tasks);
  }
}

void Capture::await_first(size_t tasks) {
  if (tasks > awaited_) check(cudaStreamWaitEvent(stream_, tasks_[tasks - 1].done.get(), 0), "ordering streams");
  awaited_ = tasks;
}

GraphInstance Capture::finish() {
  await_first(tasks_.size());
  under_way = nullptr;
  cudaGraph_t captured = nullptr;
  check(cudaStreamEndCapture(stream_, &captured), "capturing a graph");
  const Graph graph(captured);
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiateWithFlags(&instance, captured, cudaGraphInstantiateFlagUseNodePriority),
        "instantiating a graph");
  GraphInstance ready(instance);
  check(cudaGraphUpload(instance, stream_), "instantiating a graph");
  return ready;
}

void Capture::aside(const Context& context, Footprint footprint, const Launch& launch) {
  if (under_way == nullptr) return launch(context);
  Capture& capture = *under_way;
  Context branch = context;
  branch.stream = capture.branch_.get();
  check(cudaEventRecord(capture.fork_.get(), context.stream), "ordering streams");
  check(cudaStreamWaitEvent(branch.stream, capture.fork_.get(), 0), "ordering streams");
  launch(branch);
  footprint.written.push_back(context.scratch);
  capture.tasks_.push_back({std::move(footprint)});
  check(cudaEventRecord(capture.tasks_.back().done.get(), branch.stream), "ordering streams");
}

bool Capture::is_constant(const Tensor& tensor) {
  return under_way != nullptr && !under_way->written_.contains(tensor.buffer);
}

}  // namespace lmsmith::cuda
