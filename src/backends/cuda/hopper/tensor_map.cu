#include "backends/cuda/hopper/ptx.cuh"

namespace lmsmith::cuda::hopper {

CUtensorMap tensor_map(const Tensor& matrix, int box_rows) {
  // Through the runtime, so that the module need not link the driver.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "finding a driver function");
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault), "finding a driver function");
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const int64_t element = size_of(matrix.dtype);
  const cuuint64_t sides[] = {static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t stride = matrix.cols * element;
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kSwizzleBytes / element), static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, element == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data(),
             sides, &stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw Error("CUDA cannot describe a matrix to TMA: error " + std::to_string(status));
  return map;
}

}  // namespace lmsmith::cuda::hopper
