// Which kernel the CUDA back end picks for an op, and the scratch that it needs. None of this needs CUDA, so a run can
// be planned where there is no GPU.
#pragma once

#include "ops/attention.h"
#include "ops/backend.h"
#include "ops/byproducts.h"

namespace lmsmith {
struct Matmul;
struct EmbedBackward;
}  // namespace lmsmith

namespace lmsmith::cuda {

// The defaults describe the card that is assumed when there is none.
struct Abilities {
  int capability = 90;
  int multiprocessors = 132;
  bool cudnn = true;
  bool hopper_kernels = false;  // whether the card and the build both have wgmma
};

class CudaTarget final : public Target {
 public:
  explicit CudaTarget(const Abilities& abilities) : abilities_(abilities) {}

  bool offers(const Op& fused) const override;
  int64_t scratch_bytes(const Op& op) const override;

 private:
  Abilities abilities_;
};

}  // namespace lmsmith::cuda
