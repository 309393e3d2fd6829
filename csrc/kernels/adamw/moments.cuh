// How a moment is stored in a byte. kvq_plugin/training/adamw_moments.py is the specification.
//
// A codec is built from its group's range to encode, and decodes from the stored scale. Both work
// on a word of four codes.
#pragma once

#include "formats/fp8.cuh"
#include "kernels/adamw/math.cuh"

namespace kvq {

// An element's dither is index * kIndexStride + step * kStepStride, modulo 2^32.
constexpr uint32_t kIndexStride = 0xC13FA9A9, kStepStride = 0x9E3779B9;

// The bits of a group's largest magnitude, and of its smallest other than 0.
struct Range {
  uint32_t high, low;
};

// E4M3 by the usual rule, as in COAT.
class NearestE4M3 {
 public:
  using Scale = float;

  __device__ explicit NearestE4M3(Range range) {
    scale_ = __fadd_rn(__uint_as_float(range.high), 1e-20f) / Divisor(kFp8Max<__nv_fp8_e4m3>);
  }

  __device__ Scale scale() const { return scale_; }

  // A dividend too small for Divisor rounds to code 0 either way.
  __device__ uint32_t encode(const float* x, uint32_t /*dither*/) const {
    const Divisor divisor(scale_);
    Pack<float, 4> values;
    memcpy(&values, x, sizeof(values));
    const auto divide = [&](float value) { return value / divisor; };
    return round_quotients<__nv_fp8_e4m3>(values, divide).words[0];
  }

  __device__ static void decode(uint32_t codes, Scale scale, float* x) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes >> 8 * i, __NV_E4M3));
      x[i] = __fmul_rn(pair.x, scale);
      x[i + 1] = __fmul_rn(pair.y, scale);
    }
  }

 private:
  float scale_;
};

// E4M3, right on average. Over 256, an E4M3 value is an fp16 value whose last seven bits are 0:
// add seven bits of dither to two of them at once, and drop those bits.
class DitheredE4M3 : public NearestE4M3 {
 public:
  __device__ explicit DitheredE4M3(Range range) : NearestE4M3(range) {}

  __device__ uint32_t encode(const float* x, uint32_t dither) const {
    const float gain = 1.0f / Divisor(__fmul_rn(scale(), 256.0f));
    const auto pair = [&](int i) {
      // The minimum turns NaN into 480 / 256, which is where E4M3's NaN lies.
      const __half2 halves =
          __hmin2(__floats2half2_rn(__fmul_rn(x[i], gain), __fmul_rn(x[i + 1], gain)),
                  __float2half2_rn(1.875f));
      const uint32_t noise =
          __byte_perm(dither + i * kIndexStride, dither + (i + 1) * kIndexStride, 0x7632);
      uint32_t bits;
      memcpy(&bits, &halves, sizeof(bits));
      bits += noise >> 9 & 0x007f007f;
      return (bits & 0x80008000) | (bits << 1 & ~0x80008000);
    };
    return __byte_perm(pair(0), pair(2), 0x7531);
  }
};

// An unsigned 8-bit float with as many mantissa bits as its group's range allows. Its values are
// fp32 bit patterns 2^shift apart, so the codec needs only integer arithmetic.
class DitheredGrid {
 public:
  using Scale = uint32_t;

  __device__ explicit DitheredGrid(Range range) {
    shift_ = min(max(32 - __clz((range.high - range.low) / (kTopCode - 2)), kMinShift), kMaxShift);
    top_ = (range.high + (1u << shift_) - 1) >> shift_ << shift_;
  }

  __device__ Scale scale() const { return top_ | shift_; }

  __device__ uint32_t encode(const float* x, uint32_t dither) const {
    const uint32_t origin = top_ - (kTopCode << shift_);
    const auto code = [&](int i) {
      const uint32_t bits = __float_as_uint(x[i]);
      const int offset = bits - origin + ((dither + i * kIndexStride) >> (32 - shift_));
      return bits == 0 ? 0 : max(offset >> shift_, 1);
    };
    return code(0) + code(1) * 0x100u + code(2) * 0x10000u + code(3) * 0x1000000u;
  }

  __device__ static void decode(uint32_t codes, Scale grid, float* x) {
    const uint32_t spacing = 1u << (grid & kShiftMask);
    const uint32_t origin = (grid & ~kShiftMask) - kTopCode * spacing;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t code = __byte_perm(codes, 0, 0x4440 + i);
      x[i] = code == 0 ? 0.0f : __uint_as_float(origin + code * spacing);
    }
  }

 private:
  static constexpr uint32_t kTopCode = 255, kShiftMask = 0x1f;
  static constexpr int kMinShift = 5, kMaxShift = 20;
  uint32_t top_;
  int shift_;
};

}  // namespace kvq
