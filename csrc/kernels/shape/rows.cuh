// Brings vectors into tiles and takes them out, eight channels a thread.
//
// Types and forms are chosen at run time, in uniform branches: a tile is a lot of code to repeat.
#pragma once

#include "cache/addressing.cuh"
#include "cache/stats.cuh"
#include "common/dispatch.cuh"
#include "kernels/shape/tile.cuh"

namespace kvq {

using Floats = Pack<float, 8>;

struct Centring {
  Floats offset, gain;

  __device__ void divide_by(float scale) {
    const float reciprocal = __frcp_rn(scale);
#pragma unroll
    for (int i = 0; i < 8; ++i) gain.set(i, __fmul_rn(gain.get(i), reciprocal));
  }

  template <typename T>
  __device__ Half8 operator()(const Pack<T, 8>& x) const {
    const auto at = [&](int i) { return __fmul_rn(x.as_float(i) - offset.get(i), gain.get(i)); };
    Half8 centred;
#pragma unroll
    for (int i = 0; i < 4; ++i) centred.set(i, saturated_pair(at(2 * i), at(2 * i + 1)));
    return centred;
  }
};

// Up to `count` elements at any stride; the rest are zero.
__device__ inline Floats gather(const void* data, FloatType type, int64_t first, int64_t stride,
                                int count) {
  Floats x{};
  dispatch(type, [&](auto real) {
    const auto* elements = static_cast<const decltype(real)*>(data) + first;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < count) x.set(i, static_cast<float>(elements[i * stride]));
    }
  });
  return x;
}

// K's and V's vector scales of the block's head, for a token that is stored.
__device__ inline __half* vector_scale_pair(const ShapeParams& work, int64_t slot) {
  const int64_t offset =
      work.vector_scales.offset(slot, work.kv.slots.page_size.divide(slot), blockIdx.x);
  return reinterpret_cast<__half*>(work.vector_scales.data + offset);
}

// Where a side's results go.
struct Destination {
  void* data;
  int64_t stride;
  ShapedForm form;
  FloatType type;
  float scale;
  bool keeps_excess;  // so that the write which follows can count it as clipped
  bool is_packed;

  // Stores up to `count` channels, from element `first` on.
  __device__ void store(int64_t first, int count, Half8 x) const {
    if (form <= ShapedForm::kCodes) return put(first, count, codes_of(x));
    if (form == ShapedForm::kRounded) x = rounded(x);
    dispatch(type, [&](auto real) { put(first, count, Dequantizer<decltype(real)>(scale)(x)); });
  }

 private:
  __device__ static Pack<uint8_t, 8> codes_of(const Half8& x) {
    Pack<uint8_t, 8> codes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes.set(i, ShapedCodec::encode_pair(x.get<__half2>(i)));
    }
    return codes;
  }

  __device__ Half8 rounded(Half8 x) const {
    const __half2 limit = __float2half2_rn(keeps_excess ? INFINITY : ShapedCodec::kMax);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const __half2 pair = __hmin2_nan(__hmax2_nan(x.get<__half2>(i), -limit), limit);
      x.set(i, __hsub2(pair, ShapedCodec::rounding_error(pair)));
    }
    return x;
  }

  template <typename T>
  __device__ void put(int64_t first, int count, const Pack<T, 8>& x) const {
    T* address = static_cast<T*>(data) + first;
    if (__builtin_expect(is_packed, true)) return store_pack(address, x);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < count) address[i * stride] = x.get(i);
    }
  }
};

}  // namespace kvq
