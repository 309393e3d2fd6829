// Mixes 16 vectors on the tensor cores, and feeds their rounding errors forward.
//
// Lane 4r + t holds channels 2t and 2t + 1 of every panel, in rows r and r + 8. The tensor cores
// leave a result just as they take an operand, so the dependent panels need no exchange of lanes.
#pragma once

#include <cuda_fp16.h>

#include "common/reduce.cuh"
#include "formats/codec.cuh"
#include "kernels/shape/heuristics.h"

namespace kvq {

// Eight neighbouring channels of one vector.
using Half8 = Pack<__half, 8>;

// A warp's vectors in shared memory. The spare pack puts the rows in different banks.
template <int kWidth>
using Tile = Half8[kTileRows][kWidth / 8 + 1];

// A lane's share of one panel: two rows of two channels.
struct Sums {
  float values[2][2];
};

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

// Panels go in twos: the first corrects the second, and then both correct the rest at once.
struct RoundedPanels {
  __half2 values[2][2];  // [panel, row]; their plain rounding is the wanted result
  uint4 errors;          // that this rounding will make

  RoundedPanels() = default;

  __device__ RoundedPanels(const Sums& first, Sums second, uint32_t weights, bool is_rounded) {
    const auto settle = [&](const Sums& sums, int panel, int row) {
      values[panel][row] = saturated_pair(sums.values[row][0], sums.values[row][1]);
      return bits_of(ShapedCodec::rounding_error(values[panel][row])) & (is_rounded ? ~0u : 0);
    };
    const uint2 early = {settle(first, 0, 0), settle(first, 0, 1)};
    add_product(second, early, weights);
    errors = {early.x, early.y, settle(second, 1, 0), settle(second, 1, 1)};
  }

  template <int kWidth>
  __device__ void store(Tile<kWidth>& tile, int first_panel) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Half8& pack = tile[lane / 4 + i % 2 * 8][first_panel + i / 2];
      reinterpret_cast<__half2*>(&pack)[lane % 4] = values[i / 2][i % 2];
    }
  }
};

// One warp shapes a whole tile in place.
template <int kWidth>
__device__ void shape_tile(Tile<kWidth>& tile, const uint4* mixing, const uint4* feedback,
                           bool is_rounded) {
  constexpr int kPanels = kWidth / kPanelWidth;
  const uint32_t lane = threadIdx.x % kWarpSize;
  Sums sums[kPanels] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < kWidth / kShapeChunk; ++chunk) {
    const ChunkOperands operands = load_chunk<kWidth>(tile, chunk);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      operands.add_to(sums[panel], mixing[(chunk * kPanels + panel) * kWarpSize + lane]);
    }
  }

  const auto* near = reinterpret_cast<const uint32_t*>(feedback);
  const auto* far = reinterpret_cast<const uint2*>(near + kPanels / 2 * kWarpSize) + lane;
  RoundedPanels settled[kPanels / 2];
#pragma unroll
  for (int panel = 0; panel < kPanels; panel += 2) {
    settled[panel / 2] = {sums[panel], sums[panel + 1], near[panel / 2 * kWarpSize + lane],
                          is_rounded};
#pragma unroll
    for (int later = 2; later < kPanels; ++later) {
      if (later < panel + 2) continue;
      add_product(sums[later], settled[panel / 2].errors, *far);
      far += kWarpSize;
    }
  }

  // Only now, because a store among the panels would hold back the loads of their weights.
  __syncwarp();
#pragma unroll
  for (int panel = 0; panel < kPanels; panel += 2)
    settled[panel / 2].template store<kWidth>(tile, panel);
}

}  // namespace kvq
