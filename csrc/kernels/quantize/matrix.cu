// The matrix kernels share their converters, and compile much sooner as one unit.
#include "kernels/quantize/matrix.h"

#include "common/dispatch.cuh"
#include "kernels/quantize/matrix_channel.cuh"
#include "kernels/quantize/matrix_static.cuh"
#include "kernels/quantize/matrix_token.cuh"
#include "kernels/quantize/matrix_token_short.cuh"

namespace kvq {
namespace {

// Calls `body` with the float type that sets a pack's width, and with whether to use vectors.
template <typename Body>
cudaError_t dispatch_packs(const MatrixParams& params, Body body) {
  const bool dequantizes = params.conversion == Conversion::kDequantize;
  const FloatType type = dequantizes ? params.output.type : params.input.type;
  return dispatch(type, has_vectors(params, kVectorBytes / bytes_of(type)), body);
}

}  // namespace

cudaError_t convert_matrix(const MatrixParams& params, DeviceStream stream) {
  if (params.rows == 0 || params.columns == 0) return cudaSuccess;
  return dispatch_packs(params, [&](auto real, auto vectors) {
    using T = decltype(real);
    using Columns = ColumnsOf<T, vectors>;
    switch (params.conversion) {
      case Conversion::kQuantize:
        return launch_static<Quantize, T, Columns>(params, stream);
      case Conversion::kDequantize:
        return launch_static<Dequantize, T, Columns>(params, stream);
      default:
        return launch_static<RoundTrip, T, Columns>(params, stream);
    }
  });
}

cudaError_t scale_tokens(const MatrixParams& params, DeviceStream stream) {
  if (params.rows == 0) return cudaSuccess;
  return dispatch_packs(params, [&](auto real, auto vectors) {
    using T = decltype(real);
    using Columns = ColumnsOf<T, vectors>;
    if (vectors && suits_short_rows(params, device_traits(stream.device))) {
      return launch_short_rows<T>(params, stream);
    }
    return params.conversion == Conversion::kQuantize
               ? launch_tokens<Quantize, T, Columns>(params, stream)
               : launch_tokens<RoundTrip, T, Columns>(params, stream);
  });
}

cudaError_t scale_channels(const ChannelScaleParams& params, DeviceStream stream) {
  if (params.columns == 0) return cudaSuccess;
  const cudaError_t status = dispatch_packs(params, [&](auto real, auto vectors) {
    return launch_column_max<decltype(real), ColumnsOf<decltype(real), vectors>>(params, stream);
  });
  return status == cudaSuccess && params.output.data ? convert_matrix(params, stream) : status;
}

}  // namespace kvq
