// One AdamW step of many tensors whose moments take a byte each.
#pragma once

#include <vector>

#include "common/types.h"

namespace kvq {

constexpr int kAdamWGroupSize = 128;

// All contiguous, at any alignment.
struct AdamWTensor {
  void* param;       // [count]
  const void* grad;  // [count]
  uint8_t* m;        // [count]
  uint8_t* v;        // [count]
  float* m_scale;    // [groups]
  void* v_scale;     // [groups]: fp32 scales with `coat`, otherwise int32 grids
  int64_t count;
};

struct AdamWParams {
  struct Item {
    AdamWTensor tensor;
    FloatType type;  // of the parameter and its gradient
    int64_t step;    // from 1
  };
  std::vector<Item> items;
  double lr, beta1, beta2, eps, weight_decay;
  bool coat;
};

// One launch for each type, and another after every 384 tensors.
cudaError_t adamw_step(const AdamWParams& params, DeviceStream stream);

}  // namespace kvq
