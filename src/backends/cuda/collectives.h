// Collectives through NCCL, on a stream of their own, so that the backward pass goes on beside them.
#pragma once

#include <map>

#include "backends/cuda/handles.h"
#include "ops/collective.h"

namespace lmsmith::cuda {

class Collectives {
 public:
  // All ranks make theirs together, each with its device chosen.
  explicit Collectives(Team& team);
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  ~Collectives();

  Team& team() { return team_; }

  // Events fork the second stream from `stream` and join it again, so a graph captures both.
  void start(const Collective& op, cudaStream_t stream);
  void await(const Await& op, cudaStream_t stream);

 private:
  struct Nccl;

  void enqueue(const Collective& op);
  void connect();

  Team& team_;
  std::unique_ptr<Nccl> nccl_;
  void* communicator_ = nullptr;
  Stream stream_;
  Event ready_ = make_event();
  std::map<const void*, Event> done_;  // by the tensor's address
};

void add_collective_kernels(Kernels& kernels);

// Marks a call that may be kept waiting by other ranks.
inline Team::Wait wait_in(const Context& context) {
  return Team::Wait(context.collectives == nullptr ? nullptr : &context.collectives->team());
}

}  // namespace lmsmith::cuda
