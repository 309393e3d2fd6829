// Decode attention on warp-level MMA instructions, for sm_80 and later. Each warp has a softmax of
// its own, and the block merges them at a sequence's end.
#include "kernels/attention/kernels.h"
#include "kernels/attention/mma/row_set.cuh"

namespace kvq {
namespace {

// If one warp can serve all rows, they share out a stage's tiles. Otherwise the warps form 2 or
// 4 teams with rows of their own, and each team shares out all the tiles.
template <typename TileFormat, int kSets>
class WarpRows {
 public:
  using Tiles = TileFormat;
  static constexpr bool kIsHoppers = false;
  static constexpr int kSharedBytes = kMmaSharedBytes;

  struct Shared {
    float2 totals[kAttentionWarps][kSetRows];
  };

  __device__ WarpRows(const AttentionPlan& plan, const Column& column, const Sequence& sequence,
                      Shared& shared)
      : shared_(shared),
        common_(plan.work, sequence),
        rows_(sequence.rows),
        team_bits_((rows_ > kWarpRows) + (rows_ > 2 * kWarpRows)) {
#pragma unroll
    for (int set = 0; set < kSets; ++set)
      sets_[set].start(plan, column, sequence, first_row() + set * kSetRows);
  }

  __device__ void attend(const AttentionParams& work, const Stage& stage, uint32_t address) {
    constexpr int kTokens = 1 << Tiles::kStage.bits, kTiles = Tiles::Cached::kTiles;
    static_assert(kTiles == 1 || kTokens == kTiles * kTileGap);
    if (first_row() >= rows_) return;
    const int tokens = min(stage.left, stage.is_recent ? kTokens / 2 : kTokens / kTiles);
#pragma unroll 1
    for (int tile = warp_index() >> team_bits_; tile * kTileTokens < tokens;
         tile += kAttentionWarps >> team_bits_) {
      const int start = stage.start + tile * kTileTokens, left = stage.left - tile * kTileTokens;
      if (stage.is_recent) {
        attend_to_tiles(work, sets_, typename Tiles::Recent(address, tile), common_, start, left);
      } else {
        attend_to_tiles(work, sets_, typename Tiles::Cached(address, tile), common_, start, left);
      }
    }
  }

  template <int kWidth, typename Emit>
  __device__ void finish(StagedResults<kWidth>& results, Emit emit) {
    constexpr int kParts = Tiles::kWidth / kWidth, kItemsPerRow = kWidth / kLaneChannels;
#pragma unroll
    for (int round = 0; round < kSets * kParts; ++round) {
      const int set = round / kParts, part = round % kParts;
      __syncthreads();
      sets_[set].store(results, shared_.totals[warp_index()], part);
      __syncthreads();
#pragma unroll 1
      for (uint32_t item = threadIdx.x;; item += kAttentionThreads) {
        const int team = item / kItemsPerRow / kSetRows, own = item / kItemsPerRow % kSetRows;
        const int row = (team * kSets + set) * kSetRows + own,
                  channel = item % kItemsPerRow * kLaneChannels;
        if (row >= rows_) break;
        Partial<> parts[kAttentionWarps];
#pragma unroll
        for (int i = 0; i < kAttentionWarps; ++i) {
          const int warp = team + (i << team_bits_);
          if (warp >= kAttentionWarps) continue;
          const float2 totals = shared_.totals[warp][own];
          parts[i] = {totals.x, totals.y, results.load(warp * kSetRows + own, channel)};
        }
        emit(merged(parts), row, part * kWidth + channel);
      }
    }
  }

 private:
  static constexpr int kWarpRows = kSets * kSetRows;

  __device__ int first_row() const { return (warp_index() & ((1 << team_bits_) - 1)) * kWarpRows; }

  Shared& shared_;
  const CommonKeys common_;
  const int rows_, team_bits_;
  RowSet<Tiles> sets_[kSets];
};

template <typename Codec, int kWidth, int kSets, bool kIsLatent = false>
__global__ void __launch_bounds__(kAttentionThreads, mma_residency(kWidth, kSets))
    attend_kernel(const __grid_constant__ AttentionPlan plan) {
  attend_to_range<WarpRows<TilesOf<Codec, kWidth, kIsLatent>, kSets>>(plan);
}

template <typename Codec>
auto kernel_for(int width, int sets, bool is_latent) {
  if (width == 64) return sets == 1 ? attend_kernel<Codec, 64, 1> : attend_kernel<Codec, 64, 2>;
  if (width == 128) return sets == 1 ? attend_kernel<Codec, 128, 1> : attend_kernel<Codec, 128, 2>;
  if constexpr (!Codec::kHasVectorScales) {
    if (is_latent)
      return width == 512 ? attend_kernel<Codec, 512, 1, true> : attend_kernel<Codec, 256, 1, true>;
    if (width == 512) return attend_kernel<Codec, 512, 1>;
  }
  return attend_kernel<Codec, 256, 1>;
}

}  // namespace

cudaError_t attend_with_mma(const AttentionLaunch& chosen, DeviceStream stream) {
  const AttentionPlan& plan = chosen.plan;
  return dispatch_codec(plan.work.kv.format, [&](auto codec) {
    return launch(kernel_for<decltype(codec)>(plan.width, plan.sets, plan.work.kv.is_latent),
                  chosen.attend, plan, stream);
  });
}

}  // namespace kvq
