// The rounding rule: q = round_to_nearest_even(clamp(fp32(x) / scale, ±max)), and x ≈ q * scale.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "common/pack.cuh"
#include "common/types.h"
#include "formats/scale.cuh"

namespace kvq {

template <typename Fp8>
constexpr bool kIsE4M3 = std::is_same_v<Fp8, __nv_fp8_e4m3>;
template <typename Fp8>
constexpr float kFp8Max = kIsE4M3<Fp8> ? kE4M3.max : kE5M2.max;
template <typename Fp8>
constexpr __nv_fp8_interpretation_t kFp8Kind = kIsE4M3<Fp8> ? __NV_E4M3 : __NV_E5M2;

// Rounds `divide(x)` for each element. The conversion saturates and keeps NaN.
template <typename Fp8, typename T, int kWidth, typename Divide>
__device__ Pack<Fp8, kWidth> round_quotients(const Pack<T, kWidth>& x, Divide divide) {
  Pack<Fp8, kWidth> q;
  const auto quotient = [&](int i) { return divide(x.as_float(i)); };
  if constexpr (kWidth == 1) {
    q.set(0, __nv_cvt_float_to_fp8(quotient(0), __NV_SATFINITE, kFp8Kind<Fp8>));
  } else {
    const auto pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({quotient(i), quotient(i + 1)}, __NV_SATFINITE,
                                      kFp8Kind<Fp8>);
    };
#pragma unroll
    for (int i = 0; i < kWidth; i += 4) q.set(i / 4, pair(i) | pair(i + 2) << 16);
  }
  return q;
}

// Out of line, to keep the long IEEE division out of the callers' instruction stream.
template <typename Fp8, typename T, int kWidth>
__device__ __noinline__ Pack<Fp8, kWidth> quantize_by_division(Pack<T, kWidth> x, float scale) {
  return round_quotients<Fp8>(x, [=](float value) { return __fdiv_rn(value, scale); });
}

// Stands in for an IEEE division by one scale, in two instructions an element.
//
// 1/scale is split into high + low, good to 2^-42. Both parts are positive, so ±Inf and -0 need no
// guard. A 16-bit input never comes that close to changing its FP8 or FP4 code, unless the scale's
// mantissa is all ones (docs/internals/method.md). Such scales, extreme ones and fp32 inputs must
// be really divided.
class SplitReciprocal {
 public:
  SplitReciprocal() = default;

  __device__ explicit SplitReciprocal(float scale) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(scale));
    high_ = __fmul_rn(reciprocal, 1.0f - 0x1p-21f);
    low_ = __fmul_rn(__fmaf_rn(-scale, high_, 1.0f), reciprocal);
  }

  __device__ static bool serves(float scale) {
    constexpr uint32_t kMantissa = 0x7fffff;
    return (scale >= 0x1p-80f) & (scale <= 0x1p80f) &
           ((__float_as_uint(scale) & kMantissa) != kMantissa);
  }

  __device__ float operator()(float value) const {
    return __fmaf_rn(value, high_, __fmul_rn(value, low_));
  }

 private:
  float high_, low_;
};

template <typename Fp8>
class Quantizer {
 public:
  __device__ explicit Quantizer(float scale)
      : scale_(scale), reciprocal_(scale), splits_(SplitReciprocal::serves(scale)) {}

  template <typename T, int kWidth>
  __device__ Pack<Fp8, kWidth> operator()(const Pack<T, kWidth>& x) const {
    if (sizeof(T) == 2 && __builtin_expect(splits_, true)) {
      return round_quotients<Fp8>(x, reciprocal_);
    }
    return quantize_by_division<Fp8>(x, scale_);
  }

 private:
  float scale_;
  SplitReciprocal reciprocal_;
  bool splits_;
};

template <typename T>
class Dequantizer {
 public:
  __device__ explicit Dequantizer(float scale) : scale_(scale) {}

  template <typename Fp8, int kWidth>
  __device__ Pack<T, kWidth> operator()(const Pack<Fp8, kWidth>& q) const {
    Pack<T, kWidth> x;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      x.set(i, static_cast<T>(__fmul_rn(q.as_float(i), scale_)));
    }
    return x;
  }

 private:
  float scale_;
};

// The fp32 scale for `amax`, from constants alone.
template <typename Fp8>
__device__ float dynamic_scale(float amax) {
  constexpr Minifloat kFormat = kIsE4M3<Fp8> ? kE4M3 : kE5M2;
  return dynamic_scale(amax, kFormat, FloatType::kFloat32);
}

}  // namespace kvq
