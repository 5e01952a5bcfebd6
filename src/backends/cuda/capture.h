// A routine's launches as a CUDA graph. Beside the chain of its ops, the graph has a branch for small kernels whose
// results the next op does not need, such as a bias's gradient.
#pragma once

#include <deque>
#include <functional>
#include <set>

#include "backends/cuda/handles.h"

namespace lmsmith::cuda {

using GraphInstance = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;

// The memory that some kernels use.
struct Footprint {
  std::vector<Tensor> written, read;
};

// While one exists, what its thread launches on the stream is recorded and not run.
class Capture {
 public:
  using Launch = std::function<void(const Context&)>;

  Capture(cudaStream_t stream, const Ops& ops);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  // Before each op. It then waits for the branch only if the two use the same memory.
  void admit(const Op& op);
  GraphInstance finish();

  // For an op's last kernels, which may use its scratch too. Outside a capture, they stay on its stream.
  static void aside(const Context& context, Footprint footprint, const Launch& launch);
  // Whether this is a capture in which no op writes the tensor, so that a kernel that starts early may read it.
  static bool is_constant(const Tensor& tensor);

 private:
  struct Task {
    Footprint footprint;
    Event done = make_event();
  };

  void await_first(size_t tasks);

  cudaStream_t stream_;
  Stream branch_;
  Event fork_ = make_event();
  std::deque<Task> tasks_;
  size_t awaited_ = 0;
  std::set<int32_t> written_;  // buffers
};

}  // namespace lmsmith::cuda
