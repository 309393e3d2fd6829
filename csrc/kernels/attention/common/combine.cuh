// Merges the partial results of the sequences that were split over several ranges.
#pragma once

#include "kernels/attention/common/partial.cuh"

namespace kvq {

constexpr int kPartialsInFlight = 8;

__device__ inline Partial<> from_lane(const Partial<>& own, int distance) {
  const auto get = [=](float x) { return __shfl_xor_sync(~0u, x, distance); };
  const float4& x = own.values[0];
  return {get(own.max), get(own.sum), float4{get(x.x), get(x.y), get(x.z), get(x.w)}};
}

// Neighbouring lanes share four channels of a row, as many as leave each one trip to memory.
__device__ inline void combine_split(const AttentionPlan& plan, const Column& column,
                                     float value_scale, const Split& split) {
  const int lane_bits = min(32 - __clz((split.ranges - 1) / kPartialsInFlight), 5);
  const int lanes = 1 << lane_bits, row_bits = __ffs(plan.width / kLaneChannels) - 1;
  const int threads = split.rows << row_bits << lane_bits;
#pragma unroll 1
  for (int first = blockIdx.z * kCombineThreads; first < threads;
       first += gridDim.z * kCombineThreads) {
    const int thread = first + threadIdx.x, item = thread >> lane_bits;
    const int row = item >> row_bits, channel = (item - (row << row_bits)) * kLaneChannels;
    const int ranges = thread < threads ? split.ranges : 0;
    Partial<> result;
#pragma unroll 1
    for (int start = thread & (lanes - 1); start < ranges; start += lanes * kPartialsInFlight) {
      Partial<> parts[kPartialsInFlight + 1];
      parts[kPartialsInFlight] = result;
#pragma unroll
      for (int i = 0; i < kPartialsInFlight; ++i) {
        const int part = start + i * lanes;
        if (part >= ranges) continue;
        parts[i] = load_partial(plan, partial_index(plan, split.first_range + part, part == 0, row),
                                channel);
      }
      result = merged(parts);
    }
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      result = merged({result, from_lane(result, distance)});
    }
    if (thread < threads && (thread & (lanes - 1)) == 0)
      result.write_output(plan, column, value_scale, split.first_query, row, channel);
  }
}

}  // namespace kvq
