// Rounds fp32 values to a Minifloat. Any format takes the same few instructions, with other
// constants.
#pragma once

#include "common/pack.cuh"
#include "common/types.h"

namespace kvq {

// Unlike fminf and fmaxf, these keep a NaN.
__device__ inline float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The power of two below |x|. From it to the next, the format's values are `epsilon` times it
// apart.
__device__ inline float binade_of(float x, const Minifloat& format) {
  return fmaxf(__uint_as_float(__float_as_uint(x) & 0x7f800000), format.min_normal);
}

// Adding a number whose last place is the format's makes the adder do the rounding.
// Saturates, and keeps NaN and the sign of zero.
template <bool kTiesUp>
__device__ float round_to(float x, const Minifloat& format) {
  const float magnitude = min_or_nan(fabsf(x), format.max);
  const float binade = binade_of(magnitude, format), shift = format.epsilon * 0x1.8p23f;
  float shifted;
  if constexpr (kTiesUp) {
    const float raised = __fmaf_rd(binade, format.epsilon * 0.5f, copysignf(magnitude, x));
    shifted = __fmaf_rd(binade, shift, raised);
  } else {
    shifted = __fmaf_rn(binade, shift, magnitude);
  }
  return copysignf(__fmaf_rn(binade, -shift, shifted), x);
}

}  // namespace kvq
