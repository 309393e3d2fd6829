// Converts a matrix under one scale, one for each row (token) or one for each column (channel).
#pragma once

#include "common/types.h"

namespace kvq {

enum class Conversion {
  kQuantize,    // floats to FP8
  kDequantize,  // FP8 to floats
  kRoundTrip,   // floats to `format`, and back to floats
};

constexpr int kChannelScratchBytes = 256 * 1024;

struct MatrixParams {
  int64_t rows, columns;
  Matrix input;
  Matrix output;  // contiguous; null to find the scales alone
  Matrix scale;   // with a stride of 0 along whatever shares a scale; null for a scale of 1
  Conversion conversion;
  Fp8Type fp8_type;
  Minifloat format;
};

struct ChannelScaleParams : MatrixParams {
  void* scratch;  // [kChannelScratchBytes], this call's own; its contents do not matter
};

// By the given scales.
cudaError_t convert_matrix(const MatrixParams& params, DeviceStream stream);
// These write the scales, and convert by them. Neither dequantises.
cudaError_t scale_tokens(const MatrixParams& params, DeviceStream stream);
cudaError_t scale_channels(const ChannelScaleParams& params, DeviceStream stream);

}  // namespace kvq
