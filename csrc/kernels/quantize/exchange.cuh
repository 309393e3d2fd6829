// Gives every thread of a block, a cluster or a grid the maximum over all of them.
// A kernel constructs its exchange before it loads, and calls `max` once.
#pragma once

#include <cooperative_groups.h>

#include <cuda/ptx>

#include "common/reduce.cuh"
#include "kernels/quantize/dynamic_heuristics.h"

namespace kvq {

namespace cg = cooperative_groups;
namespace ptx = cuda::ptx;

class BlockExchange {
 public:
  __device__ explicit BlockExchange(float* /*scratch*/) {}

  __device__ float max(float magnitude) { return block_max(magnitude); }
};

// For a grid that is one cluster. Each warp sends its maximum into every block's shared memory,
// where a transaction barrier counts the arrivals. That needs none of cluster.sync()'s fences.
class ClusterExchange {
 public:
#if __CUDA_ARCH__ >= 900
  __device__ explicit ClusterExchange(float* /*scratch*/) {
    if (threadIdx.x == 0) {
      ptx::mbarrier_init(&inbox().arrivals, 1);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                     &inbox().arrivals, warps() * sizeof(float));
    }
    // No block may send before all have an inbox. The loads hide the wait for that.
    __cluster_barrier_arrive_relaxed();
  }

  __device__ float max(float magnitude) {
    const int lane = threadIdx.x % kWarpSize;
    const int warp = (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize;
    magnitude = warp_max(magnitude);
    __cluster_barrier_wait();
    if (lane < gridDim.x) {
      Inbox* theirs = cg::cluster_group::map_shared_rank(&inbox(), lane);
      ptx::st_async(&theirs->maxima[warp], magnitude, &theirs->arrivals);
    }
    while (!ptx::mbarrier_try_wait_parity(&inbox().arrivals, 0)) {
    }
    return max_of<kMaxClusterWarps>(inbox().maxima, warps());
  }

 private:
  struct Inbox {
    uint64_t arrivals;
    float maxima[kMaxClusterWarps];
  };

  __device__ static Inbox& inbox() {
    __shared__ Inbox instance;
    return instance;
  }

  __device__ static int warps() { return gridDim.x * blockDim.x / kWarpSize; }
#else
  __device__ explicit ClusterExchange(float* /*scratch*/) {}
  __device__ float max(float) { __trap(); }
#endif
};

// For a cooperative grid. No state outlives the launch, so launches on other streams share none.
class GridExchange {
 public:
  __device__ explicit GridExchange(float* scratch) : per_block_(scratch) {}

  __device__ float max(float magnitude) {
    magnitude = block_max(magnitude);
    if (threadIdx.x == 0) per_block_[blockIdx.x] = magnitude;
    cg::this_grid().sync();
    return max_of<kDynamicScratchSize>(per_block_, gridDim.x);
  }

 private:
  float* per_block_;
};

}  // namespace kvq
