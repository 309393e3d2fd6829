// A thread's place among the warps of a block with one dimension.
#pragma once

#include "common/types.h"

namespace kvq {

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_index() { return threadIdx.x / kWarpSize; }

}  // namespace kvq
