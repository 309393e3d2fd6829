// Decode attention on warp-level MMA instructions, for sm_80 and later.
#include "common/launch.cuh"
#include "formats/codec.cuh"
#include "kernels/attention/common/combine.cuh"
#include "kernels/attention/mma/fp8_tiles.cuh"
#include "kernels/attention/mma/kvq4_tiles.cuh"
#include "kernels/attention/mma/row_set.cuh"

namespace kvq {
namespace {

// If one warp can serve all rows, they share out a stage's tiles. Otherwise the warps form 2 or
// 4 teams with rows of their own, and each team shares out all the tiles.
struct WarpRole {
  int teams, first_row, first_tile, tile_stride;

  __device__ WarpRole(int rows, int warp_rows) {
    const int bits = (rows > warp_rows) + (rows > 2 * warp_rows), warp = threadIdx.x / kWarpSize;
    teams = 1 << bits;
    first_row = (warp & (teams - 1)) * warp_rows;
    first_tile = warp >> bits;
    tile_stride = kAttentionWarps >> bits;
  }
};

template <typename Codec, int kWidth>
using TilesOf = std::conditional_t<std::is_same_v<Codec, Kvq4Codec>, Kvq4Tiles<kWidth>,
                                   Fp8Tiles<kWidth, Codec>>;

template <typename Tiles, int kSets>
__device__ void attend_to_stage(const AttentionParams& work, RowSet<Tiles> (&sets)[kSets],
                                const Stage& stage, uint32_t address, const WarpRole& role) {
  constexpr int kTokens = 1 << Tiles::kStageBits, kTiles = Tiles::Cached::kTiles;
  static_assert(kTiles == 1 || kTokens == kTiles * kTileGap);
  const int tokens = min(stage.end - stage.start, stage.is_recent ? kTokens / 2 : kTokens / kTiles);
#pragma unroll 1
  for (int tile = role.first_tile; tile * kTileTokens < tokens; tile += role.tile_stride) {
    const int start = stage.start + tile * kTileTokens;
    if (stage.is_recent) {
      attend_to_tiles(work, sets, typename Tiles::Recent(address, tile), start, stage.end);
    } else {
      attend_to_tiles(work, sets, typename Tiles::Cached(address, tile), start, stage.end);
    }
  }
}

// Merges the warps' results, and gives each row's to `emit`. `spent_stage` is the one just read.
template <typename Tiles, int kSets, typename Emit>
__device__ void merge_warps(RowSet<Tiles> (&sets)[kSets], void* spent_stage, int rows, int teams,
                            Emit emit) {
  constexpr int kWidth = tile_width(Tiles::kWidth), kParts = Tiles::kWidth / kWidth;
  static_assert(sizeof(WarpResults<kWidth>) <= stage_bytes(kWidth, false));
  constexpr int kItemsPerRow = kWidth / Partial::kChannels;
  __shared__ float2 totals[kAttentionWarps][kSetRows];
  auto& results = *static_cast<WarpResults<kWidth>*>(spent_stage);
#pragma unroll
  for (int round = 0; round < kSets * kParts; ++round) {
    const int set = round / kParts, part = round % kParts;
    __syncthreads();
    sets[set].store(results, totals[threadIdx.x / kWarpSize], part);
    __syncthreads();
#pragma unroll 1
    for (uint32_t item = threadIdx.x;; item += kAttentionThreads) {
      const int team = item / kItemsPerRow / kSetRows, own = item / kItemsPerRow % kSetRows;
      const int row = (team * kSets + set) * kSetRows + own,
                channel = item % kItemsPerRow * Partial::kChannels;
      if (row >= rows) break;
      Partial parts[kAttentionWarps];
#pragma unroll
      for (int i = 0; i < kAttentionWarps; ++i) {
        const int warp = team + i * teams;
        if (warp >= kAttentionWarps) continue;
        parts[i] = {totals[warp][own].x, totals[warp][own].y,
                    *reinterpret_cast<float4*>(results.at(warp, own, channel))};
      }
      emit(Partial::merged(parts), row, part * kWidth + channel);
    }
  }
}

template <typename Codec, int kWidth, int kSets>
__global__ void __launch_bounds__(kAttentionThreads, attention_residency(kWidth, kSets))
    attend_kernel(const __grid_constant__ AttentionPlan plan) {
  using Tiles = TilesOf<Codec, kWidth>;
  constexpr int kStageBytes = stage_bytes(kWidth, Codec::kHasVectorScales);
  extern __shared__ __align__(128) char stages[];
  const Column column(plan);
  const Schedule schedule(plan, column,
                          reinterpret_cast<int*>(stages + kPipelineDepth * kStageBytes));
  // The last range is the shortest.
  if (plan.splits_sequences && blockIdx.y == gridDim.y - 1) schedule.list_splits();
  if (schedule.begin() >= schedule.end()) return;

  const float value_scale = column.scale_of(plan.work.kv.sides[1]);
  Cursor cursor(schedule, schedule.begin());
  StageLoader<Tiles> loader(plan, schedule, cursor, column.head);
#pragma unroll 1
  for (int ahead = 0; ahead < kPipelineDepth - 1; ++ahead)
    loader.fetch(shared_address(stages) + ahead * kStageBytes);

  // The next fetch goes into the buffer that was read last.
  int current = 0, spent = kPipelineDepth - 1;
  for (bool has_more = true; has_more;) {
    const FirstQuery first_query = cursor.sequence.first_of_queries();
    const int rows = cursor.sequence.rows;
    const bool has_start = cursor.stage == cursor.sequence_start;
    const bool has_end = cursor.sequence_end <= schedule.end();
    const WarpRole role(rows, kSets * kSetRows);
    RowSet<Tiles> sets[kSets];
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      sets[set].start(plan, column, cursor.sequence, role.first_row + set * kSetRows,
                      has_start && role.first_tile == 0);
    }
    do {
      wait_for_stages<kPipelineDepth - 2>();
      __syncthreads();
      loader.fetch(shared_address(stages) + spent * kStageBytes);
      if (role.first_row < rows) {
        attend_to_stage(plan.work, sets, cursor.positions(Tiles::kStageBits),
                        shared_address(stages) + current * kStageBytes, role);
      }
      spent = current;
      current = current + 1 < kPipelineDepth ? current + 1 : 0;
      has_more = cursor.advance(schedule);
    } while (has_more && cursor.stage != cursor.sequence_start);

    // Any sooner, and the waiting blocks would take room from these.
    if (!has_more) let_next_kernel_start();
    merge_warps(sets, stages + spent * kStageBytes, rows, role.teams,
                [&](Partial result, int row, int channel) {
                  Tiles::restore(result, plan.work.kv.sides[1].head_size);
                  if (has_start && has_end)
                    return result.write_output(plan, column, value_scale, first_query, row,
                                               channel);
                  result.save(plan, Partial::index_of(plan, blockIdx.y, has_start, row), channel);
                });
  }
}

__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ AttentionPlan plan) {
  const Column column(plan);
  const float value_scale = column.scale_of(plan.work.kv.sides[1]);
  wait_for_previous_kernel();
  const Split split = plan.splits[blockIdx.x * plan.splits_per_column + blockIdx.y];
  if (split.ranges > 1) combine_split(plan, column, value_scale, split);
}

template <typename Codec>
auto kernel_for(int width, int sets) {
  if (width == 64) return sets == 1 ? attend_kernel<Codec, 64, 1> : attend_kernel<Codec, 64, 2>;
  if (width == 128) return sets == 1 ? attend_kernel<Codec, 128, 1> : attend_kernel<Codec, 128, 2>;
  if constexpr (!Codec::kHasVectorScales) {
    if (width == 512) return attend_kernel<Codec, 512, 1>;
  }
  return attend_kernel<Codec, 256, 1>;
}

template <typename Codec>
cudaError_t launch_attention(const AttentionLaunch& chosen, DeviceStream stream) {
  const AttentionPlan& plan = chosen.plan;
  const cudaError_t status =
      launch(kernel_for<Codec>(plan.width, plan.sets), chosen.attend, plan, stream);
  if (status != cudaSuccess || !plan.splits_sequences) return status;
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
  return dispatch_codec(params.kv.format, [&](auto codec) {
    return for_each_launch(params, stream.device, [&](const AttentionLaunch& chosen) {
      return launch_attention<decltype(codec)>(chosen, stream);
    });
  });
}

}  // namespace kvq
