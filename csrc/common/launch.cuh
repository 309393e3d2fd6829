// Launches kernels.
#pragma once

#include <cuda_runtime.h>

#include "common/device.h"
#include "common/launch_config.h"

namespace kvq {

// Programmatic dependent launch is not used: between ordinary kernels it adds 0.2 µs.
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
  }
  const unsigned attributes = config.residency != Residency::kBlock;
  const cudaLaunchConfig_t native{config.grid,   config.block, config.shared_bytes,
                                  stream.handle, &attribute,   attributes};
  return cudaLaunchKernelEx(&native, kernel, params);
}

}  // namespace kvq
