// What the matrix kernels share: packs as fp32 values, and a thread's place in a matrix.
#pragma once

#include "common/columns.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "common/types.h"
#include "formats/scale.cuh"

namespace kvq {

template <typename To, typename From, int kWidth>
__device__ Pack<To, kWidth> pack_cast(const Pack<From, kWidth>& from) {
  static_assert(sizeof(To) == sizeof(From));
  Pack<To, kWidth> to;
#pragma unroll
  for (int i = 0; i < to.kWords; ++i) to.words[i] = from.words[i];
  return to;
}

// The fp32 pack whose element i is `value(i)`.
template <int kWidth, typename Value>
__device__ Pack<float, kWidth> floats(Value value) {
  Pack<float, kWidth> pack;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) pack.set(i, value(i));
  return pack;
}

template <typename T, int kWidth>
__device__ Pack<T, kWidth> round_floats(const Pack<float, kWidth>& x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    Pack<T, kWidth> pack;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      if constexpr (std::is_same_v<T, __half>) {
        pack.set(i, __float22half2_rn(x.template get<float2>(i)));
      } else {
        pack.set(i, __float22bfloat162_rn(x.template get<float2>(i)));
      }
    }
    return pack;
  }
}

// These two follow the matrix's own type, which costs a uniform branch and saves instantiations.
template <typename Columns>
__device__ auto load_floats(const Matrix& matrix, int64_t row, const Columns& columns) {
  if (matrix.type == FloatType::kFloat32) return columns.template load<float>(matrix, row);
  const auto bits = columns.template load<uint16_t>(matrix, row);
  return floats<Columns::kWidth>([&](int i) { return widen(bits.get(i), matrix.type); });
}

template <typename Columns>
__device__ void store_floats(const Matrix& matrix, int64_t row, const Columns& columns,
                             const Pack<float, Columns::kWidth>& x) {
  if (matrix.type == FloatType::kFloat32) return columns.store(matrix, row, x);
  columns.store(matrix, row,
                matrix.type == FloatType::kFloat16
                    ? pack_cast<uint16_t>(round_floats<__half>(x))
                    : pack_cast<uint16_t>(round_floats<__nv_bfloat16>(x)));
}

// The scale that a whole row shares; 1 if there is none.
__device__ inline float load_row_scale(const Matrix& scale, int64_t row) {
  return scale.data ? load_scale({scale.data, scale.type}, row * scale.row_stride) : 1.0f;
}

// Under `cover`, a thread's rows are this one and those at multiples of blockDim.y below it.
__device__ inline int64_t covered_row(int rows_per_thread) {
  const uint32_t band = blockIdx.z * gridDim.y + blockIdx.y;
  return int64_t{band} * (blockDim.y * rows_per_thread) + threadIdx.y;
}

}  // namespace kvq
