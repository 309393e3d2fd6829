#include "kernels/fp4/fp4_dge.h"

#include <cfloat>

#include "common/dispatch.cuh"
#include "common/matrix.cuh"
#include "formats/minifloat.cuh"

namespace kvq {
namespace {

constexpr int kThreads = 128;
constexpr Minifloat kFp4 = fp4_minifloat(false);

// By the special function unit, one instruction each way. Exact for a base of 0 or 1.
__device__ float power(float base, float exponent) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(base));
  float result = max_or_nan(base, -FLT_MAX) * exponent;  // 0 to the 0 is 1
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
}

__device__ float derivative(float x, const DgeParams& params) {
  // A bin is half a binade wide, and subtracting a power of two's bits from Inf's gives 2 over it.
  const float binade = binade_of(x, Minifloat{kFp4});
  const float bins = fabsf(x) * __uint_as_float(0x7f800000 - __float_as_uint(binade));
  const float within = bins - (__fadd_rd(bins, 0x1p23f) - 0x1p23f);
  const float slope = power(fabsf(__fmaf_rn(within, 2.0f, -1.0f)), params.exponent) * params.factor;
  return fabsf(x) > kFp4.max ? 0.0f : min_or_nan(slope, params.clamp_max);
}

// The slope is steep near a midpoint, so the quotient must be the exact one.
template <int kWidth, typename Columns>
__device__ Pack<float, kWidth> divide(const Pack<float, kWidth>& x, const Matrix& scale,
                                      int64_t row, const Columns& columns) {
  const auto scales = scale.column_stride == 0
                          ? floats<kWidth>([one = load_row_scale(scale, row)](int) { return one; })
                          : load_floats(scale, 0, columns);
  return floats<kWidth>([&](int i) { return __fdiv_rn(x.get(i), scales.get(i)); });
}

template <typename T, typename Columns>
__global__ void __launch_bounds__(kThreads) dge_kernel(const __grid_constant__ DgeParams params) {
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t row = covered_row(1);
  const Columns columns(params.columns, blockIdx.x);
  if (row >= params.rows || !columns.any()) return;

  const auto input = columns.template load<T>(params.input, row);
  Pack<T, kWidth> gradient;
  if (params.gradient.data) gradient = columns.template load<T>(params.gradient, row);

  auto x = floats<kWidth>([&](int i) { return input.as_float(i); });
  if (params.scale.data) x = divide(x, params.scale, row, columns);
  x = floats<kWidth>([&](int i) { return derivative(x.get(i), params); });
  if (params.gradient.data) {
    x = floats<kWidth>([&](int i) { return x.get(i) * gradient.as_float(i); });
  }
  columns.store(params.output, row, round_floats<T>(x));
}

}  // namespace

cudaError_t fp4_dge(const DgeParams& params, DeviceStream stream) {
  if (params.rows == 0 || params.columns == 0) return cudaSuccess;
  const int width = kVectorBytes / bytes_of(params.input.type);
  const auto has = [&](const Matrix& matrix) { return has_vectors(matrix, params.columns, width); };
  const bool vectors = has(params.input) && has(params.output) && has(params.gradient) &&
                       scale_has_vectors(params.scale, params.columns, width);
  const LaunchConfig config =
      cover(params.rows, ceil_div(params.columns, width), kThreads, kThreads, 1);
  return dispatch(params.input.type, vectors, [&](auto real, auto vectors) {
    using T = decltype(real);
    return launch(dge_kernel<T, ColumnsOf<T, vectors>>, config, params, stream);
  });
}

}  // namespace kvq
