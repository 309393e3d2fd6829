// Mixes 16 vectors on the tensor cores, and feeds their rounding errors forward.
//
// Lane 4r + t holds channels 2t and 2t + 1 of every panel, in rows r and r + 8. The tensor cores
// leave a result just as they take an operand, so the dependent panels need no exchange of lanes.
#pragma once

#include <cuda_fp16.h>

#include "common/reduce.cuh"
#include "common/tensor_core.cuh"
#include "formats/codec.cuh"
#include "kernels/shape/heuristics.h"

namespace kvq {

// Eight neighbouring channels of one vector.
using Half8 = Pack<__half, 8>;

// A warp's vectors in shared memory. The spare pack puts the rows in different banks, and
// holds a row's vector scale where the format has one.
template <int kWidth>
using Tile = Half8[kTileRows][kWidth / 8 + 1];

// One chunk of a tile's channels.
struct ChunkOperands {
  uint4 first, second;

  __device__ void add_to(Accumulator& sums, uint4 weights) const {
    add_product(sums, first, {weights.x, weights.y});
    add_product(sums, second, {weights.z, weights.w});
  }
};

template <int kWidth>
__device__ ChunkOperands load_chunk(const Tile<kWidth>& tile, int chunk) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t row =
      shared_address(&tile[lane % kTileRows][chunk * kShapeChunk / 8 + lane / kTileRows]);
  return {load_matrices<false>(row), load_matrices<false>(row + 2 * sizeof(Half8))};
}

// Finds the vector scales of a lane's two rows, between mixing and feedback.
struct RowSizes {
  using Size = Kvq4Codec::Size;
  Size rows[2];

  __device__ static RowSizes of(const Accumulator& first, const Accumulator& second) {
    const auto pair = [](const float (&sums)[2]) { return Size::of(sums[0]) + Size::of(sums[1]); };
    const auto row = [&](int i) { return pair(first.values[i]) + pair(second.values[i]); };
    return {{row(0), row(1)}};
  }

  __device__ void operator+=(const RowSizes& other) {
    rows[0] = rows[0] + other.rows[0];
    rows[1] = rows[1] + other.rows[1];
  }

  // Once all panels are added. A warp that `keeps_scales` also leaves them in the tile.
  template <int kWidth, int kPanels>
  __device__ void divide(Accumulator (&sums)[kPanels], int head_size, Tile<kWidth>& tile,
                         bool keeps_scales) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const __half vector_scale =
          rows[row].over_lanes(4).vector_scale(head_size, Kvq4Codec::kMax / Kvq4Codec::kTopLevel);
      if (keeps_scales && lane % 4 == 0) tile[lane / 4 + 8 * row][kWidth / 8].set(0, vector_scale);
      const float inverse = Kvq4Codec::inverse(vector_scale);
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) sums[i / 2].values[row][i % 2] *= inverse;
    }
  }
};

// Panels go in twos: the first corrects the second, and then both correct the rest at once.
template <typename Codec>
struct RoundedPanels {
  __half2 values[2][2];  // [panel, row]; their plain rounding is the wanted result
  uint4 errors;          // that this rounding will make

  RoundedPanels() = default;

  __device__ RoundedPanels(const Accumulator& first, Accumulator second, uint32_t weights) {
    const auto settle = [&](const Accumulator& sums, int panel, int row) {
      values[panel][row] = saturated_pair(sums.values[row][0], sums.values[row][1]);
      return bits_of(Codec::rounding_error(values[panel][row]));
    };
    const uint2 early = {settle(first, 0, 0), settle(first, 0, 1)};
    add_product(second, early, weights);
    errors = {early.x, early.y, settle(second, 1, 0), settle(second, 1, 1)};
  }

  // For rows that stay in 16 bits, which have no error to feed back.
  __device__ static RoundedPanels unrounded(const Accumulator& first, const Accumulator& second) {
    const auto pair = [](const float (&sums)[2]) { return saturated_pair(sums[0], sums[1]); };
    RoundedPanels panels;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      panels.values[0][row] = pair(first.values[row]);
      panels.values[1][row] = pair(second.values[row]);
    }
    return panels;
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
template <int kWidth, typename Codec>
__device__ void shape_tile(Tile<kWidth>& tile, const uint4* mixing, const uint4* feedback,
                           bool is_rounded, int head_size) {
  constexpr int kPanels = kWidth / kPanelWidth;
  const uint32_t lane = threadIdx.x % kWarpSize;
  Accumulator sums[kPanels] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < kWidth / kShapeChunk; ++chunk) {
    const ChunkOperands operands = load_chunk<kWidth>(tile, chunk);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      operands.add_to(sums[panel], mixing[(chunk * kPanels + panel) * kWarpSize + lane]);
    }
  }

  if (!is_rounded) {
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < kPanels; panel += 2) {
      RoundedPanels<Codec>::unrounded(sums[panel], sums[panel + 1])
          .template store<kWidth>(tile, panel);
    }
    return;
  }

  if constexpr (Codec::kHasVectorScales) {
    RowSizes sizes;
#pragma unroll
    for (int panel = 0; panel < kPanels; panel += 2)
      sizes += RowSizes::of(sums[panel], sums[panel + 1]);
    sizes.divide<kWidth>(sums, head_size, tile, true);
  }
  const auto* near = reinterpret_cast<const uint32_t*>(feedback);
  const auto* far = reinterpret_cast<const uint2*>(near + kPanels / 2 * kWarpSize) + lane;
  RoundedPanels<Codec> settled[kPanels / 2];
#pragma unroll
  for (int panel = 0; panel < kPanels; panel += 2) {
    settled[panel / 2] = {sums[panel], sums[panel + 1], near[panel / 2 * kWarpSize + lane]};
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
