// A codec holds all that the cache kernels know of a format. They take it as a template argument.
// kvq_plugin/formats has the same formats for the references.
#pragma once

#include "formats/fp8.cuh"
#include "formats/kvq4.cuh"

namespace kvq {

// One byte a value, under one fp32 scale for a tensor or a head.
template <typename Fp8>
struct Fp8Codec {
  using Code = Fp8;
  static constexpr int kValuesPerByte = 1;
  static constexpr bool kHasVectorScales = false;
  static constexpr float kMax = kFp8Max<Fp8>;  // the largest magnitude at a scale of 1

  // Each is built from a scale, and converts a Pack.
  using Encoder = Quantizer<Fp8>;
  template <typename T>
  using Decoder = Dequantizer<T>;

  // The codes of two values that are already divided by their scale.
  __device__ static uint16_t encode_pair(__half2 x) {
    return __nv_cvt_halfraw2_to_fp8x2(x, __NV_SATFINITE, kFp8Kind<Fp8>);
  }

  // Four codes as two fp16 pairs, for the tensor cores. It is exact, and leaves the scale out.
  __device__ static uint2 widen(uint32_t codes) {
    if constexpr (kIsE4M3<Fp8>) {
#if __CUDA_ARCH__ >= 890
      uint2 pairs;
      asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
          "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
          : "=r"(pairs.x), "=r"(pairs.y)
          : "r"(codes));
      return pairs;
#else
      // Shifted into place, a code is an fp16 value 256 times too small. Only NaN's carries.
      const auto pair = [](uint32_t high_bytes) {
        const uint32_t magnitudes = high_bytes >> 1 & 0x3f803f80;
        const uint32_t flags = (high_bytes & 0x80008000) | ((magnitudes + 0x00800080) & 0x40004000);
        return bits_of(__hmul2(pair_of(magnitudes | flags), __float2half2_rn(256.0f)));
      };
      return {pair(__byte_perm(codes, 0, 0x1404)), pair(__byte_perm(codes, 0, 0x3424))};
#endif
    } else {
      // E5M2 is the high byte of fp16.
      return {__byte_perm(codes, 0, 0x1404), __byte_perm(codes, 0, 0x3424)};
    }
  }
};

// Shaping feeds rounding errors forward, so it needs them before it has the codes.
struct E4M3Codec : Fp8Codec<__nv_fp8_e4m3> {
  // What rounding takes from x, not counting clipping. Adding 192 times x's power of two leaves
  // fp16 just E4M3's three mantissa bits, which needs no FP8 hardware. NaN counts as a limit.
  __device__ static __half2 rounding_error(__half2 x) {
    const __half2 limit = __float2half2_rn(kMax), shift = __float2half2_rn(192.0f);
    x = __hmin2(__hmax2(x, -limit), limit);
    const __half2 power = __hmax2(pair_of(bits_of(x) & 0x7c007c00), __float2half2_rn(0x1p-6f));
    return __hsub2(x, __hfma2(power, -shift, __hfma2(power, shift, x)));
  }
};

using E5M2Codec = Fp8Codec<__nv_fp8_e5m2>;
using ShapedCodec = E4M3Codec;  // the format that shaped Q and K are rounded to

// Calls `body` with a value of the format's codec, in a kernel that has only FP8's.
template <typename Body>
cudaError_t dispatch_fp8_codec(FormatId format, Body body) {
  if (format == FormatId::kE4M3) return body(E4M3Codec{});
  return format == FormatId::kE5M2 ? body(E5M2Codec{}) : cudaErrorInvalidValue;
}

// The same, for every format.
template <typename Body>
cudaError_t dispatch_codec(FormatId format, Body body) {
  return format == FormatId::kKvq4 ? body(Kvq4Codec{}) : dispatch_fp8_codec(format, body);
}

}  // namespace kvq
