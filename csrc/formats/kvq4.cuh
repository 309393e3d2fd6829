// kvq4: four bits a value, and one fp16 scale for each vector. kvq_plugin/formats/kvq4.py is its
// reference, and docs/reference/profiles.md has the layout.
#pragma once

#include "formats/fp8.cuh"

namespace kvq {

struct Kvq4Codec {
  static constexpr int kValuesPerByte = 2;
  static constexpr bool kHasVectorScales = true;
  static constexpr float kMax = kFp8Max<__nv_fp8_e4m3>;  // a profile's scales are E4M3's
  static constexpr float kTopLevel = 7.5f, kFineTopLevel = 127.5f;
  static constexpr float kLevelsPerOperand = 0x1p20f;  // see `widen`

  // What a vector's scale is chosen from.
  struct Size {
    float squares = 0.0f, peak = 0.0f;

    __device__ static Size of(float x) { return {__fmul_rn(x, x), fabsf(x)}; }

    __device__ Size operator+(Size other) const {
      return {__fadd_rn(squares, other.squares), fmaxf(peak, other.peak)};
    }

    // Of a vector that neighbouring lanes share. The whole warp must call this.
    __device__ Size over_lanes(int lanes) const {
      Size all = *this;
#pragma unroll
      for (int distance = 1; distance < lanes; distance *= 2) {
        all = all + Size{__shfl_xor_sync(~0u, all.squares, distance),
                         __shfl_xor_sync(~0u, all.peak, distance)};
      }
      return all;
    }

    __device__ __half vector_scale(int head_size, float largest = INFINITY) const {
      const float rms = __fsqrt_rn(__fdiv_rn(squares, head_size));
      const float least = float(0.7 / kTopLevel) * peak, most = float(1.05 / kTopLevel) * peak;
      return isnan(squares) ? squares : fminf(fmaxf(0.37f * rms, least), fminf(most, largest));
    }

    __device__ __half fine_vector_scale() const {
      return isnan(squares) ? squares : peak * float(1.0 / kFineTopLevel);
    }
  };

  // What turns a value into levels.
  __device__ static float inverse(float vector_scale) {
    return vector_scale == 0.0f ? 0.0f : __frcp_rn(vector_scale);
  }

  __device__ static uint32_t magnitude_of(float x) { return min(__float2uint_rz(fabsf(x)), 7u); }

  __device__ static float nearest_level(float x) {
    const float magnitude = magnitude_of(x) + 0.5f;
    return x < 0.0f ? -magnitude : magnitude;
  }

  // What later channels make up for, of two values over their vector scale.
  __device__ static __half2 rounding_error(__half2 x) {
    const auto both = [](float value) { return __float2half2_rn(value); };
    const __half2 magnitude = __hadd2(__hmin2(h2floor(__habs2(x)), both(7.0f)), both(0.5f));
    const __half2 level = pair_of(bits_of(magnitude) | (__hlt2_mask(x, both(0.0f)) & 0x80008000));
    return __hsub2(__hmin2(__hmax2(x, both(-12.0f)), both(12.0f)), level);
  }

  // Eight values over their vector scale. The two bytes of a word hold each other's signs, for
  // `widen`.
  template <typename T>
  __device__ static uint32_t encode(const Pack<T, 8>& x) {
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = x.as_float(i);
      codes |= magnitude_of(value) << 4 * i | uint32_t(value < 0.0f) << (4 * (i ^ 2) + 3);
    }
    return codes;
  }

  // Eight codes as fp16 pairs for the tensor cores: pair i is values i and i + 4. A sign and its
  // magnitude already lie as in an fp16 denormal, so one instruction makes a pair, and there is no
  // zero point to subtract. It is exact, and is the level over kLevelsPerOperand.
  __device__ static uint4 widen(uint32_t codes) {
    const auto pair = [](uint32_t word) {
      constexpr int kAndOr = (0xf0 & 0xcc) | 0xaa;
      asm("lop3.b32 %0, %0, 0x80708070, 0x00080008, %1;" : "+r"(word) : "n"(kAndOr));
      return word;
    };
    const uint32_t swapped = __byte_perm(codes, 0, 0x2301);
    return {pair(codes << 4), pair(codes), pair(swapped << 4), pair(swapped)};
  }

  __device__ static Pack<float, 8> decode(uint32_t codes, float vector_scale) {
    const Pack<__half, 8> operands{{widen(codes)}};
    Pack<float, 8> x;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      x.set(i, __fmul_rn(operands.as_float(i % 4 * 2 + i / 4), kLevelsPerOperand * vector_scale));
    return x;
  }

  // V's Hadamard transform, which is its own inverse, spans this many channels.
  __device__ static int rotated_channels(int head_size) { return min(head_size & -head_size, 64); }

  // Neighbouring lanes hold neighbouring channels, and all of `mask` must call this.
  template <int kCount>
  __device__ static Pack<float, kCount> rotated(Pack<float, kCount> x, int head_size,
                                                uint32_t mask = ~0u) {
#pragma unroll
    for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i & distance) continue;
        const float first = x.get(i), second = x.get(i + distance);
        x.set(i, __fadd_rn(first, second));
        x.set(i + distance, __fsub_rn(first, second));
      }
    }
    const int channels = rotated_channels(head_size);
#pragma unroll 1
    for (int distance = 1; distance < channels / kCount; distance *= 2) {
      const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        x.set(i, __fmaf_rn(x.get(i), sign, __shfl_xor_sync(mask, x.get(i), distance)));
    }
    return times(x, __frsqrt_rn(channels));
  }

  template <typename T, int kCount>
  __device__ static Pack<float, kCount> times(const Pack<T, kCount>& x, float factor) {
    Pack<float, kCount> product;
#pragma unroll
    for (int i = 0; i < kCount; ++i) product.set(i, __fmul_rn(x.as_float(i), factor));
    return product;
  }

  // Over the layer's scale, and within the format's range. NaN stays.
  template <typename T>
  __device__ static Pack<float, 8> in_range(const Pack<T, 8>& x, float scale) {
    Pack<float, 8> scaled;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = __fdiv_rn(x.as_float(i), scale);
      scaled.set(i, fabsf(value) > kMax ? copysignf(kMax, value) : value);
    }
    return scaled;
  }

  __device__ static Size size_of(const Pack<float, 8>& x) {
    const auto pair = [&](int i) { return Size::of(x.get(i)) + Size::of(x.get(i + 1)); };
    return (pair(0) + pair(2)) + (pair(4) + pair(6));
  }
};

}  // namespace kvq
