#include "backends/cuda_target/target.h"

namespace lmsmith::cuda {

bool CudaTarget::offers(const Op& /*fused*/) const { return false; }
int64_t CudaTarget::scratch_bytes(const Op& /*op*/) const { return 0; }

}  // namespace lmsmith::cuda
