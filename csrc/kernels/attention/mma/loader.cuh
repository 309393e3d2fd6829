// Copies a range's stages into shared memory, ahead of their use and across the ends of sequences.
//
// A stage is four tiles, and each warp fetches one. A tile is 16 pairs of rows, whose meaning the
// format's `Source` gives. What lies past a sequence's end or a head's last channel is filled with
// zeros, and never read from the cache.
#pragma once

#include "kernels/attention/common/schedule.cuh"

namespace kvq {

template <int kWidth>
struct TileLayout {
  static constexpr int kChunks = kWidth / kVectorBytes;  // in a row
  static constexpr int kBytes = tile_bytes(kWidth);

  // A pair's second row follows its first. Permuting the chunks by token spreads a matrix's rows
  // over all banks.
  __device__ static uint32_t offset(uint32_t token, uint32_t chunk) {
    return token * 2 * kWidth + (chunk ^ token % 8) * kVectorBytes;
  }
};

// Two 16 x 16 operands: of K, tokens by channels; of V, channels by tokens.
struct OperandPair {
  uint4 operands[2];
};

// A warp can attend to several tiles at once. They lie kTileGap positions apart.
constexpr int kTileGap = kAttentionWarps * kTileTokens;

template <int kTiles>
struct Operands {
  OperandPair of_tile[kTiles];
};

// Copies kBytes, or writes as many zeros. The cache is read once a step, so it should leave L2
// first.
template <int kBytes>
__device__ void copy_async(uint32_t shared, const char* global, bool exists) {
  const int count = exists ? kBytes : 0;
  if constexpr (kBytes == kVectorBytes) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared),
                 "l"(global), "r"(count), "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared), "l"(global),
                 "r"(count), "n"(kBytes)
                 : "memory");
  }
}

// Until at most kPending of this thread's stages are still on their way.
template <int kPending>
__device__ void wait_for_stages() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A group of neighbouring lanes copies one row in each round. The group's lane i finds the row of
// round i, and hands it to the others.
template <int kWidth>
struct LoaderLane {
  static constexpr int kRounds = TileLayout<kWidth>::kChunks;
  static constexpr int kTokensPerRound = kTileTokens / kRounds;

  __device__ static uint32_t warp() { return threadIdx.x / kWarpSize; }
  __device__ static uint32_t chunk() { return threadIdx.x % kRounds; }
  __device__ static uint32_t row_of_pair() { return threadIdx.x / kRounds % 2; }
  __device__ static uint32_t token_in_round() {
    return threadIdx.x / (2 * kRounds) % kTokensPerRound;
  }
  // In its tile, of the row that this lane finds.
  __device__ static uint32_t token() { return chunk() * kTokensPerRound + token_in_round(); }
};

template <typename Tiles>
class StageLoader : LoaderLane<tile_width(Tiles::kWidth)> {
  using Tile = TileLayout<tile_width(Tiles::kWidth)>;
  using Lane = LoaderLane<tile_width(Tiles::kWidth)>;
  using Lane::kRounds, Lane::kTokensPerRound, Lane::chunk;

 public:
  __device__ StageLoader(const AttentionPlan& plan, const Schedule& schedule, const Cursor& start,
                         int head)
      : plan_(plan), schedule_(schedule), cursor_(start), source_(plan, head) {
    source_.look_up(cursor_);
  }

  // Starts on the next stage. Past the last, it only counts one.
  __device__ void fetch(uint32_t stage_address) {
    if (has_next_) {
      constexpr int kPackBytes = 8 / Tiles::Codec::kValuesPerByte;
      const char* row = source_.row();
      const uint32_t tile = stage_address + Lane::warp() * Tile::kBytes;
      plan_.has_whole_vectors ? copy<kVectorBytes>(tile, row) : copy<kPackBytes>(tile, row);
      if constexpr (Tiles::Codec::kHasVectorScales) source_.fetch_vector_scales(stage_address);
      // One stage ahead, so that no copy waits for the block table.
      if ((has_next_ = cursor_.advance(schedule_))) source_.look_up(cursor_);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

 private:
  template <int kPiece>
  __device__ void copy(uint32_t tile, const char* found_row) const {
    constexpr int kUnroll = kPiece == kVectorBytes ? kRounds : 1;
    const uint32_t rounds_with_rows =
        __ballot_sync(~0u, found_row != nullptr) >> (threadIdx.x % kWarpSize - chunk());
    const uint32_t first =
        Tile::offset(Lane::token_in_round(), Lane::row_of_pair() * Tile::kChunks + chunk());
    const auto chunk_start = source_.chunk_start();
#pragma unroll kUnroll
    for (int round = 0; round < kRounds; ++round) {
      const auto* row = reinterpret_cast<const char*>(
          __shfl_sync(~0u, uint64_t(found_row), round, Tile::kChunks));
      // The round's share of the token's number has no bit in common with this lane's.
      const uint32_t to = tile + (first ^ Tile::offset(round * kTokensPerRound % 8, 0)) +
                          round * kTokensPerRound / 8 * Tile::offset(8, 0);
#pragma unroll
      for (int at = 0; at < kVectorBytes; at += kPiece) {
        const bool exists = (at < source_.bytes_left() ? rounds_with_rows : 0) >> round & 1;
        copy_async<kPiece>(to + at, row + chunk_start + at, exists);
      }
    }
  }

  const AttentionPlan& plan_;
  const Schedule& schedule_;
  Cursor cursor_;
  typename Tiles::Source source_;
  bool has_next_ = true;
};

}  // namespace kvq
