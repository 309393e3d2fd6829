// Dynamic per-token quantisation as a model calls it: rows of vectors that fit in a block's
// registers, with fp32 scales. A decode step waits for this kernel's chain of instructions, not for
// memory. So it has no loop and no run-time format, and its parameters fit in one cache line.
#pragma once

#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "formats/fp8.cuh"
#include "formats/scale.cuh"
#include "kernels/quantize/matrix_heuristics.h"

namespace kvq {

struct ShortRowParams {
  const void* input;
  void* output;
  float* scale;
  int64_t input_stride;
  uint32_t packs;  // in a row
};

template <typename T, typename Fp8>
__global__ void __launch_bounds__(kShortRowThreads)
    short_row_kernel(const __grid_constant__ ShortRowParams params) {
  constexpr int kWidth = kVectorWidth<T>;
  const T* input = static_cast<const T*>(params.input) + blockIdx.x * params.input_stride;
  Fp8* output = static_cast<Fp8*>(params.output) + uint64_t{blockIdx.x} * params.packs * kWidth;

  // Threads past the end of the row repeat its last pack, which changes no maximum.
  Pack<T, kWidth> packs[kShortRowPacks];
  FiniteMax<T> amax;
#pragma unroll
  for (int i = 0; i < kShortRowPacks; ++i) {
    packs[i] =
        load_pack<kWidth>(input + min(threadIdx.x + i * blockDim.x, params.packs - 1) * kWidth);
  }
#pragma unroll
  for (int i = 0; i < kShortRowPacks; ++i) amax.add(packs[i]);

  const float scale = dynamic_scale<Fp8>(block_max(amax.value()));
  const Quantizer<Fp8> quantize(scale);
#pragma unroll
  for (int i = 0; i < kShortRowPacks; ++i) {
    const uint32_t pack = threadIdx.x + i * blockDim.x;
    const auto codes = quantize(packs[i]);
    if (pack < params.packs) store_pack(output + pack * kWidth, codes);
  }
  if (threadIdx.x == 0) params.scale[blockIdx.x] = scale;
}

template <typename T>
cudaError_t launch_short_rows(const MatrixParams& params, DeviceStream stream) {
  const uint32_t packs = params.columns / kVectorWidth<T>;
  const ShortRowParams compact{params.input.data, params.output.data,
                               static_cast<float*>(params.scale.data), params.input.row_stride,
                               packs};
  return dispatch(params.fp8_type, [&](auto fp8) {
    return launch(short_row_kernel<T, decltype(fp8)>, short_row_config(params.rows, packs), compact,
                  stream);
  });
}

}  // namespace kvq
