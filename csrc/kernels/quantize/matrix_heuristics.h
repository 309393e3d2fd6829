// How the kernels that find a scale for each token or channel divide a matrix.
#pragma once

#include "common/launch_config.h"
#include "kernels/quantize/matrix.h"

namespace kvq {

constexpr int kMaxTokenThreads = 1024;

constexpr int kShortRowThreads = 1024;  // at most
constexpr int kShortRowPacks = 2;       // a thread

constexpr int kChannelThreads = 512;
constexpr int kChannelResidency = 2;  // blocks on a multiprocessor
constexpr int kChannelBatch = 4;      // loads that a thread keeps in flight

// Few rows finish soonest on the most threads. Many move fastest with several packs a thread.
inline dim3 token_block(int64_t rows, int64_t packs, const DeviceTraits& device) {
  const bool is_few = rows * packs <= device.multiprocessors * 2048;
  const int64_t wanted = ceil_div(packs, is_few ? 1 : 4);
  if (wanted > kWarpSize) {
    return dim3(std::min<int64_t>(ceil_div(wanted, kWarpSize) * kWarpSize, kMaxTokenThreads));
  }
  const int lanes = power_of_two_above(wanted);
  return dim3(lanes, 128 / lanes);
}

struct TokenLaunch {
  LaunchConfig config;
  int stashed_tiles;  // the most that a thread keeps in shared memory
};

inline TokenLaunch plan_tokens(int64_t rows, int64_t packs, const DeviceTraits& device) {
  constexpr int kOtherSharedBytes = 1024;
  const dim3 block = token_block(rows, packs, device);
  const int room = device.shared_bytes_per_block - kOtherSharedBytes;
  const int tile_bytes = block.x * block.y * kVectorBytes;
  const int stashed = std::clamp<int64_t>(ceil_div(packs, block.x) - 1, 0, room / tile_bytes);
  return {
      {dim3(ceil_div(rows, block.y)), block, Residency::kBlock, size_t(stashed) * tile_bytes, room},
      stashed};
}

// A block for each row is too many blocks for a great number of tiny rows.
inline bool suits_short_rows(const MatrixParams& params, const DeviceTraits& device) {
  const int64_t packs = params.columns * bytes_of(params.input.type) / kVectorBytes;
  return params.conversion == Conversion::kQuantize && params.output.data &&
         params.scale.type == FloatType::kFloat32 && packs > 0 &&
         packs <= kShortRowThreads * kShortRowPacks &&
         (packs >= kWarpSize * kShortRowPacks || params.rows <= 8 * device.multiprocessors);
}

inline LaunchConfig short_row_config(int64_t rows, int packs) {
  return {dim3(rows), dim3(ceil_div(packs, kShortRowPacks * kWarpSize) * kWarpSize)};
}

// At least a warp wide if the columns allow, and then as high as gives each thread `batches`.
inline dim3 column_max_block(int64_t rows, int64_t packs, int batches) {
  const int most_lanes = power_of_two_above(std::min<int64_t>(packs, kChannelThreads));
  const int most_height = kChannelThreads / std::min(most_lanes, kWarpSize);
  const int height =
      power_of_two_above(std::min<int64_t>(ceil_div(rows, batches * kChannelBatch), most_height));
  return dim3(std::min(most_lanes, kChannelThreads / height), height);
}

// How many blocks share each column's rows: one wave of blocks, if the scratch holds their maxima.
inline int row_splits(int64_t rows, int64_t packs, dim3 block, const DeviceTraits& device) {
  const int resident = kChannelResidency * device.multiprocessors;
  return std::min({resident / ceil_div(packs, block.x), ceil_div(rows, block.y * kChannelBatch),
                   kChannelScratchBytes / (packs * kVectorBytes)});
}

}  // namespace kvq
