// The input stays on the chip while the blocks agree on its maximum. A small one fits in the
// registers of one block, one cluster or the grid. A large one fills every multiprocessor's
// registers, then its shared memory; only the rest is read twice, newest first, while L2 has it.
// Where blocks cannot wait for each other, one launch finds the maxima and a second quantises.
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "formats/fp8.cuh"
#include "formats/scale.cuh"
#include "kernels/quantize/dynamic_scale.h"
#include "kernels/quantize/exchange.cuh"
#include "kernels/quantize/mapping.cuh"

namespace kvq {
namespace {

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

// For any format and scale type. Reading those would delay a small quantisation by 0.2 µs.
__device__ void publish_scale_alone(float amax, const Params& params) {
  if (blockIdx.x != 0 || threadIdx.x != 0) return;
  store_scale(params.scale, 0, dynamic_scale(amax, params.format, params.scale.type));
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
cudaError_t launch_dynamic(const DynamicScaleParams& work, DeviceStream stream) {
  // The stream is asked before the launch, because a refused launch would break a graph capture.
  const auto [strategy, config, packs_per_block, stashed_batches] =
      plan_dynamic(ceil_div(work.mapping.count, kVectorWidth<T>), work.mapping.output != nullptr,
                   device_traits(stream.device), [&] { return is_partitioned(stream); });
  const auto run = [&, config = config, params = Params{work, packs_per_block, stashed_batches}](
                       auto kernel) { return launch(kernel, config, params, stream); };
  switch (strategy) {
    case DynamicStrategy::kBlock:
      return run(small_kernel<T, Fp8, kDense, BlockExchange>);
    case DynamicStrategy::kCluster:
      return run(small_kernel<T, Fp8, kDense, ClusterExchange>);
    case DynamicStrategy::kGrid:
      return run(small_kernel<T, Fp8, kDense, GridExchange>);
    case DynamicStrategy::kLargeGrid:
      return run(large_kernel<T, Fp8, kDense>);
    default:
      const cudaError_t status = run(block_maxima_kernel<T, kDense>);
      return status == cudaSuccess ? run(second_pass_kernel<T, Fp8, kDense>) : status;
  }
}

}  // namespace

cudaError_t quantize_dynamic(const DynamicScaleParams& params, DeviceStream stream) {
  const bool dense = is_dense(params.mapping, params.float_type);
  return dispatch(params.float_type, params.fp8_type, dense, [&](auto real, auto fp8, auto dense) {
    return launch_dynamic<decltype(real), decltype(fp8), dense>(params, stream);
  });
}

}  // namespace kvq
