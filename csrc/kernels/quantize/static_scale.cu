#include <algorithm>

#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "formats/fp8.cuh"
#include "formats/scale.cuh"
#include "kernels/quantize/mapping.cuh"
#include "kernels/quantize/static_scale.h"

namespace kvq {
namespace {

constexpr int kThreads = 256;

// One pack a thread, with no cache hint, reaches the bandwidth limit.
template <typename Span, typename Convert>
__global__ void convert_kernel(const __grid_constant__ StaticScaleParams params) {
  const Span span = Span::of_thread(params.mapping, kThreads);
  if (!span.contains(0)) return;
  const auto pack = span.load(0);
  span.store(0, pack, Convert(load_scale(params.scale)));
}

template <typename In, typename Out, bool kDense, typename Convert>
cudaError_t launch_convert(const StaticScaleParams& params, DeviceStream stream) {
  if (params.mapping.count == 0) return cudaSuccess;
  constexpr int kWidth = std::min(kVectorWidth<In>, kVectorWidth<Out>);
  const LaunchConfig config{dim3(ceil_div(params.mapping.count, kWidth * kThreads)),
                            dim3(kThreads)};
  return launch(convert_kernel<PackSpan<In, Out, kWidth, kDense>, Convert>, config, params, stream);
}

}  // namespace

cudaError_t quantize_static(const StaticScaleParams& params, DeviceStream stream) {
  const bool dense = is_dense(params.mapping, params.float_type);
  return dispatch(params.float_type, params.fp8_type, dense, [&](auto real, auto fp8, auto dense) {
    using T = decltype(real);
    using Fp8 = decltype(fp8);
    return launch_convert<T, Fp8, dense, Quantizer<Fp8>>(params, stream);
  });
}

cudaError_t dequantize(const StaticScaleParams& params, DeviceStream stream) {
  const bool dense = is_dense(params.mapping, params.float_type);
  return dispatch(params.float_type, params.fp8_type, dense, [&](auto real, auto fp8, auto dense) {
    using T = decltype(real);
    using Fp8 = decltype(fp8);
    return launch_convert<Fp8, T, dense, Dequantizer<T>>(params, stream);
  });
}

}  // namespace kvq
