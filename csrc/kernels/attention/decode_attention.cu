#include "common/launch.cuh"
#include "formats/codec.cuh"
#include "kernels/attention/combine.cuh"
#include "kernels/attention/warp_attention.cuh"

namespace kvq {
namespace {

// With up to 8 rows, each warp takes one of a stage's tiles. With more, the warps form 2 or 4
// teams, each with 8 rows of its own, and a team shares out all the tiles.
struct WarpRole {
  int teams, first_row, first_tile, tile_stride;

  __device__ explicit WarpRole(int rows) {
    const int bits = (rows > kWarpRows) + (rows > 2 * kWarpRows), warp = threadIdx.x / kWarpSize;
    teams = 1 << bits;
    first_row = (warp & (teams - 1)) * kWarpRows;
    first_tile = warp >> bits;
    tile_stride = kAttentionWarps >> bits;
  }
};

template <int kWidth, typename Codec>
__device__ void attend_to_stage(WarpAttention<kWidth>& attention, const Stage& stage,
                                uint32_t address, const WarpRole& role) {
  constexpr int kTileBytes = TileLayout<kWidth>::kBytes;
  const int tokens =
      min(stage.end - stage.start, stage.is_recent ? kRecentStageTokens : kStageTokens);
#pragma unroll 1
  for (int tile = role.first_tile; tile * kTileTokens < tokens; tile += role.tile_stride) {
    const int start = stage.start + tile * kTileTokens;
    if (stage.is_recent) {
      attention.attend(RecentTile<kWidth>{address + 2 * tile * kTileBytes}, start, stage.end);
    } else {
      attention.attend(CachedTile<kWidth, Codec>{address + tile * kTileBytes}, start, stage.end);
    }
  }
}

// Merges the warps' results, and gives each row's to `emit`. `spent_stage` is the one just read.
template <int kWidth, typename Emit>
__device__ void merge_warps(WarpAttention<kWidth>& attention, void* spent_stage, int rows,
                            const WarpRole& role, Emit emit) {
  static_assert(sizeof(WarpResults<kWidth>) <= stage_bytes(kWidth));
  constexpr int kItemsPerRow = kWidth / Partial::kChannels;
  __shared__ float2 totals[kAttentionWarps][kWarpRows];
  auto& results = *static_cast<WarpResults<kWidth>*>(spent_stage);
  __syncthreads();
  attention.store(results, totals[threadIdx.x / kWarpSize]);
  __syncthreads();
#pragma unroll 1
  for (uint32_t item = threadIdx.x; item < rows * kItemsPerRow; item += kAttentionThreads) {
    const int row = item / kItemsPerRow, channel = item % kItemsPerRow * Partial::kChannels;
    Partial result;
#pragma unroll
    for (int i = 0; i < kAttentionWarps; ++i) {
      const int warp = row / kWarpRows + i * role.teams;
      if (warp >= kAttentionWarps) break;
      const float2 total = totals[warp][row % kWarpRows];
      result.merge({total.x, total.y,
                    *reinterpret_cast<float4*>(results.at(warp, row % kWarpRows, channel))});
    }
    emit(result, row, channel);
  }
}

template <int kWidth, typename Codec, int kDepth = pipeline_depth(kWidth)>
__global__ void __launch_bounds__(kAttentionThreads, attention_residency(kWidth))
    attend_kernel(const __grid_constant__ AttentionPlan plan) {
  constexpr int kStageBytes = stage_bytes(kWidth);
  extern __shared__ __align__(128) char stages[];
  let_next_kernel_start();
  const Column column(plan);
  const Schedule schedule(plan, column, reinterpret_cast<int*>(stages + kDepth * kStageBytes));
  // The last range is the shortest.
  if (blockIdx.y == gridDim.y - 1) schedule.list_splits();
  if (schedule.begin() >= schedule.end()) return;

  Cursor cursor(schedule, schedule.begin());
  StageLoader<kWidth> loader(plan, schedule, cursor, column.head);
#pragma unroll 1
  for (int ahead = 0; ahead < kDepth - 1; ++ahead)
    loader.fetch(shared_address(stages) + ahead * kStageBytes);

  // The next fetch goes into the buffer that was read last.
  int current = 0, spent = kDepth - 1;
  for (bool has_more = true; has_more;) {
    const int first_query = cursor.sequence.first_query, rows = cursor.sequence.rows;
    const bool has_start = cursor.stage == cursor.sequence_start;
    const bool has_end = cursor.sequence_end <= schedule.end();
    const WarpRole role(rows);
    WarpAttention<kWidth> attention(plan, column, cursor.sequence, role.first_row,
                                    has_start && role.first_tile == 0);
    do {
      wait_for_stages<kDepth - 2>();
      __syncthreads();
      loader.fetch(shared_address(stages) + spent * kStageBytes);
      if (role.first_row < rows) {
        attend_to_stage<kWidth, Codec>(attention, cursor.positions(),
                                       shared_address(stages) + current * kStageBytes, role);
      }
      spent = current;
      current = current + 1 < kDepth ? current + 1 : 0;
      has_more = cursor.advance(schedule);
    } while (has_more && cursor.stage != cursor.sequence_start);

    merge_warps(attention, stages + spent * kStageBytes, rows, role,
                [&](const Partial& result, int row, int channel) {
                  if (has_start && has_end)
                    return result.write_output(plan, column, first_query, row, channel);
                  result.save(plan, Partial::index_of(plan, blockIdx.y, has_start, row), channel);
                });
  }
}

__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ AttentionPlan plan) {
  wait_for_previous_kernel();
  const Split split = plan.splits[blockIdx.x * plan.splits_per_column + blockIdx.y];
  if (split.ranges > 1) combine_split(plan, split);
}

template <typename Codec>
cudaError_t launch_attention(const AttentionLaunch& chosen, DeviceStream stream) {
  const AttentionPlan& plan = chosen.plan;
  const auto kernel = plan.width == 64    ? attend_kernel<64, Codec>
                      : plan.width == 128 ? attend_kernel<128, Codec>
                                          : attend_kernel<256, Codec>;
  const cudaError_t status = launch(kernel, chosen.attend, plan, stream);
  if (status != cudaSuccess || plan.ranges == 1) return status;
  return launch(combine_kernel, chosen.combine, plan, stream);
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
  return dispatch_codec(params.kv.fp8_type, [&](auto codec) {
    return for_each_launch(params, stream.device, [&](const AttentionLaunch& chosen) {
      return launch_attention<decltype(codec)>(chosen, stream);
    });
  });
}

}  // namespace kvq
