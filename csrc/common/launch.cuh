// Launches kernels.
#pragma once

#include <cuda_runtime.h>

#include "common/device.h"
#include "common/types.h"

namespace kvq {

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The least power of two that is at least `count`.
constexpr int power_of_two_above(int count) {
  return count <= 1 ? 1 : 2 * power_of_two_above((count + 1) / 2);
}

// Which blocks must be resident together, so that they can wait for each other.
enum class Residency { kBlock, kCluster, kGrid };

struct LaunchShape {
  dim3 grid;
  dim3 block;
  Residency residency = Residency::kBlock;
  size_t shared_bytes = 0;
  // The most that any launch of this kernel takes. The limit is the kernel's, not one thread's.
  int most_shared_bytes = 0;
};

// Programmatic dependent launch is left out on purpose: between ordinary kernels it adds 0.2 µs.
template <typename Params>
cudaError_t launch(void (*kernel)(Params), const LaunchShape& shape, const Params& params,
                   DeviceStream stream) {
  constexpr size_t kSharedBytesWithoutAsking = 46 * 1024;  // 48, less a kernel's static arrays
  if (shape.shared_bytes > kSharedBytesWithoutAsking) {
    const cudaError_t status = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.most_shared_bytes);
    if (status != cudaSuccess) return status;
  }
  cudaLaunchAttribute attribute{};
  if (shape.residency == Residency::kCluster) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {shape.grid.x, 1, 1};
  } else if (shape.residency == Residency::kGrid) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
  const unsigned attributes = shape.residency != Residency::kBlock;
  const cudaLaunchConfig_t config{shape.grid,    shape.block, shape.shared_bytes,
                                  stream.handle, &attribute,  attributes};
  return cudaLaunchKernelEx(&config, kernel, params);
}

}  // namespace kvq
