// Correctly rounded division and square root, without a branch.
//
// These are the instruction sequences of __fdiv_rn and __fsqrt_rn, less the range check that each
// of those makes on each call. The checks keep a thread's elements from overlapping, and send
// zeros down a slow path. Here the caller answers for the range, once for all its elements.
#pragma once

#include <cuda_runtime.h>

namespace kvq {

// Exact if the divisor, its reciprocal and the quotient are normal, and the dividend is at least
// 2^-100 in magnitude. Also for +0 and NaN.
class Divisor {
 public:
  __device__ explicit Divisor(float divisor) : divisor_(divisor) {
    float rough;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(divisor));
    reciprocal_ = __fmaf_rn(rough, __fmaf_rn(-divisor, rough, 1.0f), rough);
  }

  __device__ friend float operator/(float x, const Divisor& by) {
    const float rough = __fmul_rn(x, by.reciprocal_);
    return __fmaf_rn(by.reciprocal_, __fmaf_rn(-by.divisor_, rough, x), rough);
  }

 private:
  float divisor_, reciprocal_;
};

constexpr float kRootGain = 0x1p32f;

// sqrt(x) * kRootGain, for 0 <= x < 2^64. The gain lifts subnormals into the sequence's range.
__device__ inline float gained_sqrt(float x) {
  x = __fmul_rn(x, kRootGain * kRootGain);
  float inverse;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(__fadd_rn(x, 0x1p-126f)));
  const float rough = __fmul_rn(x, inverse);
  return __fmaf_rn(__fmaf_rn(-rough, rough, x), __fmul_rn(inverse, 0.5f), rough);
}

}  // namespace kvq
