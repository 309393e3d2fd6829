// The derivative that the differentiable gradient estimator gives FP4 rounding.
#pragma once

#include "common/types.h"

namespace kvq {

// output = derivative(input / scale) * gradient. All but the scale have one type.
struct DgeParams {
  int64_t rows, columns;
  Matrix input;
  Matrix output;    // contiguous
  Matrix scale;     // null for 1
  Matrix gradient;  // null for 1
  float exponent;   // 1/k - 1
  float factor;     // 1/k
  float clamp_max;
};

cudaError_t fp4_dge(const DgeParams& params, DeviceStream stream);

}  // namespace kvq
