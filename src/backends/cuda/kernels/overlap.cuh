// Programmatic dependent launch. From Hopper on, a kernel can start while those before it still run, and fetch what
// none of them writes. That counts where kernels take a few microseconds each: in decoding, and in short passes.
#pragma once

#include "backends/cuda/kernels/device.cuh"

namespace lmsmith::cuda {

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Every block calls it, before it writes anything or reads another kernel's result.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// For a kernel that has little to do meanwhile, and gains the time that it takes to start.
__device__ inline void take_turn_early() {
  let_next_kernel_start();
  await_earlier_kernels();
}

// Into the L2 cache. Both are multiples of 16.
__device__ inline void prefetch([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(__cvta_generic_to_global(address)), "r"(bytes));
#endif
}

// Before Hopper it is an ordinary launch, and clusters must be of one block.
template <class... Parameters, class... Arguments>
void launch_early_in_clusters(const Context& context, void (*kernel)(Parameters...), const Grid& grid, unsigned cluster,
                              Arguments... arguments) {
  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {cluster, 1, 1};
  const unsigned count = context.abilities.capability < 90 ? 0 : (cluster > 1 ? 2 : 1);
  const cudaLaunchConfig_t config{grid.blocks,    dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
                                  context.stream, attributes,         count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

template <class... Parameters, class... Arguments>
void launch_early(const Context& context, void (*kernel)(Parameters...), const Grid& grid, Arguments... arguments) {
  launch_early_in_clusters(context, kernel, grid, 1, arguments...);
}

}  // namespace lmsmith::cuda
