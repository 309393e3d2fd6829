// Largest magnitudes: of a pack, a thread and a warp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/pack.cuh"

namespace kvq {

constexpr int kWarpSize = 32;

template <typename T>
using PairOf = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

// The largest magnitude in a pack; NaN if it holds one.
template <typename T, int kWidth>
__device__ float peak_magnitude(const Pack<T, kWidth>& x) {
  if constexpr (sizeof(T) == 2 && kWidth > 1) {
    auto peak = __habs2(x.template get<PairOf<T>>(0));
#pragma unroll
    for (int i = 1; i < kWidth / 2; ++i) {
      peak = __hmax2_nan(peak, __habs2(x.template get<PairOf<T>>(i)));
    }
    return static_cast<float>(__hmax_nan(peak.x, peak.y));
  } else {
    // As integers, magnitudes keep their order and NaN is the largest.
    uint32_t peak = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      peak = max(peak, __float_as_uint(x.as_float(i)) & 0x7fffffff);
    }
    return __uint_as_float(peak);
  }
}

// The largest finite magnitude of the packs added so far, without a branch:
// x * 0 + x turns ±Inf into NaN, and a maximum passes NaN over.
template <typename T>
class FiniteMax {
 public:
  template <int kWidth>
  __device__ void add(const Pack<T, kWidth>& x) {
#pragma unroll
    for (int i = 0; i < sizeof(x) / sizeof(Lanes); ++i) {
      const auto value = x.template get<Lanes>(i);
      if constexpr (sizeof(T) == 2) {
        max_ = __hmax2(max_, __habs2(__hfma2(value, Lanes{}, value)));
      } else {
        max_ = fmaxf(max_, fabsf(__fmaf_rn(value, 0.0f, value)));
      }
    }
  }

  __device__ float value() const {
    if constexpr (sizeof(T) == 2) {
      return static_cast<float>(__hmax(max_.x, max_.y));
    } else {
      return max_;
    }
  }

 private:
  using Lanes = std::conditional_t<sizeof(T) == 2, PairOf<T>, float>;
  Lanes max_{};
};

// Magnitudes order as their bits do, so one integer instruction reduces a whole warp.
__device__ inline float warp_max(float magnitude) {
  return __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(magnitude)));
}

}  // namespace kvq
