// The input stays on the chip while the blocks agree on its maximum. A small one fits in the
// registers of one block, one cluster or the grid. A large one fills every multiprocessor's
// registers, then its shared memory; only the rest is read twice, newest first, while L2 has it.
// Where blocks cannot wait for each other, one launch finds the maxima and a second quantises.
#include <algorithm>

#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "formats/fp8.cuh"
#include "formats/scale.cuh"
#include "kernels/quantize/dynamic_scale.h"
#include "kernels/quantize/exchange.cuh"
#include "kernels/quantize/mapping.cuh"

namespace kvq {
namespace {

static_assert(kDynamicScratchSize == GridExchange::kMaxBlocks);

constexpr int kSmallThreads = 1024, kSmallPacks = 2;  // packs a thread
constexpr int kClusterBlocks = 8;                     // the most that every card allows
constexpr int kLargeThreads = 512, kHeldPacks = 16;   // half of a multiprocessor's registers
constexpr int kBatchPacks = 7;                        // four batches fill Hopper's shared memory

struct Params : DynamicScaleParams {
  int packs_per_block;
  int stashed_batches;
};

template <typename T, typename Fp8, bool kDense>
using Span = PackSpan<T, Fp8, kVectorWidth<T>, kDense>;

// kCount packs of one thread, `stride` packs apart, in registers.
template <typename T, int kCount>
struct Tile {
  Pack<T, kVectorWidth<T>> packs[kCount];

  template <Reuse kReuse, typename Span>
  __device__ void load(const Span& span, int stride) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) packs[i] = span.template load<kReuse>(i * stride);
  }

  __device__ void add_to(FiniteMax<T>& amax) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) amax.add(packs[i]);
  }

  template <typename Span, typename Convert>
  __device__ void store(const Span& span, int stride, const Convert& convert) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!span.contains(i * stride)) return;
      span.store(i * stride, packs[i], convert);
    }
  }
};

template <typename Fp8>
__device__ Quantizer<Fp8> publish_scale(float amax, const Params& params) {
  const float scale = dynamic_scale<Fp8>(amax);
  if (blockIdx.x == 0 && threadIdx.x == 0) *static_cast<float*>(params.scale.data) = scale;
  return Quantizer<Fp8>(scale);
}

// For any grid and scale type. Reading those would delay a small quantisation by 0.2 µs.
__device__ void publish_scale_alone(float amax, const Params& params) {
  if (blockIdx.x != 0 || threadIdx.x != 0) return;
  store_scale(params.scale, 0, dynamic_scale(amax, params.grid, params.scale.type));
}

template <typename T, typename Fp8, bool kDense, typename Exchange>
__global__ void __launch_bounds__(kSmallThreads)
    small_kernel(const __grid_constant__ Params params) {
  const auto span = Span<T, Fp8, kDense>::of_thread(params.mapping, params.packs_per_block);
  Exchange exchange(params.scratch);
  Tile<T, kSmallPacks> held;
  FiniteMax<T> amax;
  held.template load<Reuse::kAgain>(span, blockDim.x);
  held.add_to(amax);
  const float global_amax = exchange.max(amax.value());
  if (!params.mapping.output) return publish_scale_alone(global_amax, params);
  held.store(span, blockDim.x, publish_scale<Fp8>(global_amax, params));
}

template <typename T, typename Fp8, bool kDense>
__global__ void __launch_bounds__(kLargeThreads, 1)
    large_kernel(const __grid_constant__ Params params) {
  extern __shared__ uint4 stash[][kBatchPacks][kLargeThreads];
  const auto span = Span<T, Fp8, kDense>::of_thread(params.mapping, params.packs_per_block);
  const auto span_of = [&](int batch) {
    return span.from((kHeldPacks + batch * kBatchPacks) * kLargeThreads);
  };

  // Read everything, keeping what fits.
  Tile<T, kHeldPacks> held;
  Tile<T, kBatchPacks> tile;
  FiniteMax<T> amax;
  held.template load<Reuse::kOnce>(span, kLargeThreads);
  int batch = 0;
#pragma unroll 1
  for (; batch < params.stashed_batches; ++batch) {
    tile.template load<Reuse::kOnce>(span_of(batch), kLargeThreads);
    tile.add_to(amax);
#pragma unroll
    for (int i = 0; i < kBatchPacks; ++i) stash[batch][i][threadIdx.x] = tile.packs[i].words[0];
  }
#pragma unroll 1
  for (; span_of(batch).contains(0); ++batch) {
    tile.template load<Reuse::kAgain>(span_of(batch), kLargeThreads);
    tile.add_to(amax);
  }
  held.add_to(amax);

  const float global_amax = GridExchange(params.scratch).max(amax.value());
  if (!params.mapping.output) return publish_scale_alone(global_amax, params);
  const auto quantizer = publish_scale<Fp8>(global_amax, params);

  // Write everything, in the opposite order.
#pragma unroll 1
  while (--batch >= 0) {
    if (batch >= params.stashed_batches) {
      tile.template load<Reuse::kOnce>(span_of(batch), kLargeThreads);
    } else {
#pragma unroll
      for (int i = 0; i < kBatchPacks; ++i) tile.packs[i].words[0] = stash[batch][i][threadIdx.x];
    }
    tile.store(span_of(batch), kLargeThreads, quantizer);
  }
  held.store(span, kLargeThreads, quantizer);
}

template <typename T, bool kDense>
__global__ void __launch_bounds__(kLargeThreads)
    block_maxima_kernel(const __grid_constant__ Params params) {
  const auto span = Span<T, uint8_t, kDense>::of_thread(params.mapping, params.packs_per_block);
  FiniteMax<T> amax;
  Tile<T, kBatchPacks> tile;
#pragma unroll 1
  for (int first = 0; span.contains(first); first += kBatchPacks * kLargeThreads) {
    tile.template load<Reuse::kAgain>(span.from(first), kLargeThreads);
    tile.add_to(amax);
  }
  const float block_amax = block_max(amax.value());
  if (threadIdx.x == 0) params.scratch[blockIdx.x] = block_amax;
}

// Follows block_maxima_kernel, on the same grid.
template <typename T, typename Fp8, bool kDense>
__global__ void __launch_bounds__(kLargeThreads)
    second_pass_kernel(const __grid_constant__ Params params) {
  const float global_amax = max_of<kDynamicScratchSize>(params.scratch, gridDim.x);
  if (!params.mapping.output) return publish_scale_alone(global_amax, params);
  const auto quantizer = publish_scale<Fp8>(global_amax, params);
  const auto span = Span<T, Fp8, kDense>::of_thread(params.mapping, params.packs_per_block);
  Tile<T, kBatchPacks> tile;
#pragma unroll 1
  for (int first = 0; span.contains(first); first += kBatchPacks * kLargeThreads) {
    tile.template load<Reuse::kOnce>(span.from(first), kLargeThreads);
    tile.store(span.from(first), kLargeThreads, quantizer);
  }
}

template <typename T, typename Fp8, bool kDense>
cudaError_t launch_two_passes(const DynamicScaleParams& params, int64_t packs,
                              DeviceStream stream) {
  const int blocks = std::min<int64_t>(ceil_div(packs, kLargeThreads), kDynamicScratchSize);
  const Params divided{params, int(ceil_div(packs, blocks * kWarpSize) * kWarpSize), 0};
  const LaunchShape shape{dim3(blocks), dim3(kLargeThreads)};
  const cudaError_t status = launch(block_maxima_kernel<T, kDense>, shape, divided, stream);
  if (status != cudaSuccess) return status;
  return launch(second_pass_kernel<T, Fp8, kDense>, shape, divided, stream);
}

template <typename T, typename Fp8, bool kDense, typename Exchange>
cudaError_t launch_small(const DynamicScaleParams& params, int64_t packs, int blocks,
                         Residency residency, DeviceStream stream) {
  const int warps = std::max<int>(ceil_div(packs, blocks * kSmallPacks * kWarpSize), 1);
  const LaunchShape shape{dim3(blocks), dim3(warps * kWarpSize), residency};
  return launch(small_kernel<T, Fp8, kDense, Exchange>, shape,
                Params{params, warps * kWarpSize * kSmallPacks, 0}, stream);
}

template <typename T, typename Fp8, bool kDense>
cudaError_t launch_large(const DynamicScaleParams& params, int64_t packs, int blocks,
                         DeviceStream stream) {
  constexpr int kBatchBytes = kBatchPacks * kLargeThreads * kVectorBytes;
  constexpr int kOtherSharedBytes = 2048;
  const int room =
      (device_traits(stream.device).shared_bytes_per_block - kOtherSharedBytes) / kBatchBytes;
  const int packs_per_block = ceil_div(packs, blocks * kWarpSize) * kWarpSize;
  const int unheld = std::max<int>(ceil_div(packs_per_block, kLargeThreads) - kHeldPacks, 0);
  const int stashed =
      params.mapping.output ? std::min<int>(ceil_div(unheld, kBatchPacks), room) : 0;

  const LaunchShape shape{dim3(blocks), dim3(kLargeThreads), Residency::kGrid,
                          size_t(stashed) * kBatchBytes, room * kBatchBytes};
  return launch(large_kernel<T, Fp8, kDense>, shape, Params{params, packs_per_block, stashed},
                stream);
}

// The wider an exchange, the slower: about 0.2 µs in a block, 0.4 in a cluster and 1.4 in a grid.
template <typename T, typename Fp8, bool kDense>
cudaError_t launch_smallest(const DynamicScaleParams& params, DeviceStream stream) {
  const DeviceTraits device = device_traits(stream.device);
  const int64_t packs = ceil_div(params.mapping.count, kVectorWidth<T>);
  const int64_t warps = ceil_div(packs, kSmallPacks * kWarpSize);
  const int grid_blocks = std::min(device.multiprocessors, GridExchange::kMaxBlocks);
  constexpr int kBlockWarps = kSmallThreads / kWarpSize;

  if (warps <= (device.has_clusters ? kBlockWarps / 2 : kBlockWarps)) {
    return launch_small<T, Fp8, kDense, BlockExchange>(params, packs, 1, Residency::kBlock, stream);
  }
  // Asked before the launch, because a refused launch would break a graph capture.
  const bool is_whole = !is_partitioned(stream);
  if (is_whole && device.has_clusters && warps <= ClusterExchange::kMaxWarps) {
    return launch_small<T, Fp8, kDense, ClusterExchange>(params, packs, kClusterBlocks,
                                                         Residency::kCluster, stream);
  }
  if (!is_whole || !device.has_cooperative_launch) {
    return launch_two_passes<T, Fp8, kDense>(params, packs, stream);
  }
  if (warps <= grid_blocks * kBlockWarps) {
    return launch_small<T, Fp8, kDense, GridExchange>(params, packs, grid_blocks, Residency::kGrid,
                                                      stream);
  }
  return launch_large<T, Fp8, kDense>(params, packs, grid_blocks, stream);
}

}  // namespace

cudaError_t quantize_dynamic(const DynamicScaleParams& params, DeviceStream stream) {
  const bool dense = is_dense(params.mapping, params.float_type);
  return dispatch(params.float_type, params.fp8_type, dense, [&](auto real, auto fp8, auto dense) {
    return launch_smallest<decltype(real), decltype(fp8), dense>(params, stream);
  });
}

}  // namespace kvq
