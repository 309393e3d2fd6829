#include "common/launch.cuh"
#include "kernels/attention/common/combine.cuh"
#include "kernels/attention/kernels.h"

namespace kvq {
namespace {

__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ AttentionPlan plan) {
  const Column column(plan);
  const float value_scale = column.scale_of(plan.work.kv.sides[1]);
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Split split = plan.splits[blockIdx.x * plan.splits_per_column + blockIdx.y];
  if (split.ranges > 1) combine_split(plan, column, value_scale, split);
}

// Calls `body` for each launch that the batch takes, which is one unless it has thousands of
// sequences.
template <typename Body>
cudaError_t for_each_launch(const AttentionParams& params, int device, Body body) {
  for (int first = 0; first < params.kv.sequences;) {
    const AttentionLaunch chosen = plan_attention(params, first, device_traits(device));
    if (const cudaError_t status = body(chosen)) return status;
    first += chosen.plan.sequences;
  }
  return cudaSuccess;
}

}  // namespace

int64_t attention_workspace_bytes(const AttentionParams& params, int device) {
  int64_t most = 0;
  for_each_launch(params, device, [&](const AttentionLaunch& chosen) {
    most = std::max(most, chosen.workspace_bytes);
    return cudaSuccess;
  });
  return most;
}

cudaError_t decode_attention(const AttentionParams& params, DeviceStream stream) {
  return for_each_launch(params, stream.device, [&](const AttentionLaunch& chosen) {
    const cudaError_t status =
        (chosen.uses_wgmma ? attend_with_wgmma : attend_with_mma)(chosen, stream);
    if (status != cudaSuccess || !chosen.plan.splits_sequences) return status;
    return launch(combine_kernel, chosen.combine, chosen.plan, stream);
  });
}

}  // namespace kvq
