#include "kernels/shape/shape_latent.h"

#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/matrix.cuh"

namespace kvq {
namespace {

template <typename T>
__global__ void shape_latent_kernel(const __grid_constant__ LatentShapeParams params) {
  const uint32_t index = blockIdx.x * blockDim.y + threadIdx.y;
  const bool is_key = index >= params.query.rows;
  const auto& side = is_key ? params.key : params.query;
  const uint32_t row = index - is_key * params.query.rows, token = row / side.heads;
  if (row >= side.rows) return;

  const int channel = threadIdx.x * kKvPackWidth, rotary = channel - params.latent_size;
  const HeadRows& part = rotary < 0 ? side.latent : side.rotary;
  auto x = load_pack<kKvPackWidth>(static_cast<const T*>(part.data) + token * part.token_stride +
                                   (row - token * side.heads) * part.head_stride +
                                   (rotary < 0 ? channel : rotary));
  if (rotary >= 0 && params.gain) {
    const float gain = __ldg(params.gain);
    Pack<float, kKvPackWidth> shaped;
#pragma unroll
    for (int i = 0; i < kKvPackWidth; ++i) {
      shaped.set(i, is_key ? __fadd_rn(__fmul_rn(x.as_float(i), gain), params.bias[rotary + i])
                           : __fdiv_rn(x.as_float(i), gain));
    }
    x = round_floats<T>(shaped);
  }
  store_pack(static_cast<T*>(side.output) + int64_t{row} * params.width + channel, x);
}

}  // namespace

cudaError_t shape_latent(const LatentShapeParams& params, DeviceStream stream) {
  constexpr int kBlockRows = 4;
  const int64_t rows = int64_t{params.query.rows} + params.key.rows;
  if (rows == 0) return cudaSuccess;
  const LaunchConfig config{dim3(ceil_div(rows, kBlockRows)),
                            dim3(params.width / kKvPackWidth, kBlockRows)};
  return dispatch(params.float_type, [&](auto real) {
    return launch(shape_latent_kernel<decltype(real)>, config, params, stream);
  });
}

}  // namespace kvq
