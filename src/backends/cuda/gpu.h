// Facts about one GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "runtime/backend.h"

namespace lmsmith::cuda {

class Gpu {
 public:
  // Makes this the process's device. No other is touched.
  explicit Gpu(int index);

  const cudaDeviceProp& properties() const { return properties_; }
  int capability() const { return 10 * properties_.major + properties_.minor; }
  MemoryUse memory() const;
  double peak_flops(Precision precision) const;

 private:
  int index_;
  cudaDeviceProp properties_{};
  std::function<int64_t()> used_;  // by this process, as the driver counts it; empty where it cannot be asked
};

// The compute capability that the kernels now loaded were compiled for, which may be below the GPU's.
int compiled_capability();

}  // namespace lmsmith::cuda
