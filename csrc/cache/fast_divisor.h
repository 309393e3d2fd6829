// Division by a number that the host knows, as a multiplication.
#pragma once

#include "common/types.h"

namespace kvq {

// n / d is the high word of (n + 1) * floor((2^64 - 1) / d), as long as (n + 1) * d <= 2^64.
// Rounding the reciprocal down lets d be 1.
class FastDivisor {
 public:
  FastDivisor() = default;

  constexpr explicit FastDivisor(uint64_t divisor) : reciprocal_(UINT64_MAX / divisor) {}

  // For n < 2^32 - 1, in two multiplications.
  __host__ __device__ uint32_t divide(uint32_t n) const {
    const uint64_t next = n + 1;
    return (next * uint32_t(reciprocal_ >> 32) + (next * uint32_t(reciprocal_) >> 32)) >> 32;
  }

  __host__ __device__ uint64_t divide(uint64_t n) const {
#ifdef __CUDA_ARCH__
    return __umul64hi(n + 1, reciprocal_);
#else
    return __uint128_t{n + 1} * reciprocal_ >> 64;
#endif
  }

 private:
  uint64_t reciprocal_;
};

}  // namespace kvq
