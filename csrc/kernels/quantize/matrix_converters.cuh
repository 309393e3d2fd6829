// The three conversions of a pack. A converter holds one scale, or one for each of its columns.
// T is the float type on the side that has one; the other formats are uniform branches.
#pragma once

#include "common/matrix.cuh"
#include "formats/fp8.cuh"
#include "formats/minifloat.cuh"
#include "kernels/quantize/matrix.h"

namespace kvq {

template <typename T, int kWidth, int kScales>
__device__ __noinline__ Pack<float, kWidth> divide_exactly(Pack<T, kWidth> x,
                                                           Pack<float, kScales> scales) {
  return floats<kWidth>([&](int i) { return __fdiv_rn(x.as_float(i), scales.get(i % kScales)); });
}

template <typename T, int kScales>
class Divider {
 public:
  static constexpr int kWidth = kVectorWidth<T>;

  __device__ Divider(const Pack<float, kScales>& scales, bool is_coarse)
      : scales_(scales), splits_(is_coarse) {
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      reciprocals_[i] = SplitReciprocal(scales.get(i));
      splits_ &= SplitReciprocal::serves(scales.get(i));
    }
  }

  __device__ float scale(int i) const { return scales_.get(i % kScales); }

  __device__ Pack<float, kWidth> operator()(const Pack<T, kWidth>& x) const {
    if (sizeof(T) == 2 && __builtin_expect(splits_, true)) {
      return floats<kWidth>([&](int i) { return reciprocals_[i % kScales](x.as_float(i)); });
    }
    return divide_exactly(x, scales_);
  }

 private:
  Pack<float, kScales> scales_;
  SplitReciprocal reciprocals_[kScales];
  bool splits_;
};

// Before Ada the conversion is long and in software, so a kernel keeps one copy of it.
#if __CUDA_ARCH__ < 890
#define KVQ_ENCODE_LINKAGE __noinline__
#else
#define KVQ_ENCODE_LINKAGE
#endif

template <int kWidth>
__device__ KVQ_ENCODE_LINKAGE Pack<uint8_t, kWidth> encode(Pack<float, kWidth> x, Fp8Type type) {
  const auto same = [](float value) { return value; };
  return type == Fp8Type::kE4M3 ? pack_cast<uint8_t>(round_quotients<__nv_fp8_e4m3>(x, same))
                                : pack_cast<uint8_t>(round_quotients<__nv_fp8_e5m2>(x, same));
}

template <typename Fp8, int kWidth>
__device__ Pack<__half, kWidth> decode(const Pack<uint8_t, kWidth>& q) {
  Pack<__half, kWidth> x;
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) {
    x.set(i, __nv_cvt_fp8x2_to_halfraw2(q.template get<uint16_t>(i), kFp8Kind<Fp8>));
  }
  return x;
}

template <typename T, int kScales>
class Quantize {
 public:
  using In = T;
  static constexpr int kWidth = kVectorWidth<T>;

  __device__ Quantize(const MatrixParams&, const Pack<float, kScales>& scales)
      : divide_(scales, true) {}

  template <typename Columns>
  __device__ void operator()(const MatrixParams& params, int64_t row, const Columns& columns,
                             const Pack<In, kWidth>& x) const {
    columns.store(params.output, row, encode(divide_(x), params.fp8_type));
  }

 private:
  Divider<T, kScales> divide_;
};

template <typename T, int kScales>
class Dequantize {
 public:
  using In = uint8_t;
  static constexpr int kWidth = kVectorWidth<T>;

  __device__ Dequantize(const MatrixParams&, const Pack<float, kScales>& scales)
      : scales_(scales) {}

  template <typename Columns>
  __device__ void operator()(const MatrixParams& params, int64_t row, const Columns& columns,
                             const Pack<In, kWidth>& q) const {
    const auto x =
        params.fp8_type == Fp8Type::kE4M3 ? decode<__nv_fp8_e4m3>(q) : decode<__nv_fp8_e5m2>(q);
    const auto product = [&](int i) { return __fmul_rn(x.as_float(i), scales_.get(i % kScales)); };
    columns.store(params.output, row, round_floats<T>(floats<kWidth>(product)));
  }

 private:
  Pack<float, kScales> scales_;
};

template <typename T, int kScales>
class RoundTrip {
 public:
  using In = T;
  static constexpr int kWidth = kVectorWidth<T>;

  // The split reciprocal is proven for formats no finer than E4M3's.
  __device__ RoundTrip(const MatrixParams& params, const Pack<float, kScales>& scales)
      : divide_(scales, params.format.epsilon >= kE4M3.epsilon) {}

  template <typename Columns>
  __device__ void operator()(const MatrixParams& params, int64_t row, const Columns& columns,
                             const Pack<In, kWidth>& x) const {
    const auto scaled = divide_(x);
    store_floats(params.output, row, columns,
                 params.format.ties_up ? round<true>(scaled, params.format)
                                       : round<false>(scaled, params.format));
  }

 private:
  template <bool kTiesUp>
  __device__ Pack<float, kWidth> round(const Pack<float, kWidth>& x,
                                       const Minifloat& format) const {
    return floats<kWidth>(
        [&](int i) { return __fmul_rn(round_to<kTiesUp>(x.get(i), format), divide_.scale(i)); });
  }

  Divider<T, kScales> divide_;
};

inline bool has_vectors(const MatrixParams& params, int width) {
  const auto has = [&](const Matrix& matrix, Conversion when_fp8) {
    const int bytes = params.conversion == when_fp8 ? 1 : bytes_of(matrix.type);
    return has_vectors(matrix, params.columns, width, bytes);
  };
  return has(params.input, Conversion::kDequantize) && has(params.output, Conversion::kQuantize) &&
         scale_has_vectors(params.scale, params.columns, width);
}

}  // namespace kvq
