// Warp-wide products of fp16 matrices, and the moves that feed them.
//
// Of each 8 x 8 matrix, lane 4r + t holds row r, columns 2t and 2t + 1.
#pragma once

#include "common/warp.cuh"

namespace kvq {

// A lane's share of a 16 x 8 result: [upper or lower matrix, column].
struct Accumulator {
  float values[2][2];
};

// sums += a[16 x 16] * b[16 x 8]
__device__ inline void add_product(Accumulator& sums, uint4 a, uint2 b) {
  auto& [upper, lower] = sums.values;
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// sums += a[16 x 8] * b[8 x 8]
__device__ inline void add_product(Accumulator& sums, uint2 a, uint32_t b) {
  auto& [upper, lower] = sums.values;
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a.x), "r"(a.y), "r"(b));
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Four 8 x 8 matrices of 16-bit elements. Each lane gives the shared address of one row.
template <bool kTransposed>
__device__ uint4 load_matrices(uint32_t row) {
  uint4 a;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w)
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w)
                 : "r"(row)
                 : "memory");
  }
  return a;
}

__device__ inline uint32_t transposed(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

}  // namespace kvq
