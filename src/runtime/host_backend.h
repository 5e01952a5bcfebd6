// What the back ends that run in host memory have in common.
#pragma once

#include "runtime/backend.h"

namespace lmsmith {

class HostBackend : public Backend {
 public:
  MemoryUse memory() const override;
  Memory allocate(int64_t bytes, Space space) override;
  void upload(void* to, const void* from, int64_t bytes) override;
  void download(void* to, const void* from, int64_t bytes) override;
  void synchronize() override {}
  std::unique_ptr<Runnable> compile(Ops ops, Precision precision, const RunOptions& options) override;
  void join(Team& team) override { team_ = &team; }

 protected:
  // What runs this op, each time that it is called. The op outlives it.
  virtual std::function<void()> prepare(const Op& op) = 0;

 private:
  Team* team_ = nullptr;
};

}  // namespace lmsmith
