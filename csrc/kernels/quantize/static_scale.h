// Quantises and dequantises a whole tensor by a given scale.
#pragma once

#include "common/types.h"

namespace kvq {

struct StaticScaleParams {
  Scalar scale;
  Mapping mapping;
  FloatType float_type;
  Fp8Type fp8_type;
};

cudaError_t quantize_static(const StaticScaleParams& params, DeviceStream stream);
cudaError_t dequantize(const StaticScaleParams& params, DeviceStream stream);

}  // namespace kvq
