// Matrix products through cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <map>
#include <memory>
#include <string>

#include "backends/cuda/context.h"
#include "backends/cuda_target/tuning_table.h"
#include "ops/matmul.h"

namespace lmsmith::cuda {

class Blas {
 public:
  explicit Blas(const std::string& gpu);
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  // Without an activation or byproducts. The algorithm is the first that the library's heuristic names for the shape.
  void multiply(const Matmul& op, const Tensor& workspace, const Context& context);

  // Uses the fastest of the heuristic's candidates from now on. Unless the table knows which that is, they are timed on
  // random data, in memory of their own.
  void tune(const Matmul& op, const Tensor& workspace, const Context& context);

 private:
  class Plan;
  Plan& plan_for(const Matmul& op, const Tensor& workspace, bool tf32);
  static size_t fastest_of(Plan& plan, const Matmul& op, const Tensor& workspace, const Context& context);

  cublasLtHandle_t handle_ = nullptr;
  TuningTable table_;
  std::map<std::string, std::unique_ptr<Plan>> plans_;
};

}  // namespace lmsmith::cuda
