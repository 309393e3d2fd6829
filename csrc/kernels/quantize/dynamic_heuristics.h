// Chooses how the blocks of a dynamic quantisation agree on the maximum.
#pragma once

#include "common/launch_config.h"
#include "kernels/quantize/dynamic_scale.h"

namespace kvq {

constexpr int kSmallThreads = 1024, kSmallPacks = 2;  // packs a thread
constexpr int kClusterBlocks = 8;                     // the most that every card allows
constexpr int kLargeThreads = 512, kHeldPacks = 16;   // half of a multiprocessor's registers
constexpr int kBatchPacks = 7;                        // four batches fill Hopper's shared memory
constexpr int kMaxClusterWarps = 4 * kWarpSize;

enum class DynamicStrategy { kBlock, kCluster, kGrid, kLargeGrid, kTwoPasses };

struct DynamicLaunch {
  DynamicStrategy strategy;
  LaunchConfig config;
  int packs_per_block;
  int stashed_batches;  // that a block keeps in shared memory
};

inline DynamicLaunch plan_small(int64_t packs, int blocks, DynamicStrategy strategy,
                                Residency residency) {
  const int threads =
      std::max<int>(ceil_div(packs, blocks * kSmallPacks * kWarpSize), 1) * kWarpSize;
  return {strategy, {dim3(blocks), dim3(threads), residency}, threads * kSmallPacks, 0};
}

inline DynamicLaunch plan_large(int64_t packs, int blocks, bool converts,
                                const DeviceTraits& device) {
  constexpr int kBatchBytes = kBatchPacks * kLargeThreads * kVectorBytes;
  constexpr int kOtherSharedBytes = 2048;
  const int room = (device.shared_bytes_per_block - kOtherSharedBytes) / kBatchBytes;
  const int packs_per_block = ceil_div(packs, blocks * kWarpSize) * kWarpSize;
  const int unheld = std::max<int>(ceil_div(packs_per_block, kLargeThreads) - kHeldPacks, 0);
  const int stashed = converts ? std::min<int>(ceil_div(unheld, kBatchPacks), room) : 0;
  const LaunchConfig config{dim3(blocks), dim3(kLargeThreads), Residency::kGrid,
                            size_t(stashed) * kBatchBytes, room * kBatchBytes};
  return {DynamicStrategy::kLargeGrid, config, packs_per_block, stashed};
}

inline DynamicLaunch plan_two_passes(int64_t packs) {
  const int blocks = std::min<int64_t>(ceil_div(packs, kLargeThreads), kDynamicScratchSize);
  const int packs_per_block = ceil_div(packs, blocks * kWarpSize) * kWarpSize;
  return {DynamicStrategy::kTwoPasses, {dim3(blocks), dim3(kLargeThreads)}, packs_per_block, 0};
}

// The wider an exchange, the slower: about 0.2 µs in a block, 0.4 in a cluster and 1.4 in a grid.
// `is_partitioned` asks the driver, so the smallest inputs do not call it.
template <typename Query>
DynamicLaunch plan_dynamic(int64_t packs, bool converts, const DeviceTraits& device,
                           Query is_partitioned) {
  const int64_t warps = ceil_div(packs, kSmallPacks * kWarpSize);
  const int grid_blocks = std::min(device.multiprocessors, kDynamicScratchSize);
  constexpr int kBlockWarps = kSmallThreads / kWarpSize;

  if (warps <= (device.has_clusters ? kBlockWarps / 2 : kBlockWarps)) {
    return plan_small(packs, 1, DynamicStrategy::kBlock, Residency::kBlock);
  }
  if (is_partitioned()) return plan_two_passes(packs);
  if (device.has_clusters && warps <= kMaxClusterWarps) {
    return plan_small(packs, kClusterBlocks, DynamicStrategy::kCluster, Residency::kCluster);
  }
  if (!device.has_cooperative_launch) return plan_two_passes(packs);
  if (warps <= grid_blocks * kBlockWarps) {
    return plan_small(packs, grid_blocks, DynamicStrategy::kGrid, Residency::kGrid);
  }
  return plan_large(packs, grid_blocks, converts, device);
}

}  // namespace kvq
