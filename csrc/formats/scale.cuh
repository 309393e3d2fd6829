// Scales of any float type: finding, reading and writing one.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/types.h"

namespace kvq {

__device__ inline float widen(uint16_t bits, FloatType type) {
  return type == FloatType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                     : __uint_as_float(uint32_t{bits} << 16);
}

__device__ inline uint16_t narrow(float value, FloatType type) {
  return type == FloatType::kFloat16 ? __half_as_ushort(__float2half_rn(value))
                                     : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

// The scale that maps `amax` to the format's largest value, as `type` holds it: positive and
// finite.
__device__ inline float dynamic_scale(float amax, const Minifloat& format, FloatType type) {
  const float scale = fmaxf(__fdiv_rn(amax, format.max), format.min_scale);
  if (__builtin_expect(type == FloatType::kFloat32, true)) return scale;
  return widen(narrow(type == FloatType::kFloat16 ? fminf(scale, kFloat16.max) : scale, type),
               type);
}

__device__ inline float load_scale(const Scalar& scale, int64_t index = 0) {
  if (__builtin_expect(scale.type == FloatType::kFloat32, true))
    return __ldg(static_cast<float*>(scale.data) + index);
  return widen(__ldg(static_cast<uint16_t*>(scale.data) + index), scale.type);
}

__device__ inline void store_scale(const Scalar& scale, int64_t index, float value) {
  if (scale.type == FloatType::kFloat32) {
    static_cast<float*>(scale.data)[index] = value;
  } else {
    static_cast<uint16_t*>(scale.data)[index] = narrow(value, scale.type);
  }
}

}  // namespace kvq
