// Converts a matrix by given scales.
#pragma once

#include "common/reduce.cuh"
#include "kernels/quantize/matrix_converters.cuh"

namespace kvq {

constexpr int kStaticThreads = 256;
constexpr int kChannelRows = 4;  // a thread's rows, which share its columns' reciprocals

// One pack a thread, under a scale that its row shares.
template <typename Convert, typename Columns>
__global__ void __launch_bounds__(kStaticThreads)
    by_row_kernel(const __grid_constant__ MatrixParams params) {
  const int64_t row = covered_row(1);
  const Columns columns(params.columns, blockIdx.x);
  if (row >= params.rows || !columns.any()) return;
  const auto pack = columns.template load<typename Convert::In>(params.input, row);
  const Convert convert(params, floats<1>([&](int) { return load_row_scale(params.scale, row); }));
  convert(params, row, columns, pack);
}

// From the last row up: whatever read or wrote the input before has left its end in L2.
template <typename Convert, typename Columns>
__global__ void __launch_bounds__(kStaticThreads)
    by_column_kernel(const __grid_constant__ MatrixParams params) {
  constexpr int kWidth = Convert::kWidth;
  int64_t row = params.rows - 1 - covered_row(kChannelRows);
  const Columns columns(params.columns, blockIdx.x);
  if (row < 0 || !columns.any()) return;

  Pack<typename Convert::In, kWidth> packs[kChannelRows];
#pragma unroll
  for (int i = 0; i < kChannelRows; ++i) {
    packs[i] = columns.template load<typename Convert::In>(params.input,
                                                           max(row - i * blockDim.y, int64_t{0}));
  }
  const Convert convert(params, load_floats(params.scale, 0, columns));

  // The packs shift down the array, so that one copy of the conversion serves them all.
#pragma unroll 1
  for (int done = 0; done < kChannelRows && row >= 0; ++done, row -= blockDim.y) {
    convert(params, row, columns, packs[0]);
#pragma unroll
    for (int i = 1; i < kChannelRows; ++i) packs[i - 1] = packs[i];
  }
}

template <template <typename, int> class Convert, typename T, typename Columns>
cudaError_t launch_static(const MatrixParams& params, DeviceStream stream) {
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t packs = ceil_div(params.columns, kWidth);
  if (params.scale.column_stride == 0) {
    return launch(by_row_kernel<Convert<T, 1>, Columns>,
                  cover(params.rows, packs, kStaticThreads, kStaticThreads, 1), params, stream);
  }
  // Narrow, high blocks read each scale for the most rows.
  return launch(by_column_kernel<Convert<T, kWidth>, Columns>,
                cover(params.rows, packs, kStaticThreads, kWarpSize, kChannelRows), params, stream);
}

}  // namespace kvq
