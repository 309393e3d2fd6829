// Finds a tensor's scale and quantises by it, in one launch.
#pragma once

#include "common/types.h"

namespace kvq {

constexpr int kDynamicScratchSize = 256;

struct DynamicScaleParams {
  float* scale;     // [1], written
  float* scratch;   // [kDynamicScratchSize], this call's own; its contents do not matter
  Mapping mapping;  // with a null output, only the scale is computed
  FloatType float_type;
  Fp8Type fp8_type;
};

cudaError_t quantize_dynamic(const DynamicScaleParams& params, Queue queue);

}  // namespace kvq
