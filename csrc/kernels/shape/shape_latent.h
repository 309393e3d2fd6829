// Joins the latent and the rotary part of MLA's Q and new rows, and shapes the rotary parts.
#pragma once

#include "cache/kv_cache.h"

namespace kvq {

struct LatentShapeParams {
  struct Side {
    HeadRows latent, rotary;  // with contiguous channels
    void* output;             // contiguous
    int heads, rows;
  } query, key;
  FloatType float_type;
  int latent_size, width;
  const float *bias, *gain;  // null for no shaping
};

cudaError_t shape_latent(const LatentShapeParams& params, DeviceStream stream);

}  // namespace kvq
