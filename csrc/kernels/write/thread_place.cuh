// A thread's side, head and token under kv_launch_config.
#pragma once

#include "kernels/write/heuristics.h"

namespace kvq {

__device__ inline uint32_t thread_side() { return blockIdx.x % 2; }

__device__ inline uint32_t thread_head() { return blockIdx.x / 2 * blockDim.y + threadIdx.y; }

__device__ inline uint32_t thread_token() {
  return (blockIdx.z * gridDim.y + blockIdx.y) * blockDim.z + threadIdx.z;
}

}  // namespace kvq
