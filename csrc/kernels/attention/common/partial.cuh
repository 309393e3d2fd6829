// Attention over some of a row's keys, in a form that merges with attention over others.
#pragma once

#include "kernels/attention/common/query_row.cuh"

namespace kvq {

// Four channels of one row.
struct Partial {
  static constexpr int kChannels = 4;
  float max = kNoLogit, sum = 0.0f;
  float4 values = {};

  template <int kCount>
  __device__ static Partial merged(const Partial (&parts)[kCount]) {
    Partial all;
#pragma unroll
    for (const Partial& part : parts) all.max = fmaxf(all.max, part.max);
#pragma unroll
    for (const Partial& part : parts) {
      const float share = fast_exp2(part.max - all.max);
      const float4 &x = part.values, &y = all.values;
      all.sum += part.sum * share;
      all.values = {y.x + x.x * share, y.y + x.y * share, y.z + x.z * share, y.w + x.w * share};
    }
    return all;
  }

  // A range's first or second place in the workspace.
  __device__ static int64_t index_of(const AttentionPlan& plan, int range, bool is_second,
                                     int row) {
    return ((int64_t{blockIdx.x} * plan.ranges + range) * 2 + is_second) * plan.block_rows + row;
  }

  __device__ void save(const AttentionPlan& plan, int64_t index, int channel) const {
    *reinterpret_cast<float4*>(plan.values + index * plan.width + channel) = values;
    if (channel == 0) plan.totals[index] = {max, sum};
  }

  __device__ static Partial load(const AttentionPlan& plan, int64_t index, int channel) {
    const float2 totals = __ldcg(plan.totals + index);
    return {totals.x, totals.y,
            __ldcg(reinterpret_cast<float4*>(plan.values + index * plan.width + channel))};
  }

  // A row that saw no key gives zeros.
  __device__ void write_output(const AttentionPlan& plan, const Column& column, float value_scale,
                               FirstQuery first, int row, int channel) const {
    const AttentionParams& work = plan.work;
    if (channel >= work.kv.sides[1].head_size) return;
    const QueryRow query(plan, column, row);
    const int64_t element = query.element_in(work.output, first.token) + channel;
    const float sink = work.sinks.data ? load_scale(work.sinks, query.head) * kLog2E : -INFINITY;
    const float factor = sum == 0.0f ? 0.0f : __fdividef(value_scale, sum + fast_exp2(sink - max));
    Pack<float, kChannels> x;
    x.set(0, float4{values.x * factor, values.y * factor, values.z * factor, values.w * factor});
    dispatch(work.float_type, [&](auto real) {
      using T = decltype(real);
      T* address = static_cast<T*>(work.output.data) + element;
      // Kernels differ in what they leave for a row without keys, so that is never read.
      if (work.older_lse && first.position + query.token >= work.sliding_window) {
        const float lse =
            kLog2E * work.older_lse[query.head * work.older_lse_stride + first.token + query.token];
        const auto older = *reinterpret_cast<const Pack<T, kChannels>*>(address);
        const float share = __frcp_rn(1.0f + sum * fast_exp2(max - lse) + fast_exp2(sink - lse));
#pragma unroll
        for (int i = 0; i < kChannels; ++i)
          x.set(i, x.get(i) + share * (older.as_float(i) - x.get(i)));
      }
      store_pack(address, round_floats<T>(x));
    });
  }
};

}  // namespace kvq
