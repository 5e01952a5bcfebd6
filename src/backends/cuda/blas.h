// Matrix products through cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <map>
#include <memory>
#include <string>

#include "backends/cuda/context.h"
#include "ops/matmul.h"

namespace lmsmith::cuda {

class Blas {
 public:
  Blas();
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  // Without an activation or byproducts. The algorithm is the first that the library's heuristic names for the shape.
  void multiply(const Matmul& op, const Tensor& workspace, const Context& context);

  // Times the heuristic's candidates on random data, in memory of its own, and uses the fastest from now on.
  void tune(const Matmul& op, const Tensor& workspace, const Context& context);

 private:
  class Plan;
  Plan& plan_for(const Matmul& op, const Tensor& workspace, bool tf32);

  cublasLtHandle_t handle_ = nullptr;
  std::map<std::string, std::unique_ptr<Plan>> plans_;
};

}  // namespace lmsmith::cuda
