// Launches kernels.
#pragma once

#include <cuda_runtime.h>

#include "common/device.h"
#include "common/launch_config.h"

namespace kvq {

template <typename Params>
cudaError_t launch(void (*kernel)(Params), const LaunchConfig& config, const Params& params,
                   DeviceStream stream) {
  constexpr size_t kSharedBytesWithoutAsking = 46 * 1024;  // 48, less a kernel's static arrays
  if (config.shared_bytes > kSharedBytesWithoutAsking) {
    const cudaError_t status = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, config.most_shared_bytes);
    if (status != cudaSuccess) return status;
  }
  cudaLaunchAttribute attribute{};
  if (config.residency == Residency::kCluster) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {config.grid.x, 1, 1};
  } else if (config.residency == Residency::kGrid) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else if (config.starts_early) {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  const unsigned attributes = config.residency != Residency::kBlock || config.starts_early;
  const cudaLaunchConfig_t native{config.grid,   config.block, config.shared_bytes,
                                  stream.handle, &attribute,   attributes};
  return cudaLaunchKernelEx(&native, kernel, params);
}

// The two sides of LaunchConfig::starts_early.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

}  // namespace kvq
