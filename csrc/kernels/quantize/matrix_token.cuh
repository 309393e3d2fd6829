// Finds each row's scale and converts the row by it, reading it once.
// A thread holds its first pack in registers, and has the rest copied to shared memory
// asynchronously. So all its loads are in flight together, and one short loop serves any width.
#pragma once

#include "common/reduce.cuh"
#include "kernels/quantize/matrix_converters.cuh"
#include "kernels/quantize/matrix_heuristics.h"

namespace kvq {

struct TokenParams : MatrixParams {
  int stashed_tiles;  // the most that a thread keeps in shared memory
};

// A row has a whole block, or a power of two of one warp's lanes.
__device__ inline float row_max(float magnitude) {
  if (blockDim.x > kWarpSize) return block_max(magnitude);
#pragma unroll 1
  for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
    magnitude = fmaxf(magnitude, __shfl_xor_sync(~0u, magnitude, distance));
  }
  return magnitude;
}

template <typename Convert, typename Columns>
__global__ void __launch_bounds__(kMaxTokenThreads)
    token_kernel(const __grid_constant__ TokenParams params) {
  using T = typename Convert::In;
  using Input = Pack<T, Columns::kWidth>;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const Columns start(row < params.rows ? params.columns : 0, 0);
  Input pack = start.any() ? start.template load<T>(params.input, row) : Input{};

  extern __shared__ uint4 shared[];
  Input* const stash = reinterpret_cast<Input*>(shared) + threadIdx.y * blockDim.x + threadIdx.x;
  const int threads = blockDim.x * blockDim.y;
  Columns columns = start;
  int stashed = 0;
  columns.next_tile();
#pragma unroll 1
  for (; columns.any() && stashed < params.stashed_tiles; columns.next_tile(), ++stashed) {
    columns.copy(params.input, row, stash + stashed * threads);
  }

  FiniteMax<T> amax;
  amax.add(pack);
  // What shared memory cannot hold will be read again.
#pragma unroll 1
  for (; columns.any(); columns.next_tile()) amax.add(columns.template load<T>(params.input, row));
  wait_for_copies();
#pragma unroll 1
  for (int tile = 0; tile < stashed; ++tile) amax.add(Input(stash[tile * threads]));

  const float scale = dynamic_scale(row_max(amax.value()), params.format, params.scale.type);
  if (params.output.data && start.any()) {
    const Convert convert(params, floats<1>([&](int) { return scale; }));
    columns = start;
#pragma unroll 1
    for (int tile = 0;; ++tile) {
      convert(params, row, columns, pack);
      columns.next_tile();
      if (!columns.any()) break;
      pack = tile < stashed ? stash[tile * threads] : columns.template load<T>(params.input, row);
    }
  }
  if (threadIdx.x == 0 && row < params.rows) {
    store_scale({params.scale.data, params.scale.type}, row, scale);
  }
}

template <template <typename, int> class Convert, typename T, typename Columns>
cudaError_t launch_tokens(const MatrixParams& params, DeviceStream stream) {
  const auto [config, stashed] = plan_tokens(params.rows, ceil_div(params.columns, kVectorWidth<T>),
                                             device_traits(stream.device));
  return launch(token_kernel<Convert<T, 1>, Columns>, config, TokenParams{params, stashed}, stream);
}

}  // namespace kvq
