// Attention over some of a row's keys, in a form that merges with attention over others.
#pragma once

#include "kernels/attention/common/query_row.cuh"

namespace kvq {

// Half a warp shares a run of a row's channels.
constexpr int kLaneChannels = 4, kRowLanes = 16, kRunChannels = kRowLanes * kLaneChannels;

// A range's first or second place in the workspace.
__device__ inline int64_t partial_index(const AttentionPlan& plan, int range, bool is_second,
                                        int row) {
  return ((int64_t{blockIdx.x} * plan.ranges + range) * 2 + is_second) * plan.block_rows + row;
}

// A lane's channels in each of kRuns runs of one row.
template <int kRuns = 1>
struct Partial {
  float max = kNoLogit, sum = 0.0f;
  float4 values[kRuns] = {};

  template <typename Body>
  __device__ void for_each_run(int first_channel, Body body) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) body(values[run], first_channel + run * kRunChannels);
  }

  __device__ void save(const AttentionPlan& plan, int64_t index, int channel) {
    for_each_run(channel, [&](float4 x, int own) {
      *reinterpret_cast<float4*>(plan.values + index * plan.width + own) = x;
    });
    if (channel == 0) plan.totals[index] = {max, sum};
  }

  // A row that saw no key gives zeros.
  __device__ void write_output(const AttentionPlan& plan, const Column& column, float value_scale,
                               FirstQuery first, int row, int channel) const {
    const AttentionParams& work = plan.work;
    const QueryRow query(plan, column, row);
    const int64_t element = query.element_in(work.output, first.token) + channel;
    const int channels = work.kv.sides[1].head_size - channel;
    const float sink = work.sinks.data ? load_scale(work.sinks, query.head) * kLog2E : -INFINITY;
    const float factor = sum == 0.0f ? 0.0f : __fdividef(value_scale, sum + fast_exp2(sink - max));
    Pack<float, kLaneChannels> x[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float4& y = values[run];
      x[run].set(0, float4{y.x * factor, y.y * factor, y.z * factor, y.w * factor});
    }
    dispatch(work.float_type, [&](auto real) {
      using T = decltype(real);
      T* address = static_cast<T*>(work.output.data) + element;
      // Kernels differ in what they leave for a row without keys, so that is never read.
      if (work.older_lse && first.position + query.token >= work.sliding_window) {
        Pack<T, kLaneChannels> older[kRuns] = {};
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          if (run * kRunChannels < channels)
            older[run] = *reinterpret_cast<Pack<T, kLaneChannels>*>(address + run * kRunChannels);
        }
        const float lse =
            kLog2E * work.older_lse[query.head * work.older_lse_stride + first.token + query.token];
        const float share = __frcp_rn(1.0f + sum * fast_exp2(max - lse) + fast_exp2(sink - lse));
#pragma unroll
        for (int j = 0; j < kRuns * kLaneChannels; ++j) {
          const int run = j / kLaneChannels, i = j % kLaneChannels;
          x[run].set(i, x[run].get(i) + share * (older[run].as_float(i) - x[run].get(i)));
        }
      }
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (run * kRunChannels < channels)
          store_pack(address + run * kRunChannels, round_floats<T>(x[run]));
      }
    });
  }
};

__device__ inline Partial<> load_partial(const AttentionPlan& plan, int64_t index, int channel) {
  const float2 totals = __ldcg(plan.totals + index);
  return {totals.x, totals.y,
          __ldcg(reinterpret_cast<float4*>(plan.values + index * plan.width + channel))};
}

template <int kCount>
__device__ Partial<> merged(const Partial<> (&parts)[kCount]) {
  Partial<> all;
#pragma unroll
  for (const Partial<>& part : parts) all.max = fmaxf(all.max, part.max);
#pragma unroll
  for (const Partial<>& part : parts) {
    const float share = fast_exp2(part.max - all.max);
    const float4 &x = part.values[0], &y = all.values[0];
    all.sum += part.sum * share;
    all.values[0] = {y.x + x.x * share, y.y + x.y * share, y.z + x.z * share, y.w + x.w * share};
  }
  return all;
}

}  // namespace kvq
