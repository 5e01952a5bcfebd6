// Running an optimizer's many small kernels side by side. One by one, most of their time is the gap between two.
#pragma once

#include <array>

#include "backends/cuda/handles.h"

namespace lmsmith::cuda {

// The end of the run of ops from `first` that may overlap: those of one kind, each with a parameter to itself.
size_t end_of_independent(const Ops& ops, size_t first);

// Streams that branch off a routine's own, and join it again.
class StreamPool {
 public:
  StreamPool();

  void fork(cudaStream_t from);
  // For op `i` of a run. Ops share their scratch, and a branch has its own part of it.
  Context context_for(size_t i, const Op& op, Context context) const;
  void join(cudaStream_t to);

 private:
  void follow(cudaStream_t later, cudaStream_t earlier);

  std::array<Stream, kStreams> streams_;
  Event mark_ = make_event();
};

}  // namespace lmsmith::cuda
