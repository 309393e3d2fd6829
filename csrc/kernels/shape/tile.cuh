// Mixes 16 vectors on the tensor cores, and feeds their rounding errors forward.
//
// Lane 4r + t holds channels 2t and 2t + 1 of every step, in rows r and r + 8. The tensor cores
// leave a result just as they take an operand, so the dependent steps need no exchange of lanes.
#pragma once

#include <cuda_fp16.h>

#include "common/reduce.cuh"
#include "formats/fp8.cuh"
#include "kernels/shape/shape_qk.h"

namespace kvq {

constexpr int kTileRows = 16;

// Eight neighbouring channels of one vector.
using Half8 = Pack<__half, 8>;

// A warp's vectors in shared memory. The spare pack puts the rows in different banks.
template <int kWidth>
using Tile = Half8[kTileRows][kWidth / 8 + 1];

// A lane's share of one step: two rows of two channels.
struct Sums {
  float values[2][2];
};

__device__ inline uint32_t bits_of(__half2 pair) { return reinterpret_cast<uint32_t&>(pair); }

__device__ inline __half2 pair_of(uint32_t bits) { return reinterpret_cast<__half2&>(bits); }

__device__ inline __half2 saturated_pair(float first, float second) {
  uint32_t bits;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return pair_of(bits);
}

// NaN becomes a limit.
__device__ inline __half2 clamp_to_e4m3(__half2 x) {
  const __half2 limit = __float2half2_rn(kFp8Max<__nv_fp8_e4m3>);
  return __hmin2(__hmax2(x, -limit), limit);
}

// What E4M3's rounding takes from x, not counting clipping. Adding 192 times x's power of two
// leaves fp16 just the three bits that E4M3 has, which needs no FP8 hardware.
__device__ inline __half2 rounding_error(__half2 x) {
  x = clamp_to_e4m3(x);
  const __half2 power = __hmax2(pair_of(bits_of(x) & 0x7c007c00), __float2half2_rn(0x1p-6f));
  const __half2 shift = __float2half2_rn(192.0f);
  return __hsub2(x, __hfma2(power, -shift, __hfma2(power, shift, x)));
}

// sums += a[16 x 16] * b[16 x 8]
__device__ inline void add_product(Sums& sums, uint4 a, uint2 b) {
  auto& [upper, lower] = sums.values;
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// sums += a[16 x 8] * b[8 x 8]
__device__ inline void add_product(Sums& sums, uint2 a, uint32_t b) {
  auto& [upper, lower] = sums.values;
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a.x), "r"(a.y), "r"(b));
}

// The 16 x 16 operand whose rows the lanes point at.
__device__ inline uint4 load_operand(const Half8* row) {
  uint4 a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w)
               : "r"(uint32_t(__cvta_generic_to_shared(row)))
               : "memory");
  return a;
}

// One chunk of a tile's channels.
struct ChunkOperands {
  uint4 first, second;

  __device__ void add_to(Sums& sums, uint4 weights) const {
    add_product(sums, first, {weights.x, weights.y});
    add_product(sums, second, {weights.z, weights.w});
  }
};

template <int kWidth>
__device__ ChunkOperands load_chunk(const Tile<kWidth>& tile, int chunk) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const Half8* row = &tile[lane % kTileRows][chunk * kShapeChunk / 8 + lane / kTileRows];
  return {load_operand(row), load_operand(row + 2)};
}

// Steps go in twos: the first corrects the second, and then both correct the rest at once.
struct RoundedSteps {
  __half2 values[2][2];  // [step, row]; their plain rounding is the wanted result
  uint4 errors;          // that this rounding will make

  RoundedSteps() = default;

  __device__ RoundedSteps(const Sums& first, Sums second, uint32_t weights, bool is_rounded) {
    const auto settle = [&](const Sums& sums, int step, int row) {
      values[step][row] = saturated_pair(sums.values[row][0], sums.values[row][1]);
      return bits_of(rounding_error(values[step][row])) & (is_rounded ? ~0u : 0);
    };
    const uint2 early = {settle(first, 0, 0), settle(first, 0, 1)};
    add_product(second, early, weights);
    errors = {early.x, early.y, settle(second, 1, 0), settle(second, 1, 1)};
  }

  template <int kWidth>
  __device__ void store(Tile<kWidth>& tile, int first_step) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Half8& pack = tile[lane / 4 + i % 2 * 8][first_step + i / 2];
      reinterpret_cast<__half2*>(&pack)[lane % 4] = values[i / 2][i % 2];
    }
  }
};

// One warp shapes a whole tile in place.
template <int kWidth>
__device__ void shape_tile(Tile<kWidth>& tile, const uint4* mixing, const uint4* feedback,
                           bool is_rounded) {
  constexpr int kSteps = kWidth / kShapeStep;
  const uint32_t lane = threadIdx.x % kWarpSize;
  Sums sums[kSteps] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < kWidth / kShapeChunk; ++chunk) {
    const ChunkOperands operands = load_chunk<kWidth>(tile, chunk);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      operands.add_to(sums[step], mixing[(chunk * kSteps + step) * kWarpSize + lane]);
    }
  }

  const auto* near = reinterpret_cast<const uint32_t*>(feedback);
  const auto* far = reinterpret_cast<const uint2*>(near + kSteps / 2 * kWarpSize) + lane;
  RoundedSteps settled[kSteps / 2];
#pragma unroll
  for (int step = 0; step < kSteps; step += 2) {
    settled[step / 2] = {sums[step], sums[step + 1], near[step / 2 * kWarpSize + lane], is_rounded};
#pragma unroll
    for (int later = 2; later < kSteps; ++later) {
      if (later < step + 2) continue;
      add_product(sums[later], settled[step / 2].errors, *far);
      far += kWarpSize;
    }
  }

  // Only now, because a store among the steps would hold back the loads of their weights.
  __syncwarp();
#pragma unroll
  for (int step = 0; step < kSteps; step += 2) settled[step / 2].template store<kWidth>(tile, step);
}

}  // namespace kvq
