// Finds each column's scale. A wide matrix fills the GPU with its columns alone. The rows of a tall
// one are dealt out among blocks, whose maxima form a short matrix for the same kernel to finish.
#pragma once

#include "common/reduce.cuh"
#include "kernels/quantize/matrix_converters.cuh"
#include "kernels/quantize/matrix_heuristics.h"

namespace kvq {

struct ColumnMaxParams {
  int64_t rows, columns;
  Matrix input;
  Matrix output;  // with one row of blocks, the scales; otherwise a row of maxima for each
  Minifloat format;
};

template <typename T, int kWidth>
__device__ void raise_to(Pack<T, kWidth>& maxima, const Pack<T, kWidth>& x) {
#pragma unroll
  for (int i = 0; i < sizeof(x) / sizeof(LanesOf<T>); ++i) {
    maxima.set(i, finite_max(maxima.template get<LanesOf<T>>(i), x.template get<LanesOf<T>>(i)));
  }
}

template <typename T, typename Columns>
__global__ void __launch_bounds__(kChannelThreads, kChannelResidency)
    column_max_kernel(const __grid_constant__ ColumnMaxParams params) {
  constexpr int kWidth = kVectorWidth<T>;
  const Columns columns(params.columns, blockIdx.x);

  // All blocks sweep down together, so the last rows are the ones left in L2.
  Pack<T, kWidth> maxima{};
#pragma unroll 1
  for (int64_t row = covered_row(kChannelBatch); row < params.rows && columns.any();
       row += gridDim.y * blockDim.y * kChannelBatch) {
    Pack<T, kWidth> packs[kChannelBatch];
#pragma unroll
    for (int i = 0; i < kChannelBatch; ++i) {
      packs[i] = columns.template load<T>(params.input, min(row + i * blockDim.y, params.rows - 1));
    }
#pragma unroll
    for (int i = 0; i < kChannelBatch; ++i) raise_to(maxima, packs[i]);
  }

  // Fold the block's rows in half until one is left.
  __shared__ Pack<T, kWidth> folded[kChannelThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll 1
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) folded[thread] = maxima;
    __syncthreads();
    if (threadIdx.y < half) raise_to(maxima, folded[thread + half * blockDim.x]);
  }
  if (threadIdx.y > 0 || !columns.any()) return;

  store_floats(params.output, blockIdx.y, columns, floats<kWidth>([&](int i) {
                 const float amax = maxima.as_float(i);
                 return gridDim.y > 1 ? amax
                                      : dynamic_scale(amax, params.format, params.output.type);
               }));
}

template <typename T, typename Columns>
cudaError_t launch_column_max(const ChannelScaleParams& params, DeviceStream stream) {
  const int64_t packs = ceil_div(params.columns, Columns::kWidth);
  const auto reduce = [&](const Matrix& input, int64_t rows, const Matrix& output, dim3 block,
                          int splits) {
    return launch(column_max_kernel<T, Columns>, {dim3(ceil_div(packs, block.x), splits), block},
                  {rows, params.columns, input, output, params.format}, stream);
  };

  const dim3 block = column_max_block(params.rows, packs, 4);
  const int splits = row_splits(params.rows, packs, block, device_traits(stream.device));
  if (splits <= 1) return reduce(params.input, params.rows, params.scale, block, 1);

  const Matrix partial{params.scratch, packs * Columns::kWidth, 1, params.input.type};
  const cudaError_t status = reduce(params.input, params.rows, partial, block, splits);
  if (status != cudaSuccess) return status;
  return reduce(partial, splits, params.scale, column_max_block(splits, packs, 1), 1);
}

}  // namespace kvq
