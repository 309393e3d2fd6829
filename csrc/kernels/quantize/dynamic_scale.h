// Finds a tensor's scale and quantises by it: in one launch, or two on a partitioned GPU.
#pragma once

#include "common/types.h"

namespace kvq {

constexpr int kDynamicScratchSize = 256;

struct DynamicScaleParams {
  Scalar scale;     // written; fp32 if there is an output
  float* scratch;   // [kDynamicScratchSize], this call's own; its contents do not matter
  Mapping mapping;  // with a null output, only the scale is computed
  FloatType float_type;
  Fp8Type fp8_type;
  Minifloat format;  // what the scale is for, if there is no output
};

cudaError_t quantize_dynamic(const DynamicScaleParams& params, DeviceStream stream);

}  // namespace kvq
