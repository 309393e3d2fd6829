// Largest magnitudes: of a pack, a thread, a warp and a block.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/pack.cuh"

namespace kvq {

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

// What one instruction works on.
template <typename T>
using LanesOf = std::conditional_t<sizeof(T) == 2, PairOf<T>, float>;

// The greater of `max` and |x| in each lane where x is finite, without a branch:
// x * 0 + x turns ±Inf into NaN, and a maximum passes NaN over.
template <typename Lanes>
__device__ Lanes finite_max(Lanes max, Lanes x) {
  if constexpr (std::is_same_v<Lanes, float>) {
    return fmaxf(max, fabsf(__fmaf_rn(x, 0.0f, x)));
  } else {
    return __hmax2(max, __habs2(__hfma2(x, Lanes{}, x)));
  }
}

// The largest finite magnitude of the packs added so far.
template <typename T>
class FiniteMax {
 public:
  template <int kWidth>
  __device__ void add(const Pack<T, kWidth>& x) {
#pragma unroll
    for (int i = 0; i < sizeof(x) / sizeof(max_); ++i) {
      max_ = finite_max(max_, x.template get<LanesOf<T>>(i));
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
  LanesOf<T> max_{};
};

// Magnitudes order as their bits do, so one integer instruction reduces a whole warp.
__device__ inline float warp_max(float magnitude) {
  return __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(magnitude)));
}

// Every thread gets the maximum of `count` values, which the whole warp reads.
template <int kMaxCount>
__device__ float max_of(const float* magnitudes, int count) {
  float magnitude = 0.0f;
#pragma unroll
  for (int first = 0; first < kMaxCount; first += kWarpSize) {
    const int index = first + threadIdx.x % kWarpSize;
    if (index < count) magnitude = fmaxf(magnitude, magnitudes[index]);
  }
  return warp_max(magnitude);
}

// For a one-dimensional block of whole warps, once in a kernel.
__device__ inline float block_max(float magnitude) {
  __shared__ float per_warp[kWarpSize];
  magnitude = warp_max(magnitude);
  if (threadIdx.x % kWarpSize == 0) per_warp[threadIdx.x / kWarpSize] = magnitude;
  __syncthreads();
  return max_of<kWarpSize>(per_warp, blockDim.x / kWarpSize);
}

}  // namespace kvq
